"""A checkpoint that was saved under any cut of the parameters into shards loads exactly under any other."""

import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import torch
from helpers import same_bytes
from hypothesis import given
from hypothesis import strategies as st
from strategies import tensors

from mmcot_ds.artifacts import checkpoints
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.parallel.backend import Shard

KINDS = ("master", "exp_avg", "exp_avg_sq", "average")
UPDATE = 7


@dataclass
class ThreadRank:
    """Stands in for a rank's ProcessContext, with a thread in place of each process."""

    rank: int
    meeting: threading.Barrier
    messages: list[str]

    @property
    def is_main(self):
        return self.rank == 0

    def barrier(self):
        self.meeting.wait(timeout=30)

    def share(self, value):
        self.messages[self.rank] = json.dumps(value)
        self.barrier()
        values = [json.loads(message) for message in self.messages]
        self.barrier()
        return values


@dataclass
class Parameter:
    name: str
    shape: tuple[int, ...]
    step: int
    state: dict[str, torch.Tensor]  # flattened, by kind


@st.composite
def models(draw):
    shapes = draw(st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=3), min_size=1, max_size=3))
    parameters = []
    for number, shape in enumerate(shapes):
        state = {kind: draw(tensors(torch.float32, math.prod(shape))) for kind in KINDS}
        parameters.append(Parameter(f"layers.{number}.weight", tuple(shape), draw(st.integers(0, 1000)), state))
    return parameters


@st.composite
def cuts(draw, parameters):
    """For each rank, its shards and its part of the moving average. Any of them may be empty."""
    world_size = draw(st.integers(1, 4))
    ranks = [([], {}) for _ in range(world_size)]
    for parameter in parameters:
        size = math.prod(parameter.shape)
        bounds = sorted(draw(st.integers(0, size)) for _ in range(world_size - 1))
        for (shards, averages), (start, end) in zip(ranks, pairwise([0, *bounds, size]), strict=True):
            state = {kind: values[start:end].clone() for kind, values in parameter.state.items()}
            averages[parameter.name] = state.pop("average")
            step = torch.tensor(float(parameter.step))
            shards.append(Shard(name=parameter.name, shape=parameter.shape, start=start, step=step, **state))
    return ranks


def save(run, ranks):
    meeting = threading.Barrier(len(ranks))
    messages = [""] * len(ranks)

    def save_on(rank):
        shards, averages = ranks[rank]
        checkpoints.save(run, UPDATE, shards, averages, 1, ThreadRank(rank, meeting, messages))

    with ThreadPoolExecutor(len(ranks)) as threads:
        list(threads.map(save_on, range(len(ranks))))


@given(st.data(), models())
def test_a_checkpoint_loads_exactly_under_any_other_cut(tmp_path_factory, data, parameters):
    run = RunDirectory(tmp_path_factory.mktemp("run"))
    save(run, data.draw(cuts(parameters)))
    checkpoint, damaged = checkpoints.latest_intact(run)
    assert (checkpoint.update, damaged) == (UPDATE, [])
    for parameter in parameters:
        assert same_bytes(checkpoint.master(parameter.name), parameter.state["master"].view(parameter.shape))

    for shards, averages in data.draw(cuts(parameters)):
        restored = list(averages.values())
        for shard in shards:
            restored += [shard.exp_avg, shard.exp_avg_sq, shard.step]
        expected = [tensor.clone() for tensor in restored]
        for tensor in restored:
            tensor.fill_(-1)
        checkpoint.restore(shards, averages)
        assert all(map(same_bytes, restored, expected))
