"""The privileged teacher's prompts: the student's, with something that the student didn't see."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mmcot_ds.config.template import pieces, placeholders
from mmcot_ds.core.errors import InputError, suggest
from mmcot_ds.data.rows import Row, as_text
from mmcot_ds.data.turns import Part, Turn, column_parts, is_typed, prompt_turns

# These exist only once a group is judged. Any other placeholder but {prompt} is a column.
JUDGED = ("feedback", "sibling")
_DEFAULTS = {
    "privileged_context": "{prompt}\n\n{privileged_context}",
    "answer": "{prompt} (Hint: the answer is {answer}.)",
}


def judged_names(template: str | None) -> list[str]:
    return [name for name in placeholders(template or "") if name in JUDGED]


def has_default_context(row: Row) -> bool:
    return any(not _is_empty(row.columns.get(column)) for column in _DEFAULTS)


def privileged_turns(template: str | None, row: Row, judged: Mapping[str, str | None]) -> list[Turn]:
    """The template takes the place of the last user turn."""
    turns = prompt_turns(row)
    last = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=None)
    if last is None:
        raise InputError(f"{row.origin}: the prompt has no user turn to put the teacher's context in.")
    parts: list[Part] = []
    for text, name in pieces(template or _default_template(row)):
        parts += [text, *(turns[last].parts if name == "prompt" else _value(row, name, judged) if name else [])]
    turns[last] = replace(turns[last], parts=[part for part in parts if part != ""])
    return turns


def _default_template(row: Row) -> str:
    for column, template in _DEFAULTS.items():
        if not _is_empty(row.columns.get(column)):
            return template
    raise InputError(
        f"{row.origin}: there is nothing to show the privileged teacher. Give the row a 'privileged_context' or an "
        "'answer', or name another column in teacher.template."
    )


def _value(row: Row, name: str, judged: Mapping[str, str | None]) -> list[Part]:
    if name in JUDGED:
        if name in row.columns:
            raise InputError(f"{row.origin}: {{{name}}} in teacher.template is reserved. Rename the column '{name}'.")
        return [judged.get(name) or ""]
    value: Any = row.columns
    for key in [name] if name in row.columns else name.split("."):
        if not isinstance(value, dict) or key not in value:
            choices = [*row.columns, *JUDGED] if value is row.columns else value if isinstance(value, dict) else []
            hint = suggest(key, choices) if choices else ""
            raise InputError(f"{row.origin}: teacher.template names the column '{name}', which is missing. {hint}")
        value = value[key]
    if _is_empty(value):
        raise InputError(f"{row.origin}: '{name}' is empty, so there is nothing to show the privileged teacher.")
    if isinstance(value, str) or is_typed(value):
        return column_parts(value, name, row)
    return [json.dumps(value, ensure_ascii=False, default=as_text)]


def _is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})
