"""This process's place among the ranks, and the small messages that pass between them."""

import atexit
import itertools
import json
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mmcot_ds.config.schema import ParallelConfig
from mmcot_ds.core.errors import InputError
from mmcot_ds.parallel.failures import FailureWatch


@dataclass(frozen=True)
class ProcessContext:
    rank: int
    world_size: int
    device: torch.device
    places: tuple[str, ...]  # each rank's host and device
    shares_gpu: bool  # whether any ranks do
    store: dist.Store
    messages: Any  # a gloo group, so that messages never wait for a GPU
    counters: Iterator[int]

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def barrier(self) -> None:
        dist.barrier(self.messages)

    def exchange(self, outgoing: Sequence[bytes]) -> list[bytes]:
        """Sends `outgoing[r]` to rank r, and returns what each rank sent here. No part may be empty."""
        sizes_out = [len(part) for part in outgoing]
        sizes = torch.empty(self.world_size, dtype=torch.int64)
        dist.all_to_all_single(sizes, torch.tensor(sizes_out), group=self.messages)
        sent = torch.frombuffer(bytearray(b"".join(outgoing)), dtype=torch.uint8)
        received = torch.empty(int(sizes.sum()), dtype=torch.uint8)
        dist.all_to_all_single(received, sent, sizes.tolist(), sizes_out, group=self.messages)
        return [part.numpy().tobytes() for part in received.split(sizes.tolist())]

    def share(self, value: Any) -> list[Any]:
        """Every rank's value, by way of JSON, which carries floats exactly."""
        return [json.loads(part) for part in self.exchange([json.dumps(value).encode()] * self.world_size)]

    def new_counter(self) -> Callable[[int], int]:
        """An atomic add on a counter that starts at zero. Every rank must make its counters in the same order."""
        key = f"counter/{next(self.counters)}"
        return lambda amount: self.store.add(key, amount)


# The process group lasts as long as the process: DeepSpeed keeps references to it that can't be reset.
_joined: ProcessContext | None = None
_jobs = itertools.count()


@contextmanager
def join_ranks(config: ParallelConfig) -> Iterator[ProcessContext]:
    """Meets the ranks that the launcher started, if any. An error on one of them inside the block ends them all."""
    global _joined
    if _joined is None:
        _joined = _join(config)
    if config.device not in ("auto", _joined.device.type):
        raise InputError(f"parallel.device: this process already trains on {_joined.device.type}. Start another.")
    store = dist.PrefixStore(f"mmcot_ds/job-{next(_jobs)}", _joined.store)
    context = replace(_joined, store=store, counters=itertools.count())
    with FailureWatch(store, context.rank) if context.world_size > 1 else nullcontext():
        yield context
        context.barrier()


def choose_device(config: ParallelConfig) -> torch.device:
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError("parallel.device is cuda, but torch finds no GPU.")
    # Some launchers show each rank only its own GPU. Ranks that really share one are found by its UUID.
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def check_sharing(gpus: Sequence[str], allowed: bool) -> bool:
    """Whether ranks share a GPU, given each rank's."""
    for rank, gpu in enumerate(gpus):
        if (first := gpus.index(gpu)) != rank:
            if not allowed:
                raise InputError(
                    f"Ranks {first} and {rank} would share one GPU. Start at most one rank for each GPU or, for tests, "
                    "set parallel.allow_shared_gpu=true, which communicates over gloo."
                )
            return True
    return False


def _join(config: ParallelConfig) -> ProcessContext:
    device, timeout = choose_device(config), timedelta(seconds=config.timeout_seconds)
    os.environ["DS_ACCELERATOR"] = device.type  # DeepSpeed decides on import, and other libraries may import it
    if dist.is_initialized():
        store, rank, world_size = dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size()
    elif int(os.environ.get("WORLD_SIZE", 1)) > 1:
        store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    else:
        store, rank, world_size = dist.HashStore(), 0, 1
        stay_on_loopback()
    # torchrun keeps its store when it restarts the workers, and the old attempt's keys with it.
    store = dist.PrefixStore(f"mmcot_ds/attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
    store.set(f"place/{rank}", json.dumps([socket.gethostname(), gpu, str(device)]))
    hosts, gpus, devices = zip(*(json.loads(store.get(f"place/{r}")) for r in range(world_size)), strict=True)
    shares_gpu = device.type == "cuda" and check_sharing(gpus, config.allow_shared_gpu)
    if device.type == "cpu" and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // hosts.count(hosts[rank])))
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" and not shares_gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    messages = dist.new_group(backend="gloo", timeout=timeout)
    places = tuple(f"{host} {name}" for host, name in zip(hosts, devices, strict=True))
    return ProcessContext(rank, world_size, device, places, shares_gpu, store, messages, itertools.count())


def stay_on_loopback() -> None:
    """For ranks on one host. Gloo would otherwise listen on whatever the host's name resolves to."""
    if any(name == "lo" for _, name in socket.if_nameindex()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
