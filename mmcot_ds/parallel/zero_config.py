"""Completes the user's DeepSpeed config, and refuses settings that conflict with the job or would break determinism.

Every key is fixed, tunable, ignored or refused. DeepSpeed skips most keys that it doesn't know, so none is passed on
unread.
"""

import json
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from mmcot_ds.config.schema import Config
from mmcot_ds.core.errors import InputError, suggest
from mmcot_ds.parallel.zero_file import ZERO, read_deepspeed_file

_BOOLEANS = (False, True)
_SIZES = range(2**63)
# DeepSpeed allocates a buffer of this many elements, whatever the size of the model.
_BUCKET_SIZES = range(1, 10**10 + 1)

# The user may set each of these keys to one of the values listed. "auto" keeps this module's default, or DeepSpeed's.
_TUNABLE: dict[str, Any] = {
    "wall_clock_breakdown": _BOOLEANS,
    "memory_breakdown": _BOOLEANS,
    "dump_state": _BOOLEANS,
    "zero_allow_untested_optimizer": _BOOLEANS,
    "steps_per_print": _SIZES[1:],
    ZERO + "stage": (1, 2, 3),
    ZERO + "contiguous_gradients": _BOOLEANS,
    ZERO + "reduce_scatter": _BOOLEANS,
    ZERO + "overlap_comm": _BOOLEANS,
    ZERO + "allgather_partitions": _BOOLEANS,
    ZERO + "round_robin_gradients": _BOOLEANS,
    ZERO + "use_multi_rank_bucket_allreduce": _BOOLEANS,
    ZERO + "stage3_gather_16bit_weights_on_model_save": _BOOLEANS,
    ZERO + "offload_optimizer.pin_memory": _BOOLEANS,
    ZERO + "offload_param.pin_memory": _BOOLEANS,
    ZERO + "stage3_prefetch_bucket_size": _SIZES,
    ZERO + "stage3_param_persistence_threshold": _SIZES,
    ZERO + "stage3_model_persistence_threshold": _SIZES,
    ZERO + "stage3_max_live_parameters": _SIZES,
    ZERO + "stage3_max_reuse_distance": _SIZES,
    ZERO + "reduce_bucket_size": _BUCKET_SIZES,
    ZERO + "allgather_bucket_size": _SIZES[2::2],
    ZERO + "sub_group_size": _SIZES[1:],
    ZERO + "offload_optimizer.device": ("none", "cpu"),
    ZERO + "offload_param.device": ("none", "cpu"),
}

# The keys that match these patterns would change nothing here. They are accepted, and DeepSpeed is not given them.
_IGNORED = (
    # DeepSpeed's own logging and profiling
    "comms_config.*", "comms_logger.*", "monitor_config.*", "tensorboard.*", "wandb.*", "comet.*", "csv_monitor.*",
    "flops_profiler.*", "timers.*", ZERO + "log_trace_cache_warnings",
    # DeepSpeed's own checkpoints
    "checkpoint.*", ZERO + "elastic_checkpoint", ZERO + "load_from_fp32_weights", ZERO + "*_weights_on_model_save",
    # the details of what is always off: loss scaling, and offload to NVMe
    "fp16.*", "fp8.*", "aio.*", ZERO + "offload_*.nvme_path", ZERO + "offload_*.buffer_*",
    ZERO + "offload_*.max_in_cpu", ZERO + "offload_*.pipeline*", ZERO + "offload_*.fast_init",
    # These apply only to a model that calls DeepSpeed's checkpointing, and ours uses torch's.
    "activation_checkpointing.*",
    # Every backend uses torch's AdamW, and every parameter has a gradient.
    "optimizer.params.torch_adam", "zero_force_ds_cpu_optimizer", ZERO + "ignore_unused_parameters",
)  # fmt: skip

_SCHEDULERS = {"constant": "WarmupLR", "linear": "WarmupDecayLR", "cosine": "WarmupCosineLR"}


class _Fixed(NamedTuple):
    """Holds the only value that a key may have, and the reason to give a user who asks for another."""

    value: Any
    reason: str
    passed_on: bool = True  # If False, the user's value is checked but DeepSpeed is not given the key.
    remedy: str = ""  # another way to what the user asked for, in which {} stands for their value


