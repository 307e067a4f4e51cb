"""Completes the user's DeepSpeed config, and refuses what conflicts with ours or would break a promise.

Every key is fixed, tunable or refused. DeepSpeed ignores most keys that it doesn't know, so none is passed on blindly.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mmcot_ds.config.schema import Config
from mmcot_ds.core.errors import InputError, suggest
from mmcot_ds.core.text_files import read_text

ZERO = "zero_optimization."
_FLAG, _SIZE = (False, True), range(2**63)

# The user's to choose, from these values. "auto" leaves the choice to us or to DeepSpeed.
_TUNABLE: dict[str, Any] = {
    **dict.fromkeys(["wall_clock_breakdown", "memory_breakdown", "dump_state", "zero_allow_untested_optimizer"], _FLAG),
    "steps_per_print": range(1, 2**63),
    ZERO + "stage": (1, 2, 3),
    **{
        ZERO + key: _FLAG
        for key in (
            "contiguous_gradients", "reduce_scatter", "overlap_comm", "allgather_partitions", "round_robin_gradients",
            "use_multi_rank_bucket_allreduce", "stage3_gather_16bit_weights_on_model_save",
            "offload_optimizer.pin_memory", "offload_param.pin_memory",
        )
    },
    **{
        ZERO + key: _SIZE
        for key in (
            "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold", "stage3_model_persistence_threshold",
            "stage3_max_live_parameters", "stage3_max_reuse_distance",
        )
    },
    ZERO + "reduce_bucket_size": _SIZE[1:],
    ZERO + "allgather_bucket_size": _SIZE[2::2],
    ZERO + "sub_group_size": _SIZE[1:],
    ZERO + "offload_optimizer.device": ("none", "cpu"),
    ZERO + "offload_param.device": ("none", "cpu"),
}  # fmt: skip

# Read only by features that are off, yet present in most configs in circulation.
_INERT = tuple(
    f"fp16.{key}" for key in ("loss_scale", "loss_scale_window", "initial_scale_power", "hysteresis", "min_loss_scale")
)


class _Fixed(NamedTuple):
    value: Any
    reason: str
    given: bool = True  # whether DeepSpeed is told, or only the user's value checked


def _fixed(config: Config, stage: int, world_size: int) -> dict[str, _Fixed]:
    trainer = config.trainer
    batch = "rollout.prompts, rollout.samples and trainer.microbatch_tokens set the batch"
    exact = "gradients must be an exact float32 SUM"
    same_bits = "training would compute other bits than rollouts"
    scheduler = {"constant": "WarmupLR", "linear": "WarmupDecayLR", "cosine": "WarmupCosineLR"}[trainer.schedule]
    fixed = {
        "train_batch_size": _Fixed(world_size, batch),
        "train_micro_batch_size_per_gpu": _Fixed(1, batch),
        "gradient_accumulation_steps": _Fixed(1, batch),
        "bf16.enabled": _Fixed(config.model.dtype == "bfloat16", f"model.dtype is {config.model.dtype}"),
        "bf16.check_grad_overflow": _Fixed(True, "a non-finite gradient must skip the step"),
        "fp16.enabled": _Fixed(False, "model.dtype is float32 or bfloat16"),
        "torch_autocast.enabled": _Fixed(False, same_bits, given=False),
        "data_types.grad_accum_dtype": _Fixed("fp32", exact),
        "communication_data_type": _Fixed("fp32", exact),
        "gradient_allreduce_op": _Fixed("mean" if stage == 3 else "sum", exact),
        "prescale_gradients": _Fixed(False, exact),
        "gradient_predivide_factor": _Fixed(1.0, exact),
        "zero_force_ds_cpu_optimizer": _Fixed(False, "torch's AdamW steps under every backend"),
        ZERO + "memory_efficient_linear": _Fixed(False, "it replaces torch's linear for the whole process"),
        ZERO + "zero_quantized_weights": _Fixed(False, same_bits),
        ZERO + "zero_quantized_gradients": _Fixed(False, exact),
        ZERO + "offload_optimizer.ratio": _Fixed(1.0, "the rest would go to another optimizer", given=False),
        # Our optimizer, schedule and clipping do these jobs under every backend.
        "gradient_clipping": _Fixed(trainer.max_grad_norm, "it must equal trainer.max_grad_norm", given=False),
        "optimizer.type": _Fixed("AdamW", "no other optimizer is supported", given=False),
        "scheduler.type": _Fixed(scheduler, f"trainer.schedule is {trainer.schedule}", given=False),
        "scheduler.params.warmup_min_lr": _Fixed(0, "warm-up starts from zero", given=False),
        "scheduler.params.warmup_type": _Fixed("linear", "warm-up is linear", given=False),
    }
    for key, setting, value in [
        ("optimizer.params.lr", "trainer.lr", trainer.lr),
        ("optimizer.params.betas", "trainer.betas", list(trainer.betas)),
        ("optimizer.params.eps", "trainer.eps", trainer.eps),
        ("optimizer.params.weight_decay", "trainer.weight_decay", trainer.weight_decay),
        ("scheduler.params.warmup_max_lr", "trainer.lr", trainer.lr),
        ("scheduler.params.warmup_num_steps", "trainer.warmup_steps", trainer.warmup_steps),
        ("scheduler.params.total_num_steps", "run.updates", config.run.updates),
    ]:
        fixed[key] = _Fixed(value, f"it must equal {setting}", given=False)
    return fixed


def _fixed_on_a_shared_gpu(bucket: int) -> dict[str, _Fixed]:
    """Stage 3's reduce-scatter of GPU tensors over gloo is silently wrong.

    It all-reduces instead only with these flags, and then only for parameters that fit in the bucket.
    """
    reason = "on a shared GPU, stage 3 would then reduce gradients wrongly"
    values = {"reduce_scatter": False, "contiguous_gradients": True, "reduce_bucket_size": bucket}
    return {ZERO + key: _Fixed(value, reason) for key, value in values.items()}


def resolve_ds_config(
    config: Config, hidden_size: int, largest_parameter: int, world_size: int, shares_gpu: bool
) -> dict[str, Any]:
    """What DeepSpeed is initialised with."""
    path = config.parallel.ds_config
    assert path is not None
    given = read_ds_config(path)
    stage = given.get(ZERO + "stage")
    if isinstance(stage, bool) or stage not in (1, 2, 3):
        raise InputError(f"{path}: {ZERO}stage must be 1, 2 or 3, not {json.dumps(stage)}.")
    fixed = _fixed(config, stage, world_size)
    layer = 16 * hidden_size**2  # about one decoder layer
    if shares_gpu and stage == 3:
        fixed |= _fixed_on_a_shared_gpu(max(layer, largest_parameter))
    resolved: dict[str, Any] = {ZERO + "reduce_bucket_size": layer}
    if stage == 3:
        resolved |= {
            ZERO + "stage3_prefetch_bucket_size": layer,
            ZERO + "stage3_param_persistence_threshold": 10 * hidden_size,
        }
    for key, value in given.items():
        if key not in fixed and key not in _TUNABLE and key not in _INERT:
            raise InputError(f"{path}: '{key}' is unknown or not supported. {suggest(key, [*fixed, *_TUNABLE])}")
        if value == "auto" or key in _INERT:
            continue
        if key not in fixed:
            resolved[key] = _tuned(path, key, value)
        elif value != fixed[key].value:
            raise InputError(
                f"{path}: {key} is {json.dumps(value)}, but {fixed[key].reason}. "
                f'Set it to "auto" or {json.dumps(fixed[key].value)}.'
            )
    if stage != 3 and resolved.get(ZERO + "offload_param.device") == "cpu":
        raise InputError(f"{path}: {ZERO}offload_param needs stage 3.")
    resolved |= {key: rule.value for key, rule in fixed.items() if rule.given}
    resolved["gradient_clipping"] = 0.0  # DeepSpeed's default is 1
    return _nest(resolved)


def check_ordered_sum(config: Config, ds_config: dict[str, Any], device: str) -> None:
    offloaded = ds_config["zero_optimization"].get("offload_optimizer", {}).get("device") == "cpu"
    if config.trainer.ordered_sum and offloaded and device == "cuda":
        raise InputError(
            f"{config.parallel.ds_config}: {ZERO}offload_optimizer can't be used with trainer.ordered_sum on a GPU. "
            "The CPU would step the weights, and need not round as the GPU does under the other backends."
        )


def read_ds_config(path: str) -> dict[str, Any]:
    """The file's settings by dotted key."""

    def leaves(pairs: tuple[tuple[str, Any], ...], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in pairs:
            key = "bf16" if key == "bfloat16" else key  # DeepSpeed takes either
            yield from leaves(value, f"{prefix}{key}.") if isinstance(value, tuple) else [(prefix + key, value)]

    try:
        tree = json.loads(read_text(Path(path), "--ds_config"), object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(tree, tuple):
        raise InputError(f"{path} must hold a JSON object.")
    settings: dict[str, Any] = {}
    for key, value in leaves(tree, ""):
        if key in settings:
            raise InputError(f"{path}: '{key}' is given twice.")
        settings[key] = value
    return {key: value for key, value in settings.items() if value is not None}


def _tuned(path: str, key: str, value: Any) -> Any:
    allowed = _TUNABLE[key]
    if isinstance(value, float) and value.is_integer():  # sizes are commonly written as 5e8
        value = int(value)
    if type(value) is type(allowed[0]) and value in allowed:
        return value
    if isinstance(allowed, range):
        expected = f"{'an even' if allowed.step == 2 else 'a whole'} number from {allowed.start}"
    else:
        expected = " or ".join(map(json.dumps, allowed))
    raise InputError(f"{path}: {key} must be {expected}, not {json.dumps(value)}.")


def _nest(settings: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *parents, leaf = key.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = value
    return tree
