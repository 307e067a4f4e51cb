"""Calls reward functions under a time-out: async ones at once, and plain ones in turn or in threads."""

import asyncio
import contextlib
import inspect
import logging
import signal
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from types import FrameType
from typing import Any

from mmcot_ds.config.schema import RewardConfig
from mmcot_ds.rewards.functions import RewardFunction

logger = logging.getLogger(__name__)

Call = tuple[RewardFunction, dict[str, list[Any]]]
Task = tuple[Sequence[Call], Callable[[list[Any]], None]]  # a group's calls, and what to do with their results

# One loop for the life of the process, since clients that a reward keeps between calls are tied to their loop.
_runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)


class _TimeUp(BaseException):
    """Not an Exception, which a reward's own `except` would swallow."""


def call_all(tasks: Iterable[Task], config: RewardConfig) -> None:
    """A call that runs out of time gives None for each sample."""
    waiting = []
    for calls, finish in tasks:
        results = [_in_thread(*call) if config.threads and call[0].is_users else _here(*call, config) for call in calls]
        if any(map(inspect.isawaitable, results)):
            waiting.append((calls, results, finish))
        else:
            finish(results)
    if not waiting:
        return

    async def settle(call: Call, result: Any, slots: asyncio.Semaphore) -> Any:
        if not inspect.isawaitable(result):
            return result
        async with slots:
            try:
                async with asyncio.timeout(config.timeout_seconds) as limit:
                    return await result
            except TimeoutError:
                if not limit.expired():  # the reward's own
                    raise
                return _late(*call, config)

    async def settle_group(calls: Sequence[Call], results: list[Any], finish: Any, slots: asyncio.Semaphore) -> None:
        finish(await asyncio.gather(*(settle(*pair, slots) for pair in zip(calls, results, strict=True))))

    async def settle_all() -> None:
        slots = asyncio.Semaphore(config.concurrency)
        await asyncio.gather(*(settle_group(*entry, slots) for entry in waiting))

    with ThreadPoolExecutor(1) as thread:  # the calling thread may have a running loop, as in a notebook
        thread.submit(_runner.run, settle_all()).result()


def _here(function: RewardFunction, arguments: dict[str, list[Any]], config: RewardConfig) -> Any:
    try:
        with _interrupted_after(config.timeout_seconds):
            return function(arguments)
    except _TimeUp:
        return _late(function, arguments, config)


async def _in_thread(function: RewardFunction, arguments: dict[str, list[Any]]) -> Any:
    """A thread can't be stopped, so one that is late is left to itself, and doesn't keep the process alive."""
    future: Future[Any] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(arguments))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    result: Any | Awaitable[Any] = await asyncio.wrap_future(future)
    return await result if inspect.isawaitable(result) else result


def _late(function: RewardFunction, arguments: dict[str, list[Any]], config: RewardConfig) -> list[None]:
    message = "Reward '%s' took over reward.timeout_seconds (%g), so a group gets no score from it."
    logger.warning(message, function.name, config.timeout_seconds)
    return [None] * len(arguments["completions"])


@contextlib.contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    """By SIGUSR2, since rewards such as math-verify set SIGALRM for themselves."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    armed = True

    def interrupt(number: int, frame: FrameType | None) -> None:
        if armed:
            raise _TimeUp

    previous = signal.signal(signal.SIGUSR2, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR2))
    timer.start()
    try:
        yield
    finally:
        armed = False
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGUSR2, signal.SIG_DFL if previous is None else previous)