def _fixed_settings(config: Config, stage: int, world_size: int) -> dict[str, _Fixed]:
    """Returns the keys whose values follow from the job, or are needed for determinism."""
    trainer = config.trainer
    batch_reason = "rollout.prompts, rollout.samples and trainer.microbatch_tokens set the batch"
    sum_reason = "gradients must be an exact float32 SUM"
    on_policy_reason = "training would then compute different log-probs from the rollout"
    is_bfloat16 = config.model.dtype == "bfloat16"
    other_dtype = f"set model.dtype={'float32' if is_bfloat16 else 'bfloat16'}"
    schedules = ", ".join(f"{name} for {scheduler}" for name, scheduler in _SCHEDULERS.items())
    fixed = {
        "train_batch_size": _Fixed(world_size, batch_reason),
        "train_micro_batch_size_per_gpu": _Fixed(1, batch_reason),
        "gradient_accumulation_steps": _Fixed(1, batch_reason),
        "bf16.enabled": _Fixed(is_bfloat16, f"model.dtype is {config.model.dtype}", remedy=other_dtype),
        "bf16.check_grad_overflow": _Fixed(True, "a non-finite gradient must skip the step"),
        "fp16.enabled": _Fixed(False, "model.dtype is float32 or bfloat16"),
        "torch_autocast.enabled": _Fixed(False, on_policy_reason, passed_on=False),
        "data_types.grad_accum_dtype": _Fixed("fp32", sum_reason),
        "communication_data_type": _Fixed("fp32", sum_reason),
        "gradient_allreduce_op": _Fixed("mean" if stage == 3 else "sum", sum_reason),
        "prescale_gradients": _Fixed(False, sum_reason),
        "gradient_predivide_factor": _Fixed(1.0, sum_reason),
        "fp8.enabled": _Fixed(False, on_policy_reason, passed_on=False),
        "amp.enabled": _Fixed(False, on_policy_reason, passed_on=False),
        "tensor_parallel.autotp_size": _Fixed(1, on_policy_reason, passed_on=False),
        "sequence_parallel_size": _Fixed(1, on_policy_reason, passed_on=False),
        ZERO + "zero_quantized_nontrainable_weights": _Fixed(False, on_policy_reason, passed_on=False),
        ZERO + "zero_hpz_partition_size": _Fixed(1, "weights are sharded over all ranks alike", passed_on=False),
        ZERO + "memory_efficient_linear": _Fixed(False, "DeepSpeed would replace torch's linear in the whole process"),
        ZERO + "zero_quantized_weights": _Fixed(False, on_policy_reason),
        ZERO + "zero_quantized_gradients": _Fixed(False, sum_reason),
        ZERO + "offload_optimizer.ratio": _Fixed(1.0, "a second optimizer would step the rest", passed_on=False),
        # The trainer brings its own optimizer, schedule and clipping to every backend, so these keys are only checked.
        # They can't take the place of the settings, since the choice of a backend must not change what a run computes.
        "optimizer.type": _Fixed("AdamW", "no other optimizer is supported", passed_on=False),
        "optimizer.params.adam_w_mode": _Fixed(True, "no other optimizer is supported", passed_on=False),
        "scheduler.type": _Fixed(
            _SCHEDULERS[trainer.schedule],
            f"trainer.schedule is {trainer.schedule}",
            passed_on=False,
            remedy=f"set trainer.schedule ({schedules})",
        ),
        "scheduler.params.warmup_min_lr": _Fixed(0, "warm-up starts from zero", passed_on=False),
        "scheduler.params.warmup_type": _Fixed("linear", "warm-up is linear", passed_on=False),
    }
    for key, setting, value in [
        ("gradient_clipping", "trainer.max_grad_norm", trainer.max_grad_norm),
        ("optimizer.params.lr", "trainer.lr", trainer.lr),
        ("optimizer.params.betas", "trainer.betas", list(trainer.betas)),
        ("optimizer.params.eps", "trainer.eps", trainer.eps),
        ("optimizer.params.weight_decay", "trainer.weight_decay", trainer.weight_decay),
        ("scheduler.params.warmup_max_lr", "trainer.lr", trainer.lr),
        ("scheduler.params.warmup_num_steps", "trainer.warmup_steps", trainer.warmup_steps),
        ("scheduler.params.total_num_steps", "run.updates", config.run.updates),
    ]:
        fixed[key] = _Fixed(value, f"it must equal {setting}", passed_on=False, remedy=f"set {setting}={{}}")
    return fixed


def _fixed_on_a_shared_gpu(bucket_size: int) -> dict[str, _Fixed]:
    """Returns the settings that make stage 3 all-reduce its gradients, for ranks that share a GPU and so use gloo.

    Stage 3's reduce-scatter of GPU tensors over gloo gives silently wrong gradients. DeepSpeed all-reduces instead only
    with these flags, and then only for parameters that fit in the bucket.
    """
    reason = "on a shared GPU, stage 3 would then reduce gradients wrongly"
    values = {"reduce_scatter": False, "contiguous_gradients": True, "reduce_bucket_size": bucket_size}
    return {ZERO + key: _Fixed(value, reason) for key, value in values.items()}


