"""Calls reward functions under a time limit.

Async functions run concurrently. Synchronous functions run one after another on the calling thread, except that the
user's functions run concurrently in threads if reward.threads is set.
"""

import asyncio
import contextlib
import inspect
import logging
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from types import FrameType
from typing import Any

from mmcot_ds.config.rewards import RewardConfig
from mmcot_ds.rewards.functions import RewardFunction

logger = logging.getLogger(__name__)

# A call is a reward function together with its arguments for one group.
Call = tuple[RewardFunction, dict[str, list[Any]]]
# A task is all the calls for one group, together with the callback that receives their results.
Task = tuple[Sequence[Call], Callable[[list[Any]], None]]

# The process keeps one event loop, because a client that a reward reuses between calls is tied to its first loop.
_runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)


class _TimeLimitReached(BaseException):
    """Interrupts a reward. It is a BaseException so that an `except Exception` in the reward can't swallow it."""


@dataclass(frozen=True)
class _PendingGroup:
    """A group for which at least one call has returned an awaitable instead of its scores."""

    calls: Sequence[Call]
    results: list[Any]  # scores or an awaitable, for each call
    on_results: Callable[[list[Any]], None]


def call_all(tasks: Iterable[Task], config: RewardConfig) -> None:
    """Runs every task's calls, and passes their results to the task's callback as soon as all of them are in.

    The result of a call that takes longer than reward.timeout_seconds is None for each sample.
    """
    pending_groups = []
    for calls, on_results in tasks:
        results = [_start_call(call, config) for call in calls]
        if any(map(inspect.isawaitable, results)):
            pending_groups.append(_PendingGroup(calls, results, on_results))
        else:
            on_results(results)
    if pending_groups:
        # The loop runs in another thread, because the calling thread may already run a loop, as it does in a notebook.
        with ThreadPoolExecutor(1) as executor:
            executor.submit(_runner.run, _await_groups(pending_groups, config)).result()


def _start_call(call: Call, config: RewardConfig) -> Any:
    """Returns the call's scores, or an awaitable of them if the function is async or is to run in a thread."""
    function, arguments = call
    if config.threads and function.is_user_defined:
        return _call_in_thread(function, arguments)
    try:
        with _interrupt_after(config.timeout_seconds):
            return function(arguments)
    except _TimeLimitReached:
        return _report_timeout(call, config)


async def _await_groups(groups: list[_PendingGroup], config: RewardConfig) -> None:
    """Awaits the groups' results, with at most reward.concurrency calls running at a time."""
    concurrency_limit = asyncio.Semaphore(config.concurrency)

    async def await_result(call: Call, result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result
        async with concurrency_limit:
            try:
                async with asyncio.timeout(config.timeout_seconds) as time_limit:
                    return await result
            except TimeoutError:
                if not time_limit.expired():  # The reward raised this TimeoutError itself.
                    raise
                return _report_timeout(call, config)

    async def await_group(group: _PendingGroup) -> None:
        results = await asyncio.gather(*map(await_result, group.calls, group.results))
        group.on_results(results)

    await asyncio.gather(*map(await_group, groups))


async def _call_in_thread(function: RewardFunction, arguments: dict[str, list[Any]]) -> Any:
    """Calls the function in a new thread, and returns its result.

    A thread can't be stopped, so a call that runs out of time is abandoned. The thread is a daemon, unlike those of
    `asyncio.to_thread`, so that an abandoned call does not keep the process alive.
    """
    future: Future[Any] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(arguments))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    result = await asyncio.wrap_future(future)
    return await result if inspect.isawaitable(result) else result


def _report_timeout(call: Call, config: RewardConfig) -> list[None]:
    """Warns that a call ran out of time, and returns the result that takes its place: no score for any sample."""
    function, arguments = call
    logger.warning(
        "Reward '%s' took longer than reward.timeout_seconds (%g), so one group gets no scores from it.",
        function.name,
        config.timeout_seconds,
    )
    return [None] * len(arguments["completions"])


@contextlib.contextmanager
def _interrupt_after(seconds: float) -> Iterator[None]:
    """Raises `_TimeLimitReached` in the body of the `with` statement once the time has passed.

    The signal is SIGUSR2, because rewards such as math-verify use SIGALRM for their own time limits. Python handles
    signals only on the main thread, so on any other thread the body runs without a limit.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    body_is_running = True

    def interrupt(signal_number: int, frame: FrameType | None) -> None:
        if body_is_running:
            raise _TimeLimitReached

    previous_handler = signal.signal(signal.SIGUSR2, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR2))
    timer.start()
    try:
        yield
    finally:
        body_is_running = False
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGUSR2, signal.SIG_DFL if previous_handler is None else previous_handler)
