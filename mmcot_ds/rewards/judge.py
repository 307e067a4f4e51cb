"""Calls the reward functions, once for each whole group, so that what they see never depends on the scheduling."""

import asyncio
import copy
import inspect
import math
from collections.abc import Awaitable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from mmcot_ds.data.rows import Row
from mmcot_ds.errors import InputError
from mmcot_ds.rewards.functions import RewardFunction
from mmcot_ds.trajectory import Trajectory


@dataclass(frozen=True)
class Verdict:
    completion: str
    rewards: dict[str, float | None]
    reward: float | None  # the weighted sum of those that are not None, or None if all are


class Judge:
    def __init__(self, functions: list[RewardFunction], tokenizer: Any, rows: list[Row]) -> None:
        for function in functions:
            function.check(rows)
        self._functions, self._tokenizer, self._rows = functions, tokenizer, rows
        self._columns = sorted({name for row in rows for name in row.columns})

    def judge(self, groups: Sequence[Sequence[Trajectory]]) -> list[list[Verdict]]:
        texts = [[self._tokenizer.decode(t.text_ids, skip_special_tokens=True) for t in group] for group in groups]
        results = _resolve(
            [f(self._arguments(*pair)) for pair in zip(groups, texts, strict=True) for f in self._functions]
        )
        verdicts = []
        for completions in texts:
            scores = {f.name: _scores(f.name, results.pop(0), len(completions)) for f in self._functions}
            verdicts.append(
                [self._verdict(text, {name: s[i] for name, s in scores.items()}) for i, text in enumerate(completions)]
            )
        return verdicts

    def _arguments(self, group: Sequence[Trajectory], texts: list[str]) -> dict[str, list[Any]]:
        row = self._rows[group[0].prompt_index]
        values = {"prompts": row.prompt} | {name: row.columns.get(name) for name in self._columns}
        plain = isinstance(row.prompt, str)
        # Copies, since a function may change what it is given.
        return {name: [copy.deepcopy(value) for _ in group] for name, value in values.items()} | {
            "completions": [text if plain else [{"role": "assistant", "content": text}] for text in texts],
            "completion_ids": [trajectory.text_ids.tolist() for trajectory in group],
        }

    def _verdict(self, completion: str, rewards: dict[str, float | None]) -> Verdict:
        terms = [f.weight * score for f in self._functions if (score := rewards[f.name]) is not None]
        return Verdict(completion, rewards, math.fsum(terms) if terms else None)


# One loop for the life of the process, since clients that a reward keeps between calls are tied to their loop.
_runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)


def _resolve(results: list[Any]) -> list[Any]:
    """Awaits the results of async rewards, all at once."""
    if not any(inspect.isawaitable(result) for result in results):
        return results

    async def settle(result: Any | Awaitable[Any]) -> Any:
        return await result if inspect.isawaitable(result) else result

    async def settle_all() -> list[Any]:
        return await asyncio.gather(*map(settle, results))

    with ThreadPoolExecutor(1) as thread:  # the calling thread may have a running loop, as in a notebook
        return thread.submit(_runner.run, settle_all()).result()


def _scores(name: str, result: Any, count: int) -> list[float | None]:
    """NaN means no score, like None, as it does in TRL."""
    values = result.tolist() if hasattr(result, "tolist") else result
    if not (isinstance(values, list | tuple) and len(values) == count and all(map(_is_score, values))):
        raise InputError(f"Reward '{name}' must return a list of {count} finite numbers or None, not {result!r:.200}.")
    return [None if value is None or math.isnan(value) else float(value) for value in values]


def _is_score(value: Any) -> bool:
    return value is None or (hasattr(value, "__float__") and not math.isinf(value))
