"""Rows with a prompt, whatever they were read from."""

import hashlib
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mmcot_ds.config.schema import DataConfig
from mmcot_ds.core.errors import InputError
from mmcot_ds.data.schemas import names_a_prompt, standardise
from mmcot_ds.data.sources import MAX_ROW_BYTES, read_records

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Row:
    origin: str  # file and line, for messages
    prompt: str | Messages
    columns: dict[str, Any]  # everything but `prompt`
    folder: Path = Path()  # what the paths of its images count from


def read_rows(source: str, setting: str, config: DataConfig | None = None) -> list[Row]:
    """`setting` is data.train or data.eval."""
    config, path, rows = config or DataConfig(train=source), Path(source).expanduser(), []
    mapping = config.columns.model_dump(exclude_none=True)
    split = config.train_split if setting == "data.train" else config.eval_split
    for origin, record in read_records(source, setting, split, partial(names_a_prompt, mapping=mapping)):
        if not isinstance(record, dict):
            raise InputError(f"{origin}: expected a JSON object, not a {type(record).__name__}.")
        if (size := _size(record)) > MAX_ROW_BYTES:
            raise InputError(f"{origin}: the row has {size >> 20} MiB, and the limit is {MAX_ROW_BYTES >> 20}.")
        columns = standardise(record, mapping, origin)
        rows.append(
            Row(origin, _prompt(columns.pop("prompt", None), origin), columns, path if path.is_dir() else path.parent)
        )
    if not rows:
        raise InputError(f"{setting}: '{source}' has no rows.")
    return rows


def fingerprint(rows: list[Row]) -> str:
    """Depends on what the rows hold, not on where they were saved."""
    sha = hashlib.sha256()
    for row in rows:
        sha.update(json.dumps([row.prompt, row.columns], sort_keys=True, default=as_text).encode())
    return sha.hexdigest()


def as_text(value: Any) -> str:
    """For the values of a table that JSON lacks."""
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else str(value)


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 8


def _prompt(prompt: Any, origin: str) -> str | Messages:
    if isinstance(prompt, list) and prompt:
        return [_message(message, origin) for message in prompt]
    if type(prompt) in (int, float):
        return str(prompt)
    if not isinstance(prompt, str) or not prompt.strip():
        raise InputError(f"{origin}: the prompt must be text or a list of messages, not {prompt!r:.100}.")
    return prompt


def _message(message: Any, origin: str) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError(f"{origin}: each message needs a 'role' and a 'content', unlike {message!r}.")
    message = {key: value for key, value in message.items() if value is not None}  # a table fills in what others have
    content, role = message.get("content"), message["role"].strip().lower()
    if role in ("system", "user", "assistant"):  # chat templates compare these exactly
        message = message | {"role": role}
    if type(content) in (int, float):
        content = str(content)
    if isinstance(content, list):
        if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
            return message
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"{origin}: a message's 'content' must be text, not {content!r}.")
    return message | {"content": content}
