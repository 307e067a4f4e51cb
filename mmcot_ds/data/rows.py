"""Turns the records of any data source into checked rows, each with a prompt and its other columns."""

import hashlib
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mmcot_ds.config.data import DataConfig
from mmcot_ds.core.errors import InputError
from mmcot_ds.data.schemas import has_prompt_column, standardise
from mmcot_ds.data.sources import MAX_ROW_BYTES, read_records

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Row:
    """One example of a data set: a prompt, and the columns that rewards, teachers and SFT read."""

    origin: str  # the file and line, for error messages
    prompt: str | Messages
    columns: dict[str, Any]  # every column except `prompt`
    folder: Path = Path()  # the folder that relative image paths are resolved against


def read_rows(source: str, setting: str, config: DataConfig | None = None) -> list[Row]:
    """Reads and checks every row of a source. `setting` is the setting that named it: data.train or data.eval."""
    config = config or DataConfig(train=source)
    column_mapping = config.columns.model_dump(exclude_none=True)
    split = config.train_split if setting == "data.train" else config.eval_split
    records = read_records(source, setting, split, partial(has_prompt_column, mapping=column_mapping))
    path = Path(source).expanduser()
    folder = path if path.is_dir() else path.parent

    rows = []
    for origin, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{origin}: expected a JSON object, not a {type(record).__name__}.")
        size = _approximate_bytes(record)
        if size > MAX_ROW_BYTES:
            raise InputError(f"{origin}: the row has {size >> 20} MiB, and the limit is {MAX_ROW_BYTES >> 20} MiB.")
        columns = standardise(record, column_mapping, origin)
        prompt = _normalise_prompt(columns.pop("prompt", None), origin)
        rows.append(Row(origin, prompt, columns, folder))
    if not rows:
        raise InputError(f"{setting}: '{source}' has no rows.")
    return rows


def fingerprint(rows: list[Row]) -> str:
    """Returns a hash of the rows' content, which does not depend on where the rows were saved.

    Runs and packed caches store values derived from this hash, so a change to it would keep runs from resuming.
    """
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps([row.prompt, row.columns], sort_keys=True, default=as_text).encode())
    return digest.hexdigest()


def as_text(value: Any) -> str:
    """Returns text to stand for a value that JSON can't hold, such as a date. Bytes are replaced by their hash."""
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else str(value)


def _approximate_bytes(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_approximate_bytes, value.values()))
    if isinstance(value, list):
        return sum(map(_approximate_bytes, value))
    return len(value) if isinstance(value, str | bytes) else 8


def _normalise_prompt(prompt: Any, origin: str) -> str | Messages:
    if isinstance(prompt, list) and prompt:
        return [_normalise_message(message, origin) for message in prompt]
    if _is_number(prompt):
        return str(prompt)
    if not isinstance(prompt, str) or not prompt.strip():
        raise InputError(f"{origin}: the prompt must be text or a list of messages, not {prompt!r:.100}.")
    return prompt


def _normalise_message(message: Any, origin: str) -> dict[str, Any]:
    """Returns a copy of a chat message whose content is one string, unless it has parts that are not text."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError(f"{origin}: each message needs a 'role' and a 'content', unlike {message!r}.")
    # Parquet and Arrow give every message the keys of all the others, with None as the value.
    message = {key: value for key, value in message.items() if value is not None}

    # Chat templates compare the standard roles exactly, so "User " would not be recognised.
    role = message["role"].strip().lower()
    if role in ("system", "user", "assistant"):
        message["role"] = role

    content = message.get("content")
    if isinstance(content, list):
        if all(map(_is_text_part, content)):
            message["content"] = "".join(part["text"] for part in content)
    elif _is_number(content):
        message["content"] = str(content)
    elif not isinstance(content, str):
        raise InputError(f"{origin}: a message's 'content' must be text or a list of parts, not {content!r}.")
    return message


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)  # isinstance() would also accept True and False.


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
