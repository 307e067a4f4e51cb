"""Applies a tokenizer's chat template, and finds out which tokens it marks turns with."""

import inspect
import json
import re
from collections import Counter
from collections.abc import Mapping
from datetime import date
from functools import cached_property
from itertools import dropwhile, takewhile
from typing import Any

from mmcot_ds.config.data import DataConfig
from mmcot_ds.core.errors import InputError
from mmcot_ds.models.info import ModelInfo

Message = dict[str, Any]

_PROBE = "\ufdd2"  # the content of a turn that is rendered only to see what the template writes around it
_DATE_DIRECTIVES = [f"%{letter}" for letter in "aAbBcdDeFHIjmMpSTuwxXyYzZ"] + ["%-d", "%-m"]


def uses_template(model: ModelInfo, config: DataConfig) -> bool:
    return config.chat_template and model.tokenizer.chat_template is not None


def prints_date(model: ModelInfo, config: DataConfig) -> bool:
    """Returns whether the job's chat template asks for today's date."""
    return uses_template(model, config) and "strftime_now" in str(model.tokenizer.chat_template)


class ChatTemplate:
    """A model's chat template, with the job's arguments and date."""

    def __init__(self, model: ModelInfo, config: DataConfig) -> None:
        self.source = str(model.tokenizer.chat_template)
        self.words = set(re.findall(r"\w+", self.source))  # among which are the arguments that it uses
        self.takes_typed_parts = model.image_processor is not None and model.image_processor.in_template
        self.parses_tool_arguments = True
        self._tokenizer = model.tokenizer
        self._stop_tokens = model.medium.format.stop_tokens
        self._arguments = config.template_arguments
        self._preamble = "" if config.template_date is None else _fixed_date_macro(config.template_date)
        parameters = inspect.signature(model.tokenizer.apply_chat_template).parameters
        self._reserved_names = {"messages", "conversations", *parameters} - {"tools", "documents"}
        self._check_names(self._arguments, "data.template_arguments")

    def render(self, messages: list[Message], arguments: Mapping[str, Any], origin: str, **options: bool) -> str:
        """Returns the text of the messages. `arguments` are a row's, and `options` are for `apply_chat_template`."""
        self._check_names(arguments, origin)
        arguments = {**self._arguments, **arguments}
        try:
            template = self._preamble + self._tokenizer.get_chat_template(None, arguments.get("tools"))
            return self._tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, **options, **arguments
            )
        except Exception as error:  # A template is a program, and can fail in any way on a row's values.
            raise InputError(f"{origin}: the chat template refuses this conversation: {error!s:.500}") from None

    def with_fitting_tool_calls(
        self, messages: list[Message], arguments: Mapping[str, Any], origin: str
    ) -> list[Message]:
        """Parses the arguments of tool calls that are JSON text, as OpenAI's are, unless the template takes text.

        A template that expects a mapping either fails on text or writes it as a quoted string.
        """
        texts: list[str] = []
        parsed = [_with_parsed_arguments(message, texts) for message in messages]
        if not (texts and self.parses_tool_arguments):
            return messages
        try:
            rendered = self.render(messages, arguments, origin)
        except InputError:
            return parsed
        takes_text = all(text in rendered and json.dumps(text, ensure_ascii=False) not in rendered for text in texts)
        return messages if takes_text else parsed

    @cached_property
    def end_of_turn(self) -> int | None:
        """The token with which the template ends the last assistant turn, or None if it writes none."""
        return self._token_after_probe(self._probe("user", "assistant"))

    @cached_property
    def end_of_earlier_turn(self) -> int | None:
        """The token with which the template ends an assistant turn that a user turn follows."""
        return self._token_after_probe(self._probe("user", "assistant", "user"))

    @cached_property
    def turn_markers(self) -> list[str]:
        """The added tokens that open or close turns.

        Those are the tokens of which a longer conversation has more. So a token that the template's own instructions
        mention is not one of them. Nor are the tags of thinking, which content may hold.
        """
        exchange = self._count_added_tokens(self._probe("user", "assistant"))
        two_exchanges = self._count_added_tokens(self._probe("user", "assistant", "user", "assistant"))
        with_system = self._count_added_tokens(self._probe("system", "user", "assistant"))
        markers = {*(two_exchanges - exchange), *(with_system - exchange)}
        markers |= {token for token in exchange if token in (self.end_of_turn, self._tokenizer.bos_token_id)}
        texts = self._tokenizer.convert_ids_to_tokens(sorted(markers))
        return [text for text in texts if len(text.strip()) > 1 and not text.isalnum() and "think" not in text.lower()]

    @cached_property
    def ignored_roles(self) -> set[str]:
        """The standard roles whose messages the template passes over without an error."""
        probes = {
            "system": ("system", "user"),
            "developer": ("developer", "user"),
            "tool": ("user", "assistant", "tool"),
        }
        texts = {role: self._probe(*roles, marked=role) for role, roles in probes.items() if role not in self.words}
        return {role for role, text in texts.items() if text and _PROBE not in text}

    def _check_names(self, arguments: Mapping[str, Any], origin: str) -> None:
        for name in arguments:
            if name in self._reserved_names:
                raise InputError(f"{origin}: '{name}' is set by the trainer, so it can't be a template's argument.")

    def _probe(self, *roles: str, marked: str = "assistant") -> str:
        """Renders turns with these roles, or returns no text if the template refuses them. `marked` gets `_PROBE`."""
        messages = []
        for role in roles:
            text = _PROBE if role == marked else "a"
            content = [{"type": "text", "text": text}] if self.takes_typed_parts else text
            messages.append({"role": role, "content": content})
        try:
            return self.render(messages, {}, "")
        except InputError:
            return ""

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    @cached_property
    def _added_tokens(self) -> set[int]:
        added = {number for text, number in self._tokenizer.get_added_vocab().items() if text.strip()}
        return added - ({self._tokenizer.unk_token_id} - self._stop_tokens)

    def _count_added_tokens(self, text: str) -> Counter[int]:
        return Counter(token for token in self._ids(text) if token in self._added_tokens)

    def _token_after_probe(self, text: str) -> int | None:
        """Returns the token that ends the assistant's turn, among the first run of added tokens after its content."""
        ids = self._ids(text.partition(_PROBE)[2].rstrip())
        rest = list(dropwhile(lambda token: token not in self._added_tokens, ids))
        closing_tokens = list(takewhile(self._added_tokens.__contains__, rest))
        if not closing_tokens:
            return None
        # If more follows the run, its later tokens open the next turn.
        likeliest = closing_tokens[-1] if closing_tokens == rest else closing_tokens[0]
        return next((token for token in closing_tokens if token in self._stop_tokens), likeliest)


def _fixed_date_macro(day: date) -> str:
    """Returns a Jinja macro that hides transformers' `strftime_now`. A function can't be passed to a template."""
    replacements = "".join(f" | replace('{directive}', '{day.strftime(directive)}')" for directive in _DATE_DIRECTIVES)
    return "{% macro strftime_now(format) %}{{ format" + replacements + " }}{% endmacro %}\n"


def _with_parsed_arguments(message: Message, texts: list[str]) -> Message:
    """Returns a message whose tool calls have mappings as arguments, and appends the texts that it parsed."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        function = call.get("function", call)
        try:
            arguments = json.loads(function["arguments"])
        except (KeyError, TypeError, ValueError, RecursionError):
            calls.append(call)
            continue
        texts.append(function["arguments"])
        function = function | {"arguments": arguments}
        calls.append(call | {"function": function} if "function" in call else function)
    return message | {"tool_calls": calls}
