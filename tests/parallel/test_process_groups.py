"""NCCL can deadlock if two communicators are in flight, or if ranks issue collectives in different orders."""

import json
from datetime import timedelta
from functools import partial, partialmethod

import pytest
import torch
import torch.distributed as dist
from helpers import run_training
from torch.distributed.distributed_c10d import _world

from mmcot_ds import train

pytestmark = pytest.mark.ranks


def train_and_record_collectives(folder, config):
    """Writes the time-out of every process group, and the collectives on the default group in their order."""
    issued = []

    def record(group, name, collective, *args, **kwargs):
        if group is dist.group.WORLD:
            issued.append(name)
        return collective(group, *args, **kwargs)

    for name in dir(dist.ProcessGroup):
        if name.lstrip("_").startswith(("all", "reduce", "broadcast")):
            setattr(dist.ProcessGroup, name, partialmethod(record, name, getattr(dist.ProcessGroup, name)))
    train(config)
    timeouts = [group._get_backend(torch.device("cpu")).options._timeout for group in _world.pg_map]
    seconds = [timeout / timedelta(seconds=1) for timeout in timeouts]
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps({"timeouts": seconds, "issued": issued}))


@pytest.mark.skipif(torch.cuda.is_available(), reason="The time-outs are read from gloo.")
@pytest.mark.parametrize(("backend", "family"), [("zero3", "janus"), ("fsdp2", "qwen3_vl")])
def test_all_tensors_travel_on_one_group_in_one_order(configure, pictures, tmp_path, backend, family):
    """Each micro-batch is one sample, so the ranks have different numbers of images in the same backward pass."""
    config = configure(
        backend,
        family,
        data__train=pictures / "pictures.jsonl",
        rollout__samples=1,
        rollout__max_images=int(family == "janus"),
        model__vision__train=True,
        trainer__microbatch_tokens=1,
        trainer__ordered_sum=True,
        parallel__timeout_seconds=123,
    )
    run_training(config, 3, action=partial(train_and_record_collectives, tmp_path))
    first, *others = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)]
    assert first["timeouts"] == [123, 123]  # the default group, and the gloo group for messages
    names = " ".join(first["issued"]).replace("_", "")
    assert "alltoall" in names and "allgather" in names
    assert others == [first, first]
