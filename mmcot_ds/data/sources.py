"""Reads raw records from a data source: a JSON, CSV or Parquet file, a folder, or a data set on the hub."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from mmcot_ds.core.errors import InputError, suggest
from mmcot_ds.core.text_files import read_text
from mmcot_ds.data import toy_task

# Each record is paired with its origin, such as "train.jsonl, line 3", which error messages begin with.
LocatedRecords = Iterator[tuple[str, Any]]
HeaderTest = Callable[[list[str]], bool]

MAX_ROW_BYTES = 64 * 2**20
_FILE_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?")  # owner/name or owner/name:configuration
_SEPARATORS = (",", ";", "\t", "|")
_HEADER_SEARCH_LINES = 10  # A title may stand above a table's header.
_START_OF_MESSAGE_LIST = re.compile(r"""\s*\[\s*\{\s*["'](role|content|type)["']""")


def read_records(source: str, setting: str, split: str | None, is_header: HeaderTest) -> LocatedRecords:
    """Returns the records of a source as they are stored, each with its origin.

    `setting` is the setting that named the source: data.train or data.eval. `is_header` is given the cells of a line
    of a CSV file, and says whether they are the column names.
    """
    if source in toy_task.SPLITS:
        return _with_row_numbers(toy_task.rows(source), source)
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    is_hub_name = not path.exists() and suffix not in _FILE_SUFFIXES and _HUB_NAME.fullmatch(source)
    if path.is_dir() or is_hub_name:
        return _read_dataset(source, setting, split)
    if split is not None:
        raise InputError(f"{setting}_split is set, but '{source}' is one file, which has no splits.")
    if suffix == ".parquet":
        return _read_parquet(source, setting)
    text = read_text(path, setting)
    if suffix in (".csv", ".tsv"):
        return _read_csv(text, source, is_header)
    if text.lstrip().startswith("["):
        records = _parse_json(text, source, "A file that begins with [ must be one JSON list of objects.")
        return _with_row_numbers(records, source)
    return _read_json_lines(text, source, setting)


def _with_row_numbers(records: Iterable[Any], source: str) -> LocatedRecords:
    return ((f"{source}, row {number}", record) for number, record in enumerate(records, 1))


def _read_json_lines(text: str, source: str, setting: str) -> LocatedRecords:
    advice = f"{setting} must hold a JSON object on each line, or one list of them."
    # splitlines() would also break at characters that a JSON string may contain, such as U+2028.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            origin = f"{source}, line {number}"
            yield origin, _parse_json(line, origin, advice)


def _parse_json(text: str, origin: str, advice: str) -> Any:
    """Parses JSON, and refuses two things that `json.loads` accepts: repeated keys and lone surrogates."""
    try:
        value = json.loads(text, object_pairs_hook=_refuse_repeated_keys)
        json.dumps(value, ensure_ascii=False).encode()  # Encoding fails on a lone surrogate.
    except UnicodeEncodeError:
        raise InputError(
            f"{origin}: half of an escaped character (a lone surrogate) is not valid text. Complete or remove it."
        ) from None
    except json.JSONDecodeError as error:
        position = f" (line {error.lineno})" if "\n" in text else ""
        raise InputError(f"{origin}: {error.msg}{position}. {advice}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin}: {error}. {advice}") from None
    return value


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"'{key}' is given twice")
        record[key] = value
    return record


def _read_csv(text: str, source: str, is_header: HeaderTest) -> LocatedRecords:
    """Yields the rows below the header. Blank rows, repeats of the header and columns without a name are left out."""
    csv.field_size_limit(MAX_ROW_BYTES)
    lines = text.split("\n")
    title_lines, separator = _find_header(lines[:_HEADER_SEARCH_LINES], source, is_header)
    reader = csv.reader(io.StringIO("\n".join(lines[title_lines:])), delimiter=separator, strict=True)
    try:
        names = [name.strip() for name in next(reader)]
        for name in names:
            if name and names.count(name) > 1:
                raise InputError(f"{source}, line {title_lines + 1}: the column '{name}' is given twice.")
        # A quoted cell may span lines, so a row begins on the line after the end of the previous row.
        previous_row_end = reader.line_num
        for cells in reader:
            origin = f"{source}, line {title_lines + previous_row_end + 1}"
            previous_row_end = reader.line_num
            stripped_cells = [cell.strip() for cell in cells]
            if not any(stripped_cells) or stripped_cells == names:
                continue
            has_extra_cells = any(cells[len(names) :])
            lacks_cells = any(names[len(cells) :])
            if has_extra_cells or lacks_cells:
                raise InputError(
                    f"{origin}: {len(cells)} cells under {len(names)} columns. "
                    f"Give each column one cell, and quote any cell that contains {separator!r}."
                )
            named_cells = zip(names, cells, strict=False)
            yield origin, {name: _parse_cell(name, cell, origin) for name, cell in named_cells if name}
    except csv.Error as error:
        raise InputError(f"{source}, line {title_lines + reader.line_num}: {error}.") from None


def _find_header(lines: list[str], source: str, is_header: HeaderTest) -> tuple[int, str]:
    """Returns the index of the header's line, and the separator that splits that line into column names."""
    single_column_headers = []
    for index, line in enumerate(lines):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator), [])
            names = [cell for cell in cells if cell.strip()]
            if not is_header(names):
                continue
            if len(names) > 1:
                return index, separator
            # A title may be the one word "Question", so a later header with several columns takes precedence.
            single_column_headers.append((index, separator))
    if single_column_headers:
        return single_column_headers[0]
    first_line = next((line for line in lines if line.strip()), "")
    raise InputError(
        f"{source}: no header names a 'prompt' or 'question'. Set data.columns.prompt to the name of the column that "
        f"holds the prompts. The file begins: {first_line:.200}"
    )


