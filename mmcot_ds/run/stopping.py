"""Turns SIGTERM and SIGUSR1 into a request to save and stop, which all ranks honour at the same point."""

import signal
import threading
from types import FrameType, TracebackType
from typing import Any, Self

from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.parallel.failures import STOP_SIGNALS


class Stop(Exception):
    pass


class StopRequests:
    def __init__(self, context: ProcessContext) -> None:
        self._context, self._asked = context, False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            self._previous = {number: signal.signal(number, self._ask) for number in STOP_SIGNALS}
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def safe_point(self) -> None:
        """A collective. Raises Stop on every rank if any has had a signal."""
        if any(self._context.share(self._asked)):
            raise Stop

    def _ask(self, number: int, frame: FrameType | None) -> None:
        self._asked = True
