"""The `Caller` seam, which says where a reward runs and how its time is limited."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial

from mmcot_ds.core import event_loop
from mmcot_ds.core.worker.client import Call, CallTimedOut, Deferred, Worker
from mmcot_ds.rewards.scores import Arguments, Score, score_group

logger = logging.getLogger(__name__)

# The rest of a call that runs concurrently with others. It is called and awaited on the event loop.
Pending = Callable[[], Awaitable[list[Score]]]


class Caller(ABC):
    """Calls one reward. A sample for which the call fails gets a `Score` that says why."""

    @abstractmethod
    def start(self, arguments: Arguments, samples: int) -> list[Score] | Pending:
        """Returns one group's scores or, if the reward runs concurrently with other calls, a way to get them."""

    @abstractmethod
    def check_available(self) -> None:
        """Raises InputError if the reward depends on a service that doesn't answer."""

    @abstractmethod
    def close(self) -> None:
        """Releases the processes or connections that the reward holds."""


class WorkerCaller(Caller):
    """Calls a function that a worker holds under this name."""

    def __init__(self, worker: Worker, name: str, timeout_seconds: float, in_thread: bool = False) -> None:
        self._worker = worker
        self._name = name
        self._timeout_seconds = timeout_seconds
        self._in_thread = in_thread

    def start(self, arguments: Arguments, samples: int) -> list[Score] | Pending:
        function = partial(score_group, self._name, arguments, samples)
        call = Call(f"Reward '{self._name}'", function, self._timeout_seconds, self._in_thread)
        if self._in_thread:
            return lambda: self._await_scores(self._worker.call(call), samples)
        try:
            result = event_loop.run(self._worker.begin(call))
        except CallTimedOut:
            return self._report_timeout(samples)
        if isinstance(result, Deferred):
            return lambda: self._await_scores(self._worker.finish(result), samples)
        return result

    def check_available(self) -> None:
        """A function has nothing to check beyond its import."""

    def close(self) -> None:
        self._worker.close()

    async def _await_scores(self, scores: Awaitable[list[Score]], samples: int) -> list[Score]:
        try:
            return await scores
        except CallTimedOut:
            return self._report_timeout(samples)

    def _report_timeout(self, samples: int) -> list[Score]:
        logger.warning(
            "Reward '%s' took longer than reward.timeout_seconds (%g), so one group gets no scores from it. Its worker "
            "process is replaced, which resets any state that the rewards keep.",
            self._name,
            self._timeout_seconds,
        )
        return [Score(None, failure="it took longer than reward.timeout_seconds")] * samples
