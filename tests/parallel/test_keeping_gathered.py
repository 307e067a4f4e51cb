"""FSDP2 and ZeRO-3 keep the weights gathered through a step where a GPU has memory to spare. Here the test decides."""

import math
from functools import partial
from itertools import cycle

import pytest
from helpers import metrics_of, run_training, same_bytes, saved
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from mmcot_ds import train
from mmcot_ds.learner import step
from mmcot_ds.parallel.spare_memory import SpareMemory
from mmcot_ds.parallel.zero_gathered import may_keep_gathered

# The mode is off in the first step, on in the next two, off in the fourth and on again in the fifth.
ANSWERS = {"never": [False], "at times": [True, True, False]}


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
    for name, answers in ANSWERS.items():
        run = tmp_path / name / "run"
        config = configure("fsdp2", run__updates=4, run__output_dir=run, trainer__microbatch_tokens=1, **job)
        printed = run_training(config, world_size, action=partial(train_with_spare_memory, answers))
        results.append((printed.count("freed a unit"), saved(run), saved(run, "exp_avg")))
        assert all(row["logprob_gap"] == 0 < row["grad_norm"] for row in metrics_of(run))
    (usual_frees, *usual_state), (frees, *state) = results
    assert 0 < frees < 0.7 * usual_frees
    assert all(map(same_bytes, state, usual_state))


def train_under_zero_3(answers, config):
    """Prints a line whenever DeepSpeed fetches a module or reduces a bucket. The second step's gradient is NaN."""
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

    def announce(owner, method):
        original = getattr(owner, method)

        def aloud(*arguments, **options):
            print(f"called {method}")
            return original(*arguments, **options)

        setattr(owner, method, aloud)

    announce(PartitionedParameterCoordinator, "fetch_sub_module")
    announce(DeepSpeedZeroOptimizer_Stage3, "partition_grads")
    finished_steps = []
    remaining = cycle(answers)
    real_loss = step.micro_batch_loss

    def answer(self, is_taken):
        finished_steps.append(True)
        return next(remaining)

    SpareMemory.suffices = answer
    step.micro_batch_loss = lambda *inputs: real_loss(*inputs) * (math.nan if len(finished_steps) == 1 else 1)
    train(config)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("world_size", "job"),
    [
        (1, {"model__dtype": "bfloat16"}),
        (1, {"model__dtype": "float32", "model__lora__rank": 3}),
        (3, {"model__dtype": "bfloat16"}),
        (2, {"model__dtype": "bfloat16", "trainer__ordered_sum": True}),
    ],
)
def test_zero_3_gathers_less_often_and_changes_no_bit(configure, tmp_path, world_size, job):
    small = {"rollout__prompts": 2, "rollout__samples": 2, "rollout__max_text_tokens": 4}
    printed = []
    states = []
    for name, answers in ANSWERS.items():
        run = tmp_path / name / "run"
        config = configure("zero3", run__updates=5, run__output_dir=run, trainer__microbatch_tokens=1, **small, **job)
        printed.append(run_training(config, world_size, action=partial(train_under_zero_3, answers)))
        states.append([saved(run), saved(run, "exp_avg")])
        metrics = metrics_of(run)
        assert [row["skipped_steps"] for row in metrics] == [0, 1, 0, 0, 0]
        assert all(row["logprob_gap"] == 0 < row["grad_norm"] for row in metrics[2:])
    assert all(map(same_bytes, *states))
    usual_fetches, fetches = (text.count("called fetch_sub_module") for text in printed)
    assert 0 < fetches == usual_fetches * 2 / 5
    usual_reductions, reductions = (text.count("called partition_grads") for text in printed)
    assert reductions < 0.7 * usual_reductions if world_size == 1 else reductions == usual_reductions


@pytest.mark.parametrize(
    ("settings", "is_allowed"),
    [
        ({}, True),
        ({"stage3_max_live_parameters": 1000, "offload_param": {"device": "none"}}, True),
        ({"stage": 2}, False),
        ({"stage3_max_live_parameters": 999}, False),
        ({"stage3_max_reuse_distance": 0}, False),
        ({"stage3_model_persistence_threshold": 999}, False),
        ({"offload_param": {"device": "cpu"}}, False),
        ({"offload_optimizer": {"device": "cpu"}}, False),
    ],
)
def test_a_deepspeed_config_that_saves_memory_is_respected(settings, is_allowed):
    assert may_keep_gathered({"zero_optimization": {"stage": 3} | settings}, elements=1000) is is_allowed
