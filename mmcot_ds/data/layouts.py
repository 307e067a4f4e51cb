"""Decides which of a row's columns are its prompt, its answer and its SFT target, in each layout of docs/data.md."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmcot_ds.core.errors import InputError
from mmcot_ds.data.messages import Messages, is_number, normalise_messages, normalise_prompt, read_conversation
from mmcot_ds.data.schemas import CONVERSATION_COLUMNS, PROMPT_COLUMNS, look_up, normalise_name, standardise

_GROUND_TRUTH = "reward_model.ground_truth"
# These are never taken unasked, but a user who has one may have meant it.
_OTHER_ANSWERS = ("solution", "ground_truth")
_OTHER_TARGETS = ("solution", "response", "output")


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How a record is understood."""

    prompt: str | Messages
    columns: dict[str, Any]
    conversation: Messages | None  # set if SFT trains on the assistant's turns in a whole conversation
    answer_sources: tuple[str, ...]  # the columns that could be the answer, of which the first was taken
    target_sources: tuple[str, ...]  # the same for the SFT target


def read_layout(record: dict[str, Any], mapping: Mapping[str, str], origin: str) -> Reading:
    """Reads a record. `mapping` is data.columns, whose entries take precedence over every layout."""
    by_name = {normalise_name(name): value for name, value in record.items() if value is not None}
    mapping = _with_conversation_mapped(mapping)
    other_mapping = {name: path for name, path in mapping.items() if name != "messages"}
    has_prompt = "prompt" in mapping or any(name in by_name for name in PROMPT_COLUMNS)
    name = mapping.get("messages") or next((name for name in CONVERSATION_COLUMNS if name in by_name), None)
    prompt: str | Messages

    if name is not None and ("messages" in mapping or not has_prompt):
        value = look_up(record, name, "messages", origin) if "messages" in mapping else by_name[name]
        messages = _with_system_column(read_conversation(value, name, origin), by_name, origin)
        prompt = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        if not prompt:
            raise InputError(f"{origin}: '{name}' has only an assistant turn, so there is no prompt.")
        columns = standardise(record, other_mapping, origin, needs_prompt=False)
        return _with_answer_and_target(prompt, columns, messages, name, by_name, mapping, origin)

    if "instruction" in map(normalise_name, record) and not has_prompt:
        prompt, messages = _read_alpaca(by_name, origin)
        columns = standardise(record, other_mapping, origin, needs_prompt=False)
        return _with_answer_and_target(prompt, columns, messages, "output", by_name, mapping, origin)

    columns = standardise(record, other_mapping, origin)
    prompt = normalise_prompt(columns.get("prompt"), origin)
    has_own_target = columns.get("completion") is not None or columns.get("answer") is not None
    # Some data sets repeat the first user turn of `messages` in a column `prompt`.
    if name is not None and not has_own_target and _is_message_list(by_name[name]):
        messages = _with_system_column(read_conversation(by_name[name], name, origin), by_name, origin)
        return _with_answer_and_target(prompt, columns, messages, name, by_name, mapping, origin)
    return _with_answer_and_target(prompt, columns, None, name, by_name, mapping, origin)


