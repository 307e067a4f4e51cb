"""verl's `compute_score(data_source, solution_str, ground_truth, extra_info)`, behind TRL's signature."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from mmcot_ds.core.errors import InputError
from mmcot_ds.rewards.builtin import text_of

_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


def is_verl(function: Callable[..., Any]) -> bool:
    return "solution_str" in inspect.signature(function).parameters


def adapt(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    parameters = inspect.signature(function).parameters.values()
    for p in parameters:
        if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) and p.name not in _ARGUMENTS:
            raise InputError(f"Reward '{name}' needs '{p.name}'. One in verl's form gets: {', '.join(_ARGUMENTS)}.")
    taken = _ARGUMENTS if any(p.kind is p.VAR_KEYWORD for p in parameters) else [p.name for p in parameters]

    def score(completions: list[Any], answer: Any = None, data_source: Any = None, extra_info: Any = None) -> Any:
        results = []
        for i, completion in enumerate(completions):
            values = (
                data_source and data_source[i],
                text_of(completion),
                answer and answer[i],
                (extra_info and extra_info[i]) or {},
            )
            results.append(function(**{key: x for key, x in zip(_ARGUMENTS, values, strict=True) if key in taken}))
        return _gathered(results) if inspect.isawaitable(results[0]) else results

    def score_against_answer(
        completions: list[Any], answer: Any, data_source: Any = None, extra_info: Any = None
    ) -> Any:
        return score(completions, answer, data_source, extra_info)

    needs_answer = any(p.name == "ground_truth" and p.default is p.empty for p in parameters)
    return score_against_answer if needs_answer else score


async def _gathered(results: list[Any]) -> list[Any]:
    return await asyncio.gather(*results)
