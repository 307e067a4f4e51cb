"""Checks chat messages, and converts those of ShareGPT and ms-swift to the form of OpenAI and TRL."""

import math
from typing import Any

from mmcot_ds.core.errors import InputError
from mmcot_ds.data.json_text import parse_if_text

Messages = list[dict[str, Any]]

MAX_MESSAGES = 2000  # in one list
_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "observation": "tool", "tool_response": "tool"}
_CALL_ROLES = ("function_call", "tool_call")  # the content of such a message is a tool call, as JSON


def normalise_prompt(prompt: Any, origin: str) -> str | Messages:
    """Returns a row's prompt as text or as checked messages."""
    if isinstance(prompt, list) and prompt:
        return normalise_messages(prompt, origin)
    if is_number(prompt):
        return str(prompt)
    if not isinstance(prompt, str) or not prompt.strip():
        raise InputError(f"{origin}: the prompt must be text or a list of messages, not {prompt!r:.100}.")
    return prompt


def normalise_messages(messages: list[Any], origin: str) -> Messages:
    """Returns copies of chat messages, each with its content as one string unless it has parts that are not text."""
    _check_count(messages, origin)
    return [_normalise_message(message, origin) for message in messages]


def read_conversation(value: Any, name: str, origin: str) -> Messages:
    """Returns the messages of a column that holds a whole conversation, in any of the supported forms."""
    if not isinstance(value, list) or not value:
        raise InputError(f"{origin}: '{name}' must be a list of messages, not {value!r:.100}.")
    _check_count(value, origin)
    messages: list[Any] = []
    for message in value:
        if isinstance(message, dict) and message.get("role") is None and "from" in message:
            other_keys = {key: item for key, item in message.items() if key not in ("from", "value")}
            message = other_keys | {"role": message["from"], "content": message.get("value")}
        role = str(message.get("role")).strip().lower() if isinstance(message, dict) else None
        if role in _CALL_ROLES:
            _add_tool_calls(messages, message.get("content"), role, origin)
        elif role in _ROLE_ALIASES:
            messages.append(message | {"role": _ROLE_ALIASES[role]})
        else:
            messages.append(message)
    return normalise_messages(messages, origin)


def is_number(value: Any) -> bool:
    """Returns whether a value is a number that can stand in place of text. True, False and NaN are not."""
    return type(value) is int or (type(value) is float and not math.isnan(value))


def _check_count(messages: list[Any], origin: str) -> None:
    if len(messages) > MAX_MESSAGES:
        raise InputError(f"{origin}: the row has {len(messages)} messages, and the limit is {MAX_MESSAGES}.")


def _add_tool_calls(messages: list[Any], content: Any, role: str, origin: str) -> None:
    """Adds the calls in a message of their own to the assistant's turn, which is begun if need be."""
    parsed = parse_if_text(content, origin, role)
    calls = [{"type": "function", "function": call} for call in (parsed if isinstance(parsed, list) else [parsed])]
    turn = {"role": "assistant", "content": ""}
    if messages and isinstance(messages[-1], dict) and messages[-1].get("role") == "assistant":
        turn = _normalise_message(messages.pop(), origin)
    messages.append(turn | {"tool_calls": [*turn.get("tool_calls", ()), *calls]})


def _normalise_message(message: Any, origin: str) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError(f"{origin}: each message needs a 'role' and a 'content', unlike {message!r:.100}.")
    # Parquet and Arrow give every message the keys of all the others, with None as the value.
    message = {key: value for key, value in message.items() if value is not None}

    # Chat templates compare the standard roles exactly, so "User " would not be recognised.
    role = message["role"].strip().lower()
    if role in ("system", "user", "assistant"):
        message["role"] = role

    if "tool_calls" in message:
        message["tool_calls"] = _checked_tool_calls(message["tool_calls"], origin)
    if message.get("tool_calls"):
        message.setdefault("content", "")

    content = message.get("content")
    if isinstance(content, list):
        if all(map(_is_text_part, content)):
            message["content"] = "".join(part["text"] for part in content)
    elif is_number(content):
        message["content"] = str(content)
    elif not isinstance(content, str):
        raise InputError(f"{origin}: a message's 'content' must be text or a list of parts, not {content!r:.100}.")
    return message


def _checked_tool_calls(value: Any, origin: str) -> list[dict[str, Any]]:
    calls = parse_if_text(value or [], origin, "tool_calls")
    if not isinstance(calls, list) or not all(map(_is_tool_call, calls)):
        raise InputError(f"{origin}: 'tool_calls' must be a list of calls, each with a name, unlike {value!r:.100}.")
    return calls


def _is_tool_call(call: Any) -> bool:
    function = call.get("function", call) if isinstance(call, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
