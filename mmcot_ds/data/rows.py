"""Reads JSONL into rows with a prompt."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmcot_ds import toy
from mmcot_ds.errors import InputError
from mmcot_ds.text_files import read_text

Messages = list[dict[str, Any]]
_KNOWN_COLUMNS = ("prompt", "question", "answer", "completion", "privileged_context", "image", "images")


@dataclass(frozen=True)
class Row:
    origin: str  # file and line, for messages
    prompt: str | Messages
    columns: dict[str, Any]  # everything but `prompt`
    folder: Path = Path()  # what the paths of its images count from


def read_rows(source: str, setting: str) -> list[Row]:
    if source in toy.SPLITS:
        return [_row(record, f"{source}, row {i}") for i, record in enumerate(toy.rows(source), 1)]
    rows = []
    # Not splitlines(), which also breaks at characters that JSON strings may hold, such as U+2028.
    for number, line in enumerate(read_text(Path(source), setting).split("\n"), 1):
        if line.strip():
            origin = f"{source}, line {number}"
            try:
                record = json.loads(line, object_pairs_hook=_without_repeats)
                json.dumps(record, ensure_ascii=False).encode()
            except UnicodeEncodeError:
                raise InputError(f"{origin}: half of an escaped character (a lone surrogate) is not text.") from None
            except ValueError as error:
                problem = error.msg if isinstance(error, json.JSONDecodeError) else error
                raise InputError(f"{origin}: {problem}. {setting} must be JSONL: one JSON object a line.") from None
            rows.append(replace(_row(record, origin), folder=Path(source).expanduser().parent))
    if not rows:
        raise InputError(f"{setting}: '{source}' has no rows.")
    return rows


def fingerprint(rows: list[Row]) -> str:
    """Depends on what the rows hold, not on where or how they were saved."""
    sha = hashlib.sha256()
    for row in rows:
        sha.update(json.dumps([row.prompt, row.columns], sort_keys=True).encode())
    return sha.hexdigest()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"'{key}' is given twice")
        record[key] = value
    return record


def _row(record: Any, origin: str) -> Row:
    if not isinstance(record, dict):
        raise InputError(f"{origin}: expected a JSON object on each line, not a {type(record).__name__}.")
    columns = dict(record)
    for name in record:
        plain = name.strip().lower()
        if plain in _KNOWN_COLUMNS and plain not in columns:
            columns[plain] = columns.pop(name)
    prompt = columns.pop("prompt", None)
    if prompt is None:
        prompt = columns.get("question")
    if prompt is None and "question" not in columns and "prompt" not in record:
        raise InputError(f"{origin}: no 'prompt' or 'question'. The columns are: {', '.join(record) or 'none'}.")
    if isinstance(prompt, list) and prompt:
        return Row(origin, [_message(message, origin) for message in prompt], columns)
    if not isinstance(prompt, str) or not prompt.strip():
        raise InputError(f"{origin}: the prompt must be text or a list of messages, not {prompt!r}.")
    return Row(origin, prompt, columns)


def _message(message: Any, origin: str) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError(f"{origin}: each message needs a 'role' and a 'content', unlike {message!r}.")
    content, role = message.get("content"), message["role"].strip().lower()
    if role in ("system", "user", "assistant"):  # chat templates compare these exactly
        message = message | {"role": role}
    if isinstance(content, list):
        if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
            return message
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"{origin}: a message's 'content' must be text, not {content!r}.")
    return message | {"content": content}
