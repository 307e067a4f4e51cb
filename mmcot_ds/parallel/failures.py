"""Ends every rank when one fails, and sees that the cause is what gets printed."""

import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, NoReturn

from mmcot_ds.core.errors import InputError

if TYPE_CHECKING:
    from torch.distributed import Store

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_KEY = "failure"
_SILENCE = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Connection was likely closed|Timed out waiting|wait timeout|"
    r"remote process exited"
)
_LOST = (
    "Rank {} lost contact with another rank. That one was killed, as by pre-emption or for lack of host memory, or it "
    "took longer than parallel.timeout_seconds. The same command again resumes the run."
)


def describe(error: BaseException) -> str:
    if isinstance(error, InputError):
        return f"error: {error}"
    from_torch = "gloo" in str(error) or type(error).__module__.startswith("torch")  # a reward may lose a peer too
    if isinstance(error, RuntimeError) and from_torch and _SILENCE.search(str(error)):
        return f"{_LOST.format(os.environ.get('RANK', 0))}\n{str(error).splitlines()[0]}"
    trace = "".join(traceback.format_exception(error)).rstrip()
    return f"Rank {os.environ.get('RANK', 0)} failed:\n{trace}"


def run_or_exit(action: Callable[[], object]) -> None:
    """Runs one rank's work. Bad input exits with status 2 and any other error with 1."""
    try:
        action()
    except InputError as error:
        _exit(describe(error), 2, wait=0 if _speaks_for_host() else 10)
    except KeyboardInterrupt:
        _exit("Interrupted.", 130, wait=0 if _speaks_for_host() else 10)
    except Exception as error:
        _exit(describe(error), 1, wait=0)


def _speaks_for_host() -> bool:
    return os.environ.get("RANK", "0") == "0" or os.environ.get("LOCAL_RANK", "0") == "0"


def _exit(message: str, status: int, wait: float) -> NoReturn:
    """Ranks that would only repeat another's message wait first: the launcher normally ends them before they speak."""
    time.sleep(wait)
    sys.stdout.flush()
    print(message, file=sys.stderr, flush=True)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        os._exit(status)  # a normal exit would wait for collectives that can no longer finish
    sys.exit(status)


class FailureWatch:
    """The first rank to fail posts its traceback in the store, where a thread of every other rank looks for it.

    A launcher ends only the ranks of its own host, and the others would sit in a collective until the time-out.
    """

    def __init__(self, store: "Store", rank: int) -> None:
        self._store, self._rank = store.clone(), rank  # type: ignore[attr-defined]
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._done.set()
        if not isinstance(error, Exception):
            return
        message = describe(error)
        try:
            first = self._store.compare_set(_KEY, "", message).decode()
        except RuntimeError:  # the store went with its host
            return
        if first != message:  # this error is only an echo, such as a closed connection
            self._follow(first)

    def _watch(self) -> None:
        while not self._done.wait(0.5):
            try:
                cause = self._store.get(_KEY).decode() if self._store.check([_KEY]) else None
            except RuntimeError:
                cause = f"{_LOST.format(self._rank)} The first host's log may have the cause."
            if cause and not self._done.wait(2):
                self._follow(cause)

    def _follow(self, cause: str) -> NoReturn:
        _exit(cause, 2 if cause.startswith("error:") else 1, wait=1 if _speaks_for_host() else 3)