def _is_message_list(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ({"role", "content"} <= set(first) or {"from", "value"} <= set(first))


def _with_conversation_mapped(mapping: Mapping[str, str]) -> dict[str, str]:
    """Reads data.columns.prompt=messages as naming a whole conversation, whose last answer must not be shown."""
    if normalise_name(mapping.get("prompt", "").rpartition(".")[2]) not in CONVERSATION_COLUMNS:
        if "prompt" in mapping and "messages" in mapping:
            raise InputError("data.columns.prompt and data.columns.messages are both set. Keep only one of the two.")
        return dict(mapping)
    return {"messages" if name == "prompt" else name: path for name, path in mapping.items()}


def _with_system_column(messages: Messages, by_name: dict[str, Any], origin: str) -> Messages:
    if not by_name.get("system") or messages[0]["role"] == "system":
        return messages
    return [*normalise_messages([{"role": "system", "content": by_name["system"]}], origin), *messages]


def _read_alpaca(by_name: dict[str, Any], origin: str) -> tuple[str | Messages, Messages]:
    """Returns the prompt and the whole conversation. The prompt is plain text unless the row has earlier turns."""
    texts = [by_name.get(name, "") for name in ("instruction", "input")]
    if not all(isinstance(text, str) or is_number(text) for text in texts):
        raise InputError(f"{origin}: 'instruction' and 'input' must be text, not {texts!r:.100}.")
    question = normalise_prompt("\n".join(str(text) for text in texts if str(text).strip()), origin)
    history = by_name.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError(f"{origin}: 'history' must be a list of [instruction, output] pairs, not {history!r:.100}.")
    turns = [turn for pair in history for turn in zip(("user", "assistant"), pair, strict=True)]
    messages = [{"role": role, "content": content} for role, content in [*turns, ("user", question)]]
    prompt = _with_system_column(normalise_messages(messages, origin), by_name, origin)
    reply = [{"role": "assistant", "content": by_name["output"]}] if "output" in by_name else []
    return question if len(prompt) == 1 else prompt, [*prompt, *normalise_messages(reply, origin)]


def _with_answer_and_target(
    prompt: str | Messages,
    columns: dict[str, Any],
    messages: Messages | None,
    messages_name: str | None,
    by_name: dict[str, Any],
    mapping: Mapping[str, str],
    origin: str,
) -> Reading:
    """Fills in `answer`, and chooses between the conversation and the other columns as the SFT target."""
    columns.pop("prompt", None)
    has_reply = messages is not None and messages[-1]["role"] == "assistant"
    answers = _possible_answers(columns, by_name, mapping)
    if messages is not None and "solution" in by_name:
        answers["solution"] = by_name["solution"]
    if messages is not None and has_reply and (reply := _text_of(messages[-1])):
        answers[str(messages_name)] = reply

    targets = []
    if "completion" in mapping or (columns.get("completion") is not None and not has_reply):
        targets.append(mapping.get("completion", "completion"))
        if has_reply:
            messages = None
    elif has_reply:
        targets.append(str(messages_name))
    elif next(iter(answers), None) == _GROUND_TRUTH and "answer" in answers:
        # verl's truth is for rewards. A column `answer` beside it usually holds the worked solution.
        columns["completion"] = answers["answer"]
        targets.append("answer")
    if not targets:
        targets += answers
    if targets:
        targets += [name for name in ("completion", messages_name, *_OTHER_TARGETS) if name in by_name]

    answer_sources = [*answers, *(name for name in _OTHER_ANSWERS if answers and name in by_name)]
    if answers:
        columns["answer"] = next(iter(answers.values()))
        _refuse_nan(columns["answer"], answer_sources[0], origin)
    return Reading(
        prompt=prompt,
        columns=columns,
        conversation=messages,
        answer_sources=tuple(dict.fromkeys(answer_sources)),
        target_sources=tuple(dict.fromkeys(targets)),
    )


def _possible_answers(columns: dict[str, Any], by_name: dict[str, Any], mapping: Mapping[str, str]) -> dict[str, Any]:
    """Returns the values that could be the answer, by their columns and in order of precedence."""
    reward_model = by_name.get("reward_model")
    answers = {mapping["answer"]: columns.get("answer")} if "answer" in mapping else {}
    answers.setdefault(_GROUND_TRUTH, reward_model.get("ground_truth") if isinstance(reward_model, dict) else None)
    answers.setdefault("answer", None if "answer" in mapping else by_name.get("answer"))
    answers.setdefault("final_answer", by_name.get("final_answer"))
    return {name: value for name, value in answers.items() if value is not None}


def _text_of(message: dict[str, Any]) -> str:
    content = message["content"]
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if isinstance(part, dict) and isinstance(part.get("text"), str))


def _refuse_nan(answer: Any, name: str, origin: str) -> None:
    values = answer if isinstance(answer, list) else [answer]
    if any(isinstance(value, float) and math.isnan(value) for value in values):
        raise InputError(f"{origin}: the answer in '{name}' is NaN. Fill it in, or remove the row.")
