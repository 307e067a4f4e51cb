"""Starts ranks on this host, for `mmcot-ds train --nproc` and the verifier."""

import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
import torch.distributed as dist

from mmcot_ds.parallel.context import stay_on_loopback
from mmcot_ds.parallel.failures import STOP_SIGNALS, run_or_exit

_LOOPBACK = "127.0.0.1"


def launch(
    action: Callable[[], object],
    world_size: int,
    *,
    environment: Mapping[str, str] | None = None,
    log: Path | None = None,
    timeout: float | None = None,
    forward_signals: bool = False,
) -> int:
    """Runs `action` in `world_size` new processes, one for each rank, and returns an exit status.

    The status is 0 if every rank succeeds. As soon as a rank fails, the others are killed and its status is returned.

    `environment` adds to the ranks' environment variables, and their output is appended to `log` if one is given.
    After `timeout` seconds the ranks are killed and TimeoutError is raised. With `forward_signals`, the ranks receive
    the stop signals that are sent to this process.
    """
    # Ranks are forked from a server that has done the slow imports, so later launches start in a fraction of a second.
    forkserver = multiprocessing.get_context("forkserver")
    forkserver.set_forkserver_preload(["mmcot_ds.run.preload"])
    store, port = _serve_store()
    processes = [
        forkserver.Process(target=_run_rank, args=(action, _rank_environment(rank, world_size, port, environment), log))
        for rank in range(world_size)
    ]
    try:
        deadline = None if timeout is None else time.monotonic() + timeout
        for process in processes:
            process.start()
        with _forward_stop_signals(processes) if forward_signals else nullcontext():
            status = _wait_for_ranks(processes, deadline)
        if status is None:
            raise TimeoutError(f"The ranks did not finish within {timeout} seconds.")
        return status
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()
        del store  # This stops the store's server, now that no rank needs it.


def _serve_store() -> tuple[dist.Store, int]:
    """Serves the store at which the ranks meet, and returns it with its port.

    The store takes over a socket that is already listening, so no other program can take the port in between.
    """
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    return store, port


def _rank_environment(rank: int, world_size: int, port: int, extra: Mapping[str, str] | None) -> dict[str, str]:
    """Returns this process's environment variables, with `extra` and with the variables that torchrun would set."""
    return {
        **os.environ,
        **(extra or {}),
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(world_size),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # Rank 0 connects to the launcher's store, and serves none itself.
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
    }


@contextmanager
def _forward_stop_signals(processes: Sequence[BaseProcess]) -> Iterator[None]:
    def forward(signal_number: int, _: object) -> None:
        for process in processes:
            if process.pid is not None and process.is_alive():
                os.kill(process.pid, signal_number)

    previous_handlers = {signal_number: signal.signal(signal_number, forward) for signal_number in STOP_SIGNALS}
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _wait_for_ranks(processes: Sequence[BaseProcess], deadline: float | None) -> int | None:
    """Returns the status of the first rank to fail, 0 once all have succeeded, or None if the deadline passes."""
    while True:
        running = []
        for process in processes:
            status = process.exitcode
            if status is None:
                running.append(process.sentinel)
            elif status != 0:
                # multiprocessing reports death by signal N as -N. A shell reports it as 128 + N.
                return status if status > 0 else 128 - status
        if not running:
            return 0
        seconds_left = None if deadline is None else max(0, deadline - time.monotonic())
        if not wait(running, seconds_left):
            return None


def _run_rank(action: Callable[[], object], environment: dict[str, str], log: Path | None) -> None:
    """Prepares a newly forked process to be a rank, and runs `action` in it."""
    os.environ.clear()
    os.environ.update(environment)
    stay_on_loopback()
    # OpenMP read this variable before the fork, so changing the environment has no effect on it.
    threads = environment.get("OMP_NUM_THREADS", "").partition(",")[0]
    if threads:
        torch.set_num_threads(int(threads))
    if log is not None:
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        run_or_exit(action)
    finally:
        # multiprocessing skips atexit handlers, including the one that destroys the process group.
        if dist.is_initialized():
            dist.destroy_process_group()


def _exit_with_parent() -> None:
    """Ends this rank when the launcher ends, so that a killed launcher leaves no rank running."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