def resolve_ds_config(
    config: Config, hidden_size: int, largest_parameter: int, world_size: int, shares_gpu: bool
) -> dict[str, Any]:
    """Returns the config to initialise DeepSpeed with: the user's file, checked and completed.

    `largest_parameter` is the number of elements in the model's largest parameter.
    """
    path = config.parallel.ds_config
    assert path is not None
    user_settings = read_ds_config(path)
    stage: Any = user_settings.get(ZERO + "stage")
    problems = []
    if type(stage) not in (int, float) or stage not in (1, 2, 3):
        problems.append(f"{ZERO}stage must be 0, 1, 2 or 3, not {json.dumps(stage)}.")
        stage = 3  # so that the other keys can be checked
    user_settings[ZERO + "stage"] = stage

    layer_size = 16 * hidden_size**2  # roughly the elements of one decoder layer
    fixed = _fixed_settings(config, stage, world_size)
    if shares_gpu and stage == 3:
        fixed |= _fixed_on_a_shared_gpu(max(layer_size, largest_parameter))

    resolved: dict[str, Any] = {ZERO + "reduce_bucket_size": layer_size}
    if stage == 3:
        resolved[ZERO + "stage3_prefetch_bucket_size"] = layer_size
        resolved[ZERO + "stage3_param_persistence_threshold"] = 10 * hidden_size
    for key, value in user_settings.items():
        # Sizes are commonly written as 5e8, which JSON reads as a float.
        if key in _TUNABLE and isinstance(value, float) and value.is_integer():
            value = int(value)
        problem = _find_problem(key, value, fixed)
        if problem is not None:
            problems.append(problem)
        elif key in _TUNABLE and value != "auto":
            resolved[key] = value
    if stage != 3 and resolved.get(ZERO + "offload_param.device") == "cpu":
        problems.append(f"{ZERO}offload_param needs stage 3. Remove it, or change the stage.")
    if problems:
        raise InputError("\n  ".join([f"{path} can't be used as it is:", *problems]))

    resolved |= {key: rule.value for key, rule in fixed.items() if rule.passed_on}
    resolved["zero_force_ds_cpu_optimizer"] = False
    # The backend clips the gradient itself. DeepSpeed would clip it to 1 if this key were left out.
    resolved["gradient_clipping"] = 0.0
    # This timer would wait for the GPU before every forward pass.
    resolved["timers.throughput.enabled"] = False
    return _nest(resolved)


def _find_problem(key: str, value: Any, fixed: dict[str, _Fixed]) -> str | None:
    """Returns why one of the user's keys is refused, and what to do about it, or None if it is accepted."""
    if key in fixed:
        rule = fixed[key]
        if value in ("auto", rule.value):
            return None
        remedy = f", or {rule.remedy.format(json.dumps(value, separators=(',', ':')))}" if rule.remedy else ""
        return f'{key} is {json.dumps(value)}, but {rule.reason}. Set it to "auto" or {json.dumps(rule.value)}{remedy}.'
    if key in _TUNABLE:
        return None if value == "auto" else _find_problem_in_tunable(key, value)
    if any(fnmatchcase(key, pattern) for pattern in _IGNORED):
        return None
    hint = suggest(key, [*fixed, *_TUNABLE])
    # A list of every key would bury the other problems.
    remedy = hint if hint.startswith("Did you mean") else ""
    return f"'{key}' is unknown or not supported. Remove it. {remedy}".strip()


def check_ordered_sum(config: Config, ds_config: dict[str, Any], device: str) -> None:
    """Checks that the resolved DeepSpeed config can keep the promise of `trainer.ordered_sum` on this device type."""
    offloaded = ds_config["zero_optimization"].get("offload_optimizer", {}).get("device") == "cpu"
    if config.trainer.ordered_sum and offloaded and device == "cuda":
        raise InputError(
            f"{config.parallel.ds_config}: {ZERO}offload_optimizer can't be used with trainer.ordered_sum on a GPU. "
            "The CPU would step the weights, and may round differently from the GPU. Turn one of the two off."
        )


def read_ds_config(path: str) -> dict[str, Any]:
    """Returns the settings of a DeepSpeed config file by dotted key, without those that are null."""
    return read_deepspeed_file(path).settings


def _find_problem_in_tunable(key: str, value: Any) -> str | None:
    allowed = _TUNABLE[key]
    if type(value) is type(allowed[0]) and value in allowed:
        return None
    if isinstance(allowed, range):
        kind = "an even number" if allowed.step == 2 else "a whole number"
        expected = f"{kind} from {allowed.start} to {allowed[-1]:,}"
    else:
        expected = " or ".join(map(json.dumps, allowed))
    return f"{key} must be {expected}, not {json.dumps(value)}."


def _nest(settings: dict[str, Any]) -> dict[str, Any]:
    """Turns dotted keys back into nested dicts."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *parents, leaf = key.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = value
    return tree
