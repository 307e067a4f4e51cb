"""FSDP2 keeps the weights gathered through a step where a GPU has memory to spare. Here that is decided by the test."""

from functools import partial
from itertools import cycle

import pytest
from helpers import metrics_of, run_training, same_bytes, saved
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from mmcot_ds import train
from mmcot_ds.parallel.spare_memory import SpareMemory


def train_with_spare_memory(answers, config):
    """Gives the answers in turn, after each step, and prints a line whenever FSDP2 frees a gathered unit."""
    remaining = cycle(answers)
    SpareMemory.suffices = lambda self, is_taken: next(remaining)
    free = FSDPParamGroup._to_sharded

    def free_aloud(group):
        if not group.is_sharded:
            print("freed a unit")
        free(group)

    FSDPParamGroup._to_sharded = free_aloud
    train(config)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("world_size", "job"),
    [
        (1, {"model__dtype": "bfloat16"}),
        (1, {"model__dtype": "float32", "model__lora__rank": 3}),
        (2, {"model__dtype": "bfloat16", "trainer__ordered_sum": True}),
    ],
)
def test_it_gathers_less_often_and_changes_no_bit(configure, tmp_path, world_size, job):
    results = []
    for name, answers in {"never": [False], "at times": [True, True, False]}.items():
        run = tmp_path / name / "run"
        config = configure("fsdp2", run__updates=4, run__output_dir=run, trainer__microbatch_tokens=1, **job)
        printed = run_training(config, world_size, action=partial(train_with_spare_memory, answers))
        results.append((printed.count("freed a unit"), saved(run), saved(run, "exp_avg")))
        assert all(row["logprob_gap"] == 0 < row["grad_norm"] for row in metrics_of(run))
    (usual_frees, *usual_state), (frees, *state) = results
    assert 0 < frees < 0.7 * usual_frees
    assert all(map(same_bytes, state, usual_state))
