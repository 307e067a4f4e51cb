"""Decides the order in which rewards are called.

Synchronous calls run first, one after another, by group and then in the order of reward.functions. Async calls, and
calls in threads, then start in the same order and run concurrently.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, as_completed

from mmcot_ds.core import event_loop
from mmcot_ds.rewards.callers import Pending
from mmcot_ds.rewards.functions import RewardFunction
from mmcot_ds.rewards.scores import Arguments, Score

# A callback that receives each function's scores for one group.
OnScores = Callable[[list[list[Score]]], None]
# A task is each function with its arguments for one group, together with the callback for that group.
Task = tuple[Sequence[tuple[RewardFunction, Arguments]], OnScores]

_SECONDS_AFTER_ERROR = 2.0


def call_all(tasks: Iterable[Task], concurrency: int) -> None:
    """Runs every task's calls, and passes their scores to the task's callback as soon as all of them are in."""
    unfinished = []
    for calls, on_scores in tasks:
        results = [function.start(arguments) for function, arguments in calls]
        if any(map(callable, results)):
            unfinished.append((results, on_scores))
        else:
            on_scores([scores for scores in results if not callable(scores)])

    concurrency_limit = asyncio.Semaphore(concurrency)
    callbacks = {
        event_loop.submit(_finish_group(results, concurrency_limit)): on_scores for results, on_scores in unfinished
    }
    try:
        for future in as_completed(callbacks):
            on_scores = callbacks.pop(future)
            if future.exception() is not None:
                _keep_nearly_finished_groups(callbacks)
            on_scores(future.result())
    finally:
        for future in callbacks:
            future.cancel()


async def _finish_group(results: list[list[Score] | Pending], limit: asyncio.Semaphore) -> list[list[Score]]:
    async def finish(result: list[Score] | Pending) -> list[Score]:
        if not callable(result):
            return result
        async with limit:
            return await result()

    calls = [asyncio.create_task(finish(result)) for result in results]
    try:
        return await asyncio.gather(*calls)
    finally:
        for call in calls:
            call.cancel()


def _keep_nearly_finished_groups(callbacks: dict[Future[list[list[Score]]], OnScores]) -> None:
    """Delays an error briefly, so that the groups that are about to finish are stored and needn't be judged again."""
    with contextlib.suppress(TimeoutError):
        for future in as_completed(callbacks, _SECONDS_AFTER_ERROR):
            if future.exception() is None:
                callbacks[future](future.result())
