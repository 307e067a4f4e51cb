"""Writes files so that a crash can't leave them half written, and checks the version of a stored format."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mmcot_ds.core.errors import InputError

FORMAT = 1  # the format version of the run directory and everything in it


def check_format(version: Any, path: Path) -> None:
    """Checks that this release can read the format version that is stored at `path`."""
    if version != FORMAT:
        raise InputError(f"{path} has format {version}, and this version reads format {FORMAT}. Upgrade mmcot-ds.")


def flush(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Writes a temporary file and renames it, so that `path` has either its old content or all of the new."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)
        flush(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def append_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """Appends records to a JSON Lines file, and waits until they are on disk."""
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(map(json_line, records)))
        file.flush()
        os.fsync(file.fileno())


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Returns the records of a JSON Lines file, or none if the file does not exist.

    A last line without a newline was cut short by a crash, and is left out.
    """
    if not path.exists():
        return []
    complete_lines = path.read_bytes().split(b"\n")[:-1]
    return [json.loads(line) for line in complete_lines]


def json_line(record: Mapping[str, Any]) -> str:
    """Returns a record as one line of JSON. JSON has no NaN or infinity, so a field with such a value becomes null."""
    finite_record = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in record.items()
    }
    return json.dumps(finite_record, ensure_ascii=False) + "\n"
