"""Writes files so that a crash can't leave them half written, and checks the version of a stored format."""

import errno
import json
import logging
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmcot_ds.core.errors import InputError

logger = logging.getLogger(__name__)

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


def give_usual_permissions(file: Path) -> None:
    """Gives a file the permissions of its newly made folder, which follow the user's umask, without the right to run.

    safetensors makes its files readable by their owner alone.
    """
    # Some file systems, such as mounted object stores, have no permissions to change.
    with suppress(OSError):
        file.chmod(file.parent.stat().st_mode & 0o666)


def out_of_space_code(error: Exception) -> int | None:
    """Returns the errno of an error that means a full disk, an exhausted quota or too large a file, and else None."""
    for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        # safetensors and tokenizers keep only the text of an OS error, so the errno is recovered from that text.
        if getattr(error, "errno", None) == code or f"(os error {code})" in str(error):
            return code
    return None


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

    A half-written last line is what a crash leaves, and is left out with a warning. Any other line that holds no record
    raises InputError.
    """
    if not path.is_file():
        return []
    lines = path.read_bytes().rstrip().splitlines()
    records = []
    for number, line in enumerate(lines, 1):
        record = _parse_record(line)
        if record is not None:
            records.append(record)
        elif number == len(lines):
            logger.warning("The last line of '%s' is half written, and is left out.", path)
        elif line.strip():
            raise InputError(f"'{path}' is damaged: line {number} is not a JSON object. Repair or remove that line.")
    return records


def _parse_record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def json_line(record: Mapping[str, Any]) -> str:
    """Returns a record as one line of JSON. JSON has no NaN or infinity, so a field with such a value becomes null."""
    finite_record = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in record.items()
    }
    return json.dumps(finite_record, ensure_ascii=False) + "\n"