def _parse_cell(column: str, cell: str, origin: str) -> Any:
    """Returns None for an empty cell, and a list for a JSON list of messages, parts or images.

    Every other cell stays text, so that an answer such as 007 keeps its zeros.
    """
    is_image_list = column.lower() == "images" and cell.startswith("[")
    if is_image_list or _START_OF_MESSAGE_LIST.match(cell):
        return _parse_json(cell, f"{origin}, column '{column}'", "A list in a cell must be JSON, with double quotes.")
    return cell or None


def _read_parquet(source: str, setting: str) -> LocatedRecords:
    import pyarrow.parquet

    try:
        with Path(source).expanduser().open("rb") as file:
            records = pyarrow.parquet.read_table(file).to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{setting}: can't read '{source}': {reason}.") from None
    return _with_row_numbers(records, source)


def _read_dataset(source: str, setting: str, split: str | None) -> LocatedRecords:
    """Reads one split of a folder from `save_to_disk`, of a folder of data files, or of a data set on the hub."""
    import datasets

    path = Path(source).expanduser()
    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            dataset = datasets.load_from_disk(str(path))
        elif path.is_dir():
            dataset = datasets.load_dataset(str(path))
        else:
            dataset = datasets.load_dataset(*source.split(":"))
    except Exception as error:  # The errors of `datasets` have no common base class.
        raise InputError(f"{setting}: '{source}' is not a file, and can't be loaded as a data set: {error}") from None
    if isinstance(dataset, dict):
        default_splits = ("train",) if setting == "data.train" else ("validation", "test")
        split = split or next((name for name in default_splits if name in dataset), default_splits[0])
        if split not in dataset:
            hint = suggest(split, dataset)
            raise InputError(f"{setting}: '{source}' has no split '{split}'. Set {setting}_split. {hint}")
        dataset = dataset[split]
    elif split is not None:
        raise InputError(f"{setting}_split is set, but '{source}' has no splits.")
    # The Arrow format gives the values as they are stored, so that no image is decoded yet.
    return _with_row_numbers(dataset.with_format("arrow")[:].to_pylist(), source)
