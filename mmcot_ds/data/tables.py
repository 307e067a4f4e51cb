"""Reads the rows of a CSV or TSV file."""

import csv
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mmcot_ds.core.errors import InputError
from mmcot_ds.data.json_text import MAX_ROW_BYTES, parse_json

# Given the cells of a line, this returns how many are known column names, or 0 if none names the prompt.
HeaderScore = Callable[[list[str]], int]

SEPARATORS = (",", ";", "\t", "|")
HEADER_SEARCH_LINES = 10  # A title may stand above a table's header.
_START_OF_MESSAGE_LIST = re.compile(r"""\s*\[\s*\{\s*["'](role|content|type|from|value)["']""")


class _Record(NamedTuple):
    cells: list[str]
    end: int  # the index of the line after it, since a quoted cell may span lines


class _Header(NamedTuple):
    line: int  # an index
    separator: str
    names: list[str]


def read_table(text: str, source: str, header_score: HeaderScore) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the rows below the header, each with its origin. Blank rows and repeats of the header are left out."""
    csv.field_size_limit(MAX_ROW_BYTES)
    lines = text.split("\n")
    header_line, separator, _ = _find_header(lines[:HEADER_SEARCH_LINES], source, header_score)
    record = _read_record(lines, header_line, separator, f"{source}, line {header_line + 1}")
    names = [name.strip() for name in record.cells]
    # A header such as `question, answer` shows that the file's author puts a space after each separator.
    is_spaced = f"{separator} " in lines[header_line].rstrip()
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise InputError(f"{source}, line {header_line + 1}: the column '{name}' is given twice.")
        seen.add(name)

    while record.end < len(lines):
        start = record.end
        origin = f"{source}, line {start + 1}"
        record = _read_record(lines, start, separator, origin, is_spaced)
        stripped_cells = [cell.strip() for cell in record.cells]
        if not any(stripped_cells) or stripped_cells == names:
            continue
        if separator == "\t":
            _check_not_merged(lines[start : record.end], len(names), origin)
        _check_cells(record.cells, names, separator, origin)
        named_cells = zip(names, record.cells, strict=False)
        yield origin, {name: parse_cell(name, cell, origin) for name, cell in named_cells if name}


def _read_record(lines: list[str], start: int, separator: str, origin: str, is_spaced: bool = False) -> _Record:
    """Reads the record that begins on a line.

    In `a, "b"` the space is only spacing, and the quotes enclose the cell. Other leading spaces belong to their cells,
    unless the file `is_spaced`.
    """

    def parse(skips_spaces: bool) -> _Record:
        remaining = (lines[index] + "\n" for index in range(start, len(lines)))
        reader = csv.reader(remaining, delimiter=separator, strict=True, skipinitialspace=skips_spaces)
        return _Record(next(reader), start + reader.line_num)

    try:
        record = parse(skips_spaces=is_spaced)
    except csv.Error as error:
        try:
            return parse(skips_spaces=not is_spaced)
        except csv.Error:
            raise InputError(f"{origin}: {error}. A quote in this row is not closed, or not doubled.") from None
    if not any(cell.startswith(" ") and cell.lstrip(" ").startswith('"') for cell in record.cells):
        return record
    try:
        spaced = parse(skips_spaces=True)
    except csv.Error:  # The quotes enclose only a part of the cell.
        return record
    has_same_cells = [cell.lstrip(" ") for cell in spaced.cells] == [cell.lstrip(" ") for cell in record.cells]
    return record if has_same_cells else spaced


def _check_not_merged(lines: list[str], column_count: int, origin: str) -> None:
    """Refuses a quoted cell that spans what look like whole rows. Many programs write TSV without any quoting."""
    filled_lines = [line for line in lines if line.strip()]
    if (
        len(filled_lines) > 1
        and column_count > 1
        and all(line.count("\t") == column_count - 1 for line in filled_lines)
    ):
        raise InputError(
            f"{origin}: a quote opens a cell that takes in the next {len(lines) - 1} line(s), which look like rows of "
            "their own. Put the cell in quotes and double the quotes within it, or save the data as JSON Lines."
        )


def _check_cells(cells: list[str], names: list[str], separator: str, origin: str) -> None:
    advice = f"Give each column one cell, and quote any cell that contains {separator!r}."
    has_extra_cells = any(cells[len(names) :])
    lacks_cells = any(names[len(cells) :])
    if has_extra_cells or lacks_cells:
        raise InputError(f"{origin}: {len(cells)} cells under {len(names)} columns. {advice}")
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        is_row_number = number == 1 and cell.strip().isdigit()  # pandas and R write these without a name.
        if cell.strip() and not name and not is_row_number:
            raise InputError(
                f"{origin}: {cell!r:.60} is in column {number}, which has no name. Name that column. {advice}"
            )


def _find_header(lines: list[str], source: str, header_score: HeaderScore) -> _Header:
    """Returns the line that names the prompt and the most other known columns, so that a title is passed over."""
    candidates = []
    for index, line in enumerate(lines):
        for separator in SEPARATORS:
            try:
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            except csv.Error as error:
                raise InputError(f"{source}, line {index + 1}: {error}.") from None
            names = [cell.strip() for cell in cells if cell.strip()]
            if header_score(names):
                candidates.append(_Header(index, separator, names))
    if not candidates:
        first_line = next((line for line in lines if line.strip()), "")
        raise InputError(
            f"{source}: no header names a 'prompt' or 'question'. Set data.columns.prompt to the name of the column "
            f"that holds the prompts. The file begins: {first_line:.200}"
        )

    def rank(header: _Header) -> tuple[int, bool]:
        return header_score(header.names), len(header.names) > 1

    best = max(candidates, key=rank)
    for other in candidates:
        begins_alike = other.names[0].lower() == best.names[0].lower()
        if other.line != best.line and rank(other) == rank(best) and begins_alike and other.names != best.names:
            raise InputError(
                f"{source}: line {best.line + 1} and line {other.line + 1} could each be the header. Remove any title."
            )
    return best


def parse_cell(column: str, cell: str, origin: str) -> Any:
    """Returns None for an empty cell, and a list for a JSON list of messages, parts or images.

    Every other cell stays text, so that an answer such as 007 keeps its zeros.
    """
    is_image_list = column.lower() == "images" and cell.startswith("[")
    if is_image_list or _START_OF_MESSAGE_LIST.match(cell):
        return parse_json(cell, f"{origin}, column '{column}'", "A list in a cell must be JSON, with double quotes.")
    return cell or None
