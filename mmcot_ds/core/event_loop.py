"""Runs coroutines on one event loop, which has a thread of its own and lasts as long as the process.

The calling thread can't be used, because it may already run a loop, as it does in a notebook. There is only one loop,
because a client that is reused between calls is tied to the loop on which it was first used.
"""

import asyncio
import contextlib
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


def submit(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Starts the coroutine, and returns a future that any thread can wait for. Coroutines start in submitted order."""
    return asyncio.run_coroutine_threadsafe(coroutine, _loop())


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Waits for the coroutine's result, and cancels the coroutine if the wait is interrupted."""
    future = submit(coroutine)
    try:
        return future.result()
    finally:
        future.cancel()


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=_keep_running, args=(loop,), name="mmcot_ds event loop", daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_loop.cache_clear)  # A forked process has none of the other threads.


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # A task that raises one of these stops the loop, besides passing the exception on to whoever awaits the task.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
