"""A row as turns of a conversation, each a sequence of texts and images."""

from dataclasses import dataclass, field, replace
from typing import Any

from mmcot_ds.core.errors import InputError
from mmcot_ds.core.images import ImageFile, image_file
from mmcot_ds.data.rows import Row
from mmcot_ds.data.schemas import IMAGE_MARK

Part = str | ImageFile


@dataclass(frozen=True)
class Turn:
    role: str
    parts: list[Part]
    extra: dict[str, Any] = field(default_factory=dict)  # the message's other keys, for the chat template


def images_of(turns: list[Turn]) -> list[ImageFile]:
    return [part for turn in turns for part in turn.parts if isinstance(part, ImageFile)]


def with_system(turns: list[Turn], text: str | None) -> list[Turn]:
    """A row's own system turn takes precedence."""
    return turns if text is None or turns[0].role == "system" else [Turn("system", [text]), *turns]


def is_typed(value: Any) -> bool:
    """Whether this is a list of parts such as {"type": "text", "text": "..."}."""
    kinds = ("text", "image", "image_url")
    return isinstance(value, list) and any(isinstance(part, dict) and part.get("type") in kinds for part in value)


def prompt_turns(row: Row) -> list[Turn]:
    """The row's images go where the prompt has places for them, or else before its first user turn's text."""
    named = [row.columns.get(name) for name in ("image", "images")]
    files = [image_file(v, row.origin, row.folder) for x in named if x for v in (x if isinstance(x, list) else [x])]
    messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
    contents = [_parts(message["content"], row, marks=bool(files)) for message in messages]
    places = sum(part is None for parts in contents for part in parts)
    if places and places != len(files):
        raise InputError(f"{row.origin}: the prompt has {places} place(s) for images, and the row names {len(files)}.")
    turns = [
        Turn(
            message["role"],
            [files.pop(0) if part is None else part for part in parts],
            {key: value for key, value in message.items() if key not in ("role", "content")},
        )
        for message, parts in zip(messages, contents, strict=True)
    ]
    if files:
        first = next((i for i, turn in enumerate(turns) if turn.role == "user"), None)
        if first is None:
            raise InputError(f"{row.origin}: the prompt has no user turn to put its images in.")
        turns[first] = replace(turns[first], parts=[*files, *turns[first].parts])
    return turns


def column_parts(value: Any, name: str, row: Row) -> list[Part]:
    """Text, or typed parts whose images name their files."""
    parts = _parts(value, row, marks=False)
    if None in parts:
        raise InputError(
            f'{row.origin}: an image in \'{name}\' must name its file: {{"type": "image", "image": "a.png"}}.'
        )
    return [part for part in parts if part is not None]


def completion_parts(row: Row) -> list[Part]:
    """What SFT trains on: the `completion`, or else the `answer`."""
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


def _parts(content: Any, row: Row, marks: bool) -> list[Part | None]:
    """None is a place for one of the row's images."""
    parts: list[Part | None] = []
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "text" and isinstance(part.get("text"), str):
            first, *rest = part["text"].split(IMAGE_MARK) if marks else [part["text"]]
            parts += [first, *(x for text in rest for x in (None, text))]
        elif kind in ("image", "image_url"):
            named = next((part[key] for key in ("image", "path", "url", "image_url") if part.get(key)), None)
            parts.append(None if named is None else image_file(named, row.origin, row.folder))
        else:
            raise InputError(f"{row.origin}: a part must be text or an image, unlike {part!r:.100}.")
    return [part for part in parts if part != ""]
