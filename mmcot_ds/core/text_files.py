"""The user's files: text, however their editor saved it, and the folder of their cache."""

import codecs
import os
from pathlib import Path

from mmcot_ds.core.errors import InputError


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mmcot_ds"


def read_text(path: Path, setting: str) -> str:
    """The file's text, without a byte-order mark and with "\\n" line ends. `setting` is what named the file."""
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"{setting}: can't read '{path}': {error.strerror}.") from None
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{setting}: '{path}', line {line}, is not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
