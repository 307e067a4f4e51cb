"""Turns SIGTERM and SIGUSR1 into a request to save and stop, which all ranks honour at the same point."""

import signal
import threading
from types import FrameType, TracebackType
from typing import Any, Self

from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.parallel.failures import STOP_SIGNALS


class Stop(Exception):
    """Tells the training loop that a stop signal arrived, and that it should save a checkpoint and return."""


class StopRequests:
    """Catches the stop signals inside a `with` block, and remembers them until the next call of `safe_point`."""

    def __init__(self, context: ProcessContext) -> None:
        self._context = context
        self._stop_requested = False
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        # Python lets only the main thread install a signal handler.
        if threading.current_thread() is threading.main_thread():
            for signal_number in STOP_SIGNALS:
                self._previous_handlers[signal_number] = signal.signal(signal_number, self._request_stop)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, signal.SIG_DFL if handler is None else handler)

    def safe_point(self) -> None:
        """Raises Stop on every rank if any rank has received a stop signal. Every rank must call this together."""
        if any(self._context.share(self._stop_requested)):
            raise Stop

    def _request_stop(self, signal_number: int, frame: FrameType | None) -> None:
        self._stop_requested = True
