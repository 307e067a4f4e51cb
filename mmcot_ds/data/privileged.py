"""The privileged teacher's prompts: the student's, with something that the student didn't see."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from mmcot_ds.config.template import fill, placeholders
from mmcot_ds.data.prompts import Encoder
from mmcot_ds.data.rows import Row
from mmcot_ds.errors import InputError, suggest

# These exist only once a group is judged. Any other placeholder but {prompt} is a column.
JUDGED = ("feedback", "sibling")
_DEFAULTS = {
    "privileged_context": "{prompt}\n\n{privileged_context}",
    "answer": "{prompt} (Hint: the answer is {answer}.)",
}


class PrivilegedPrompts:
    def __init__(self, template: str | None, rows: list[Row], encoder: Encoder) -> None:
        """Checks that each row has what the template names, and still fits the teacher's context with it."""
        self._template, self._rows, self._encoder = template, rows, encoder
        self._judged = [name for name in placeholders(template or "") if name in JUDGED]
        blank = dict.fromkeys(self._judged, "")
        self._ids = encoder.encode_all([self.row(index, blank) for index in range(len(rows))])

    def ids(self, index: int, judged: Mapping[str, str | None]) -> Tensor | None:
        """None if the template names feedback or a sibling that there isn't, or that doesn't fit."""
        if not self._judged:
            return self._ids[index]
        return self._encoder.encode(self.row(index, judged)) if all(judged[name] for name in self._judged) else None

    def row(self, index: int, judged: Mapping[str, str | None]) -> Row:
        """The template takes the place of the text, or of the last user turn."""
        row = self._rows[index]
        template = self._template or _default_template(row)
        values = {name: _value(row, name, judged) for name in placeholders(template) if name != "prompt"}
        origin = f"{row.origin}, with the teacher's context"
        if isinstance(row.prompt, str):
            return replace(row, origin=origin, prompt=fill(template, values | {"prompt": row.prompt}))
        turns = [i for i, message in enumerate(row.prompt) if message["role"] == "user"]
        if not turns:
            raise InputError(f"{row.origin}: the prompt has no user turn to put the teacher's context in.")
        messages, last = list(row.prompt), row.prompt[turns[-1]]
        messages[turns[-1]] = last | {"content": fill(template, values | {"prompt": last["content"]})}
        return replace(row, origin=origin, prompt=messages)


def has_default_context(row: Row) -> bool:
    return any(_text(row.columns.get(column)) for column in _DEFAULTS)


def _default_template(row: Row) -> str:
    for column, template in _DEFAULTS.items():
        if _text(row.columns.get(column)):
            return template
    raise InputError(
        f"{row.origin}: there is nothing to show the privileged teacher. Give the row a 'privileged_context' or an "
        "'answer', or name another column in teacher.template."
    )


def _value(row: Row, name: str, judged: Mapping[str, str | None]) -> str:
    if name in JUDGED:
        if name in row.columns:
            raise InputError(f"{row.origin}: {{{name}}} in teacher.template is reserved. Rename the column '{name}'.")
        return judged[name] or ""
    value: Any = row.columns
    for key in [name] if name in row.columns else name.split("."):
        if not isinstance(value, dict) or key not in value:
            choices = [*row.columns, *JUDGED] if value is row.columns else value if isinstance(value, dict) else []
            hint = suggest(key, choices) if choices else ""
            raise InputError(f"{row.origin}: teacher.template names the column '{name}', which is missing. {hint}")
        value = value[key]
    if not _text(value):
        raise InputError(f"{row.origin}: '{name}' is empty, so there is nothing to show the privileged teacher.")
    return _text(value)


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value if value.strip() else ""
    return "" if value in (None, [], {}) else json.dumps(value, ensure_ascii=False)
