"""Reads records from the files, folders and hub data sets that people have."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mmcot_ds import toy
from mmcot_ds.core.errors import InputError, suggest
from mmcot_ds.core.text_files import read_text

Records = Iterator[tuple[str, Any]]  # each with where it came from, for messages

MAX_ROW_BYTES = 64 * 2**20
_SEPARATORS = (",", ";", "\t", "|")
_TITLE_ROWS = 10  # that may stand above a table's header


def read_records(source: str, setting: str, split: str | None, is_header: Callable[[list[str]], bool]) -> Records:
    """`is_header` tells a table's column names from a title above them."""
    path = Path(source).expanduser()
    if source in toy.SPLITS:
        return ((f"{source}, row {i}", record) for i, record in enumerate(toy.rows(source), 1))
    suffix = path.suffix.lower()
    is_hub_name = not path.exists() and suffix not in (".json", ".jsonl", ".csv", ".tsv", ".parquet")
    if path.is_dir() or (is_hub_name and re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", source)):
        return _dataset(source, setting, split)
    if split is not None:
        raise InputError(f"{setting}_split is set, but '{source}' is one file, which has no splits.")
    if suffix == ".parquet":
        return _parquet(source, setting)
    text = read_text(path, setting)
    if suffix in (".csv", ".tsv"):
        return _table(text, source, is_header)
    return _json_array(text, source) if text.lstrip().startswith("[") else _json_lines(text, source, setting)


def _parse(text: str, origin: str, advice: str) -> Any:
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InputError(f"{origin}: half of an escaped character (a lone surrogate) is not text.") from None
    except json.JSONDecodeError as error:
        line = f" (line {error.lineno})" if "\n" in text else ""
        raise InputError(f"{origin}: {error.msg}{line}. {advice}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin}: {error}. {advice}") from None
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"'{key}' is given twice")
        record[key] = value
    return record


def _json_lines(text: str, source: str, setting: str) -> Records:
    # Not splitlines(), which also breaks at characters that JSON strings may hold, such as U+2028.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            origin = f"{source}, line {number}"
            yield origin, _parse(line, origin, f"{setting} must hold a JSON object on each line, or one list of them.")


def _json_array(text: str, source: str) -> Records:
    records = _parse(text, source, "A file that begins with [ must be one JSON list of objects.")
    return ((f"{source}, row {number}", record) for number, record in enumerate(records, 1))


def _table(text: str, source: str, is_header: Callable[[list[str]], bool]) -> Records:
    """Cells stay text, so that 007 keeps its zeros. Only those that spell a list of objects or of paths are parsed."""
    csv.field_size_limit(MAX_ROW_BYTES)
    lines = text.split("\n")
    skipped, separator = _find_header(lines[:_TITLE_ROWS], source, is_header)
    reader = csv.reader(io.StringIO("\n".join(lines[skipped:])), delimiter=separator, strict=True)
    try:
        names = [name.strip() for name in next(reader)]
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise InputError(f"{source}, line {skipped + 1}: the column '{repeated[0]}' is given twice.")
        line = reader.line_num
        for cells in reader:
            origin, line = f"{source}, line {skipped + line + 1}", reader.line_num
            if not any(cell.strip() for cell in cells) or [cell.strip() for cell in cells] == names:
                continue
            if any(cells[len(names) :]) or any(names[len(cells) :]):
                raise InputError(
                    f"{origin}: {len(cells)} cells under {len(names)} columns. Quote a cell that holds {separator!r}."
                )
            yield origin, {name: _cell(name, cell, origin) for name, cell in zip(names, cells, strict=False) if name}
    except csv.Error as error:
        raise InputError(f"{source}, line {skipped + reader.line_num}: {error}.") from None


def _find_header(lines: list[str], source: str, is_header: Callable[[list[str]], bool]) -> tuple[int, str]:
    found = [
        (len(names) == 1, number, separator)
        for number, line in enumerate(lines)
        for separator in _SEPARATORS
        if is_header(names := [cell for cell in next(csv.reader([line], delimiter=separator), []) if cell.strip()])
    ]
    if not found:
        first = next((line for line in lines if line.strip()), "")
        raise InputError(
            f"{source}: no header names a 'prompt' or 'question'. Set data.columns. It begins: {first:.200}"
        )
    return min(found, key=lambda entry: entry[:2])[1:]  # a title may be the one word "Question"


def _cell(name: str, cell: str, origin: str) -> Any:
    if re.match(r"""\s*\[\s*\{\s*["'](role|content|type)["']""", cell) or (
        name.lower() == "images" and cell.startswith("[")
    ):
        return _parse(cell, f"{origin}, column '{name}'", "A list in a cell must be JSON, with double quotes.")
    return cell or None


def _parquet(source: str, setting: str) -> Records:
    import pyarrow.parquet

    try:
        with Path(source).expanduser().open("rb") as file:
            records = pyarrow.parquet.read_table(file).to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{setting}: can't read '{source}': {getattr(error, 'strerror', None) or error}.") from None
    return ((f"{source}, row {number}", record) for number, record in enumerate(records, 1))


def _dataset(source: str, setting: str, split: str | None) -> Records:
    """A folder from `save_to_disk` or of data files, or a hub name with an optional `:configuration`."""
    import datasets

    path = Path(source).expanduser()
    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            found = datasets.load_from_disk(str(path))
        else:
            found = datasets.load_dataset(str(path)) if path.is_dir() else datasets.load_dataset(*source.split(":"))
    except Exception as error:  # `datasets` has many kinds, with no common base
        raise InputError(f"{setting}: '{source}' is no file, and can't be loaded as a data set: {error}") from None
    if isinstance(found, dict):
        usual = ("train",) if setting == "data.train" else ("validation", "test")
        name = split or next((name for name in usual if name in found), usual[0])
        if name not in found:
            raise InputError(
                f"{setting}: '{source}' has no split '{name}'. Set {setting}_split. {suggest(name, found)}"
            )
        found = found[name]
    elif split is not None:
        raise InputError(f"{setting}_split is set, but '{source}' has no splits.")
    records = found.with_format("arrow")[:].to_pylist()  # as stored, so that no image is decoded yet
    return ((f"{source}, row {number}", record) for number, record in enumerate(records, 1))
