"""Recognises the column names of other trainers and data sets, and adds ours. The original columns stay."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from mmcot_ds.core.errors import InputError, suggest

IMAGE_MARK = "<image>"
_OURS = ("prompt", "question", "answer", "completion", "privileged_context", "image", "images")
_PROMPTS = ("prompt", "question", "problem")
_REFERENCE = re.compile(r"<image_start>\[(\w+)\]<image_end>")  # Zebra-CoT's


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def names_a_prompt(names: Iterable[str], mapping: Mapping[str, str]) -> bool:
    wanted = [_plain(mapping["prompt"])] if "prompt" in mapping else _PROMPTS
    return any(_plain(name) in wanted for name in names)


def standardise(record: dict[str, Any], mapping: Mapping[str, str], origin: str) -> dict[str, Any]:
    """`mapping` gives, for any of our names, the user's column or a dotted path into one."""
    columns, by_name = dict(record), {}
    for name, value in record.items():
        if (plain := _plain(name)) in by_name and plain in _OURS:
            raise InputError(f"{origin}: two columns are called '{plain}', apart from their letter case.")
        by_name[plain] = value
        if plain in _OURS:
            columns[plain] = columns.pop(name)
    for ours, theirs in mapping.items():
        columns[ours] = by_name[ours] = _look_up(record, theirs, ours, origin)
    if not any(name in by_name for name in _PROMPTS):
        raise InputError(
            f"{origin}: no 'prompt' or 'question'. The columns are: {', '.join(record) or 'none'}. "
            "Name one in data.columns.prompt."
        )
    verl = by_name.get("reward_model")
    found = {
        "prompt": next((by_name[name] for name in _PROMPTS if by_name.get(name) is not None), None),
        "answer": verl.get("ground_truth") if isinstance(verl, dict) else by_name.get("final_answer"),
    }
    columns |= {name: value for name, value in found.items() if columns.get(name) is None and value is not None}
    return _with_numbered_images(columns, by_name, origin)


def _look_up(record: dict[str, Any], path: str, ours: str, origin: str) -> Any:
    value: Any = record
    for key in [path] if _plain(path) in map(_plain, record) else path.split("."):
        known = {_plain(name): name for name in value} if isinstance(value, dict) else {}
        if _plain(key) not in known:
            hint = suggest(key, known.values()) if known else ""
            raise InputError(f"{origin}: data.columns.{ours} names '{path}', which is missing. {hint}".strip())
        value = value[key if key in value else known[_plain(key)]]
    return value


def _numbered(by_name: dict[str, Any], stem: str) -> dict[int, Any]:
    matches = ((re.fullmatch(rf"{stem}_(\d+)", name), value) for name, value in by_name.items() if value)
    return dict(sorted((int(match[1]), value) for match, value in matches if match))


def _with_numbered_images(columns: dict[str, Any], by_name: dict[str, Any], origin: str) -> dict[str, Any]:
    """Zebra-CoT names its images within the text; ThinkMorph's follow their thoughts by number."""

    def image(name: str) -> Any:
        if not by_name.get(_plain(name)):
            raise InputError(f"{origin}: the text refers to the image '{name}', which the row lacks.")
        return by_name[_plain(name)]

    prompt, shown = columns.get("prompt"), list(_numbered(by_name, "problem_image").values())
    if isinstance(prompt, str) and (named := _REFERENCE.findall(prompt)):
        shown = [value for value in shown if not any(value is image(name) for name in named)]
        columns["prompt"] = IMAGE_MARK * len(shown) + _REFERENCE.sub(IMAGE_MARK, prompt)
        shown += map(image, named)
    if shown:
        if columns.get("images") or columns.get("image"):
            raise InputError(f"{origin}: the row has both 'problem_image_N' and 'images'. Keep one kind.")
        columns["images"] = shown
    parts: list[tuple[str, Any]] = []
    if isinstance(trace := by_name.get("text_reasoning_trace"), str):
        pieces = _REFERENCE.split(trace)
        parts = [("image", image(piece)) if i % 2 else ("text", piece) for i, piece in enumerate(pieces)]
    thoughts = _numbered(by_name, "rea?soning_thought")
    drawn = _numbered(by_name, "reasoning_image") if thoughts else {}
    for number in sorted({*thoughts, *drawn}):
        parts += [(kind, each[number]) for kind, each in (("text", thoughts), ("image", drawn)) if number in each]
    if parts and columns.get("completion") is None:
        parts += [] if columns.get("answer") is None else [("text", f"\nAnswer: {columns['answer']}")]
        columns["completion"] = [{"type": kind, kind: value} for kind, value in parts if value]
    return columns
