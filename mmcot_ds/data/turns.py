"""Reads a row's prompt and SFT target as the turns and parts of a conversation."""

from dataclasses import replace
from typing import Any

from mmcot_ds.core.conversation import Part, Turn
from mmcot_ds.core.errors import InputError
from mmcot_ds.core.images import ImageFile, image_file
from mmcot_ds.data.rows import Row
from mmcot_ds.data.schemas import IMAGE_MARK


def is_typed(value: Any) -> bool:
    """Returns whether the value is a list of typed parts, such as {"type": "text", "text": "..."}."""
    kinds = ("text", "image", "image_url")
    return isinstance(value, list) and any(isinstance(part, dict) and part.get("type") in kinds for part in value)


def prompt_turns(row: Row) -> list[Turn]:
    """Returns the prompt, with the row's images in their marked places or else before its first user turn's text."""
    files = _image_files(row)
    messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
    contents = [_parts(message["content"], row, read_marks=bool(files)) for message in messages]
    places = sum(part is None for parts in contents for part in parts)
    if places and places != len(files):
        raise InputError(f"{row.origin}: the prompt has {places} place(s) for images, and the row names {len(files)}.")
    turns = [
        Turn(
            role=message["role"],
            parts=[files.pop(0) if part is None else part for part in parts],
            extra={key: value for key, value in message.items() if key not in ("role", "content")},
        )
        for message, parts in zip(messages, contents, strict=True)
    ]
    if files:
        first_user = next((number for number, turn in enumerate(turns) if turn.role == "user"), None)
        if first_user is None:
            raise InputError(f"{row.origin}: the prompt has no user turn to put its images in.")
        turns[first_user] = replace(turns[first_user], parts=[*files, *turns[first_user].parts])
    return turns


def column_parts(value: Any, name: str, row: Row) -> list[Part]:
    """Returns the parts of a column that holds text, or typed parts whose images name their files."""
    parts = _parts(value, row, read_marks=False)
    if None in parts:
        raise InputError(
            f'{row.origin}: an image in \'{name}\' must name its file: {{"type": "image", "image": "a.png"}}.'
        )
    return [part for part in parts if part is not None]


def completion_parts(row: Row) -> list[Part]:
    """Returns what SFT trains on, which is the row's `completion`, or else its `answer`."""
    name = "answer" if row.columns.get("completion") is None else "completion"
    value = row.columns.get(name)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict) and "role" in value[0]:
        value = value[0].get("content")
    if isinstance(value, int | float):
        value = str(value)
    if not (is_typed(value) or (isinstance(value, str) and value.strip())):
        raise InputError(
            f"{row.origin}: SFT needs a 'completion' or an 'answer' that is text, typed parts or one message, "
            f"not {value!r:.100}."
        )
    return column_parts(value, name, row)


def _image_files(row: Row) -> list[ImageFile]:
    values = []
    for column in filter(None, (row.columns.get("image"), row.columns.get("images"))):
        values += column if isinstance(column, list) else [column]
    return [image_file(value, row.origin, row.folder) for value in values]


def _parts(content: Any, row: Row, read_marks: bool) -> list[Part | None]:
    """Splits a message's content into texts and images. None stands for a place for one of the row's images."""
    parts: list[Part | None] = []
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "text" and isinstance(part.get("text"), str):
            first, *rest = part["text"].split(IMAGE_MARK) if read_marks else [part["text"]]
            parts.append(first)
            for text in rest:
                parts += [None, text]
        elif kind in ("image", "image_url"):
            source = next((part[key] for key in ("image", "path", "url", "image_url") if part.get(key)), None)
            parts.append(None if source is None else image_file(source, row.origin, row.folder))
        else:
            raise InputError(f"{row.origin}: a part must be text or an image, unlike {part!r:.100}.")
    return [part for part in parts if part != ""]
