"""Calls a reward function inside a worker, and checks what it returns. Workers import this, so it imports little."""

import inspect
import math
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from mmcot_ds.core.errors import InputError

Arguments = dict[str, list[Any]]  # a reward's keyword arguments, each with one entry for each sample of a group
IMAGE_ARGUMENTS = frozenset({"prompt_images", "completion_images"})


class Score(NamedTuple):
    """What one reward says about one sample. With neither a value nor a failure, the reward doesn't apply."""

    value: float | None
    feedback: str | None = None
    failure: str | None = None  # why the call failed, if it did


def score_group(
    name: str, arguments: Arguments, samples: int, functions: dict[str, Callable[..., Any]]
) -> list[Score] | Awaitable[list[Score]]:
    """Calls the function of this name, and returns its scores, or an awaitable of them if the function is async."""
    for argument in IMAGE_ARGUMENTS & arguments.keys():
        # A group's samples share their prompt's images, which are sent only once. A reward may draw on its own copy.
        arguments[argument] = [[image.copy() for image in images] for images in arguments[argument]]
    result = functions[name](**arguments)
    if inspect.isawaitable(result):
        return _read_awaited_scores(name, result, samples)
    return _read_scores(name, result, samples)


def storable(text: str) -> str:
    """Returns the text with "?" for each lone surrogate, which can be neither written as UTF-8 nor tokenised."""
    return text.encode(errors="replace").decode()


async def _read_awaited_scores(name: str, result: Awaitable[Any], samples: int) -> list[Score]:
    return _read_scores(name, await result, samples)


def _read_scores(name: str, result: Any, samples: int) -> list[Score]:
    entries = result.tolist() if hasattr(result, "tolist") else result
    if not (isinstance(entries, list | tuple) and len(entries) == samples and all(map(_is_entry, entries))):
        raise InputError(
            f"Reward '{name}' must return a list of {samples} finite numbers or None, or of dicts with such a 'score' "
            f"and text as 'feedback', not {result!r:.200}."
        )
    return [_read_entry(entry if isinstance(entry, dict) else {"score": entry}) for entry in entries]


def _read_entry(entry: dict[str, Any]) -> Score:
    """As in TRL, NaN means no score, just like None."""
    value = entry["score"]
    feedback = entry.get("feedback")
    return Score(
        value=None if value is None or math.isnan(value) else float(value),
        feedback=None if feedback is None else storable(feedback),
    )


def _is_entry(entry: Any) -> bool:
    if isinstance(entry, dict):
        return "score" in entry and _is_score(entry["score"]) and isinstance(entry.get("feedback"), str | None)
    return _is_score(entry)


def _is_score(value: Any) -> bool:
    return value is None or (hasattr(value, "__float__") and not math.isinf(value))
