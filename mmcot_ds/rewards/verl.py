"""Adapts a reward written for verl, which scores one sample, to TRL's signature, which scores a list of samples.

verl's signature is `compute_score(data_source, solution_str, ground_truth, extra_info)`.
"""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from mmcot_ds.core.errors import InputError

_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


def has_verl_signature(function: Callable[..., Any]) -> bool:
    return "solution_str" in inspect.signature(function).parameters


def with_trl_signature(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Returns a function with TRL's signature that calls verl's `function` once for each sample."""
    parameters = inspect.signature(function).parameters
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    required_arguments = [argument for argument, parameter in parameters.items() if is_required(parameter)]
    for argument in required_arguments:
        if argument not in _VERL_ARGUMENTS:
            raise InputError(
                f"Reward '{name}' needs '{argument}', but a reward with verl's signature gets only these arguments: "
                f"{', '.join(_VERL_ARGUMENTS)}."
            )

    def score(completions: list[Any], answer: Any = None, data_source: Any = None, extra_info: Any = None) -> Any:
        results = []
        for index, completion in enumerate(completions):
            arguments = {
                "data_source": _value_at(data_source, index),
                "solution_str": completion if isinstance(completion, str) else completion[-1]["content"],
                "ground_truth": _value_at(answer, index),
                "extra_info": _value_at(extra_info, index) or {},
            }
            if not takes_any_keyword:
                arguments = {key: value for key, value in arguments.items() if key in parameters}
            results.append(function(**arguments))
        return _gather(results) if inspect.isawaitable(results[0]) else results

    # Here `answer` has no default, which makes `RewardFunction.check` refuse data without that column.
    def score_with_required_answer(
        completions: list[Any], answer: Any, data_source: Any = None, extra_info: Any = None
    ) -> Any:
        return score(completions, answer, data_source, extra_info)

    return score_with_required_answer if "ground_truth" in required_arguments else score


def is_required(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    return parameter.default is parameter.empty and not is_variadic


def _value_at(column: list[Any] | None, index: int) -> Any:
    """Returns one sample's value of a column, or None if the data has no such column."""
    return None if column is None else column[index]


async def _gather(awaitables: list[Any]) -> list[Any]:
    """Wraps `asyncio.gather` in a coroutine, which can be created before the event loop runs."""
    return await asyncio.gather(*awaitables)
