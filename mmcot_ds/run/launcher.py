"""Starts ranks on this host, for `mmcot-ds train --nproc` and the verifier."""

import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import wait
from pathlib import Path

import torch.distributed as dist

from mmcot_ds.parallel.context import stay_on_loopback
from mmcot_ds.parallel.failures import STOP_SIGNALS, run_or_exit


def launch(
    action: Callable[[], object],
    world_size: int,
    *,
    environment: Mapping[str, str] | None = None,
    log: Path | None = None,
    timeout: float | None = None,
    forward_signals: bool = False,
) -> int:
    """Runs `action` on each rank. Returns 0, or the status of the first to fail once the others are ended."""
    # Ranks are forked from a server that has done the slow imports, so later launches start in a fraction of a second.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["mmcot_ds.run.preload"])
    # The store is served from here, on a port that is never released between being chosen and being used.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    shared = {
        **os.environ,
        **(environment or {}),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(world_size),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    ranks = [
        processes.Process(target=_rank, args=(action, shared | {"RANK": str(r), "LOCAL_RANK": str(r)}, log))
        for r in range(world_size)
    ]
    deadline = None if timeout is None else time.monotonic() + timeout

    def forward(number: int, _: object) -> None:
        for process in ranks:
            if process.pid is not None and process.is_alive():
                os.kill(process.pid, number)

    handlers = {}
    try:
        for process in ranks:
            process.start()
        handlers = {number: signal.signal(number, forward) for number in STOP_SIGNALS if forward_signals}
        while not any(statuses := [process.exitcode for process in ranks]):
            waiting = [process.sentinel for process, status in zip(ranks, statuses, strict=True) if status is None]
            if not waiting:
                return 0
            if not wait(waiting, None if deadline is None else max(0, deadline - time.monotonic())):
                raise TimeoutError(f"The ranks did not finish within {timeout} seconds.")
        status = next(status for status in statuses if status)
        return status if status > 0 else 128 - status
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for process in ranks:
            if process.is_alive():
                process.kill()
                process.join()
        del store


def _rank(action: Callable[[], object], environment: dict[str, str], log: Path | None) -> None:
    import torch

    os.environ.clear()
    os.environ.update(environment)
    stay_on_loopback()
    if threads := environment.get("OMP_NUM_THREADS", "").partition(",")[0]:  # OpenMP read it before the fork
        torch.set_num_threads(int(threads))
    if log is not None:
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        run_or_exit(action)
    finally:
        if dist.is_initialized():  # multiprocessing skips atexit handlers
            dist.destroy_process_group()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
