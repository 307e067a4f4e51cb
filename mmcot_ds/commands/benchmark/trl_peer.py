"""Times TRL's trainers, with vLLM colocated or alone, on the updates that this trainer is compared on."""

import math
import statistics
from collections.abc import Iterator
from functools import cache, partial
from importlib.metadata import version
from itertools import groupby, pairwise
from typing import Any

import torch
from PIL import Image

from mmcot_ds.artifacts.files import read_lines
from mmcot_ds.artifacts.phases import peak_memory_gib
from mmcot_ds.commands.benchmark.inputs import WorkloadSpec, varied
from mmcot_ds.commands.benchmark.random_models import SHAPES, weight_bytes
from mmcot_ds.commands.benchmark.timing import Figures, now, spread
from mmcot_ds.commands.benchmark.tool_plans import tool_plans
from mmcot_ds.commands.benchmark.waiting_tool import wait
from mmcot_ds.config.model import LORA_TARGETS

_VLLM_WORKING_BYTES = 8 * 2**30  # for vLLM's activations and CUDA graphs, with plenty to spare
_VLLM_SPARE_CACHE_BYTES = 2**31  # for pages that are partly filled, and for recurrent state
_VLLM_SPARE_TOKENS = 64  # in vLLM's context, beyond the longest sequence


def time_trl(spec: WorkloadSpec, use_vllm: bool) -> Figures:
    """Times TRL's updates in its fastest setting.

    In that setting the weights are in the compute dtype, and there are no master weights and no activation
    checkpointing. vLLM shares the process and stays awake, and nothing corrects for its mismatch with the trainer.
    """
    from transformers import TrainerCallback

    step_ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_ends.append(now(spec.device))

    trainer = _build_trainer(spec, use_vllm, [Clock()])
    if use_vllm and spec.picture_side:
        expand_pictures_once(trainer.vllm_generation, trainer.model.config.image_token_id)
    trainer.train()
    # Timing starts at the end of the first update, which is the warm-up.
    warm_up, *timed = [row for row in trainer.state.log_history if "completions/mean_length" in row]
    mean_length = statistics.fmean(row["completions/mean_length"] for row in timed)
    tokens = mean_length * spec.batch_size
    # TRL's `num_tokens` is a running total of the tokens of prompts and responses.
    prompt_tokens = (timed[-1]["num_tokens"] - warm_up["num_tokens"]) / len(timed) - tokens
    return {
        "name": _peer_name(use_vllm),
        "seconds": spread([end - start for start, end in pairwise(step_ends)]),
        "mean_length": mean_length,
        "tokens": tokens,
        "prompt_tokens": prompt_tokens,
        "trained_parameters": trainer.get_num_trainable_parameters(),
        "peak_memory_gib": peak_memory_gib(torch.device(spec.device)),
    }


def time_trl_tools(spec: WorkloadSpec, use_vllm: bool) -> Figures:
    """Times the rollouts of TRL's GRPO trainer with an async tool, which lets all the calls of a turn overlap.

    Each turn is sampled as usual, and its tokens are then replaced by the planned ones.
    """
    trainer = _build_trainer(spec, use_vllm, [])
    trainer.model.train()
    sample_turn = trainer._generate_single_turn
    planned_turns: Iterator[tuple[list[int], ...]]

    def sample_planned_turn(*arguments: Any, **options: Any) -> Any:
        _, log_probs, mask = sample_turn(*arguments, **options)
        return [list(ids) for ids in next(planned_turns)], log_probs, mask

    trainer._generate_single_turn = sample_planned_turn
    # TRL fills these in just before the rollout that is timed here.
    trainer._sync_tool_dicts = [{}] * spec.batch_size
    trainer._async_tool_dicts = [{"wait": wait}] * spec.batch_size
    rows = list(read_lines(spec.data))
    seconds = []
    for repeat in range(spec.repeats + 1):
        planned_turns = zip(*(plan.turns for plan in tool_plans(spec, trainer.processing_class, repeat)), strict=True)
        texts = [row["prompt"] for row in rows[repeat * spec.prompts : (repeat + 1) * spec.prompts]]
        prompts = [[{"role": "user", "content": text}] for text in texts for _ in range(spec.samples)]
        began = now(spec.device)
        trainer._generate(prompts)
        seconds.append(now(spec.device) - began)
    metrics = {name: values[-1] for name, values in trainer._metrics["train"].items()}
    answered = metrics["tools/call_frequency"] * (1 - metrics["tools/failure_frequency"])
    return {
        "name": _peer_name(use_vllm),
        "seconds": spread(seconds[1:]),
        "mean_length": metrics["completions/mean_length"],
        "answered_calls": round(answered * spec.batch_size),
    }


def _peer_name(use_vllm: bool) -> str:
    sampler = f"with vLLM {version('vllm')}, colocated" if use_vllm else "without vLLM"
    return f"TRL {version('trl')} {sampler}"


def _build_trainer(spec: WorkloadSpec, use_vllm: bool, callbacks: list[Any]) -> Any:
    """Returns TRL's GRPO trainer, or its distillation trainer if the workload has a teacher."""
    import trl
    from transformers import AutoProcessor, AutoTokenizer

    settings = {
        "output_dir": str(spec.folder / "trl"),
        "per_device_train_batch_size": min(spec.peer_micro_batch, spec.batch_size),
        "gradient_accumulation_steps": math.ceil(spec.batch_size / spec.peer_micro_batch),
        "max_completion_length": spec.new_tokens,
        "max_steps": spec.repeats + 1,
        "bf16": spec.dtype == "bfloat16",
        "use_cpu": spec.device == "cpu",
        "gradient_checkpointing": False,
        # Shuffling would scatter the repeated rows that make a group in distillation.
        "shuffle_dataset": False,
        "report_to": "none",
        "save_strategy": "no",
        "logging_steps": 1,
        "disable_tqdm": True,
    }
    if use_vllm:
        settings |= vllm_settings(spec, torch.cuda.get_device_properties(0).total_memory)
        _set_vllm_options(spec)
    processor_class = AutoProcessor if spec.picture_side else AutoTokenizer
    common = {"processing_class": processor_class.from_pretrained(spec.model_path), "callbacks": callbacks}
    student = _load_student(spec)
    if spec.turns > 1:
        common["tools"] = [wait]
        common["processing_class"].response_template = trl.chat_template_utils.qwen3_template
        # TRL's limit is for the whole completion, with the tools' results.
        settings["max_completion_length"] = spec.sequence_tokens
        settings["generation_kwargs"] = {"max_tokens" if use_vllm else "max_new_tokens": spec.new_tokens // spec.turns}
    if spec.teacher is None:
        config = trl.GRPOConfig(num_generations=spec.samples, vllm_importance_sampling_correction=False, **settings)
        return trl.GRPOTrainer(student, varied, config, _dataset(spec, copies=1), **common)
    teacher = _load_model(spec, spec.teacher)
    config = trl.DistillationConfig(beta=1.0, **settings)
    # The distillation trainer samples once for each row, so each prompt is repeated to make a group.
    return trl.DistillationTrainer(student, teacher, config, _dataset(spec, copies=spec.samples), **common)


def _set_vllm_options(spec: WorkloadSpec) -> None:
    """Gives vLLM the options that TRL has no setting for."""
    from trl.generation import vllm_generation

    # vLLM would otherwise fill all that is left of its share of the GPU, which would inflate the peer's peak memory.
    options: dict[str, Any] = {"kv_cache_memory_bytes": _cache_bytes(spec) + _VLLM_SPARE_CACHE_BYTES}
    if spec.shape.model_type == "qwen3_5":  # It then has no vision tower, and no need of FlashInfer.
        options |= {"language_model_only": True, "gdn_prefill_backend": "triton"}
    if spec.picture_side:  # It would otherwise set memory aside for videos.
        options["limit_mm_per_prompt"] = {"image": 1, "video": 0}
    vllm_generation.LLM = partial(vllm_generation.LLM, **options)


def _cache_bytes(spec: WorkloadSpec) -> int:
    token_bytes = spec.shape.cached_values_per_token * getattr(torch, spec.dtype).itemsize
    return spec.batch_size * (spec.sequence_tokens + _VLLM_SPARE_TOKENS) * token_bytes


def vllm_settings(spec: WorkloadSpec, gpu_bytes: int) -> dict[str, Any]:
    """Returns TRL's settings for vLLM. Its cache holds a whole batch, so that no sequence has to wait for memory."""
    vllm_bytes = weight_bytes(spec.model_path) + _cache_bytes(spec) + _VLLM_WORKING_BYTES
    return {
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_enable_sleep_mode": False,
        "vllm_gpu_memory_utilization": vllm_bytes / gpu_bytes,
        "vllm_max_model_length": spec.sequence_tokens + _VLLM_SPARE_TOKENS,
    }


def expand_pictures_once(generation: Any, image_token: int) -> None:
    """Makes TRL give vLLM one placeholder for each picture, and checks that vLLM then has the trainer's prompts.

    TRL 1.20 passes prompts in which a picture is already a run of placeholders, and vLLM 0.26 expands the first of
    them into another run. vLLM would then sample after a prompt nearly twice as long, which would flatter our side.
    """
    generate = generation.generate

    def generate_from_single_placeholders(prompts: list[list[int]], **arguments: Any) -> Any:
        outputs = generate(prompts=[_collapse_runs(ids, image_token) for ids in prompts], **arguments)
        if [list(ids) for ids in outputs[0]] != prompts:
            raise RuntimeError("vLLM expanded the pictures into other prompts than those that TRL trains on.")
        return outputs

    generation.generate = generate_from_single_placeholders


def _collapse_runs(ids: list[int], placeholder: int) -> list[int]:
    collapsed: list[int] = []
    for token, run in groupby(ids):
        collapsed += [token] if token == placeholder else run
    return collapsed


def _dataset(spec: WorkloadSpec, copies: int) -> Any:
    """Returns the workload's rows in the form that TRL takes, with `copies` of each row in succession."""
    import pyarrow
    from datasets import Dataset

    rows = [row for row in read_lines(spec.data) for _ in range(copies)]
    dataset = Dataset(pyarrow.Table.from_pylist(rows), fingerprint="benchmark")
    if not spec.picture_side:
        return dataset

    # TRL reads a row for each sample and again for each micro-batch. The cache lets it decode a picture only once.
    @cache
    def picture(name: str) -> Image.Image:
        return Image.open(spec.folder / name).convert("RGB")

    def as_conversations(columns: dict[str, list[str]]) -> dict[str, list[Any]]:
        return {
            "prompt": [[{"role": "user", "content": prompt}] for prompt in columns["prompt"]],
            "image": [picture(name) for name in columns["image"]],
        }

    return dataset.with_transform(as_conversations)


def _load_model(spec: WorkloadSpec, name: str) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    auto_class = AutoModelForImageTextToText if SHAPES[name].tower else AutoModelForCausalLM
    model = auto_class.from_pretrained(spec.models_folder / name, dtype=getattr(torch, spec.dtype)).to(spec.device)
    if SHAPES[name].tower:
        model.model.visual.requires_grad_(False)
    return model


def _load_student(spec: WorkloadSpec) -> Any:
    import peft

    model = _load_model(spec, spec.model)
    if not spec.lora_rank:
        return model
    # A vision tower has projections with the same names, and as on our side it gets no adapters.
    decoder_projections = rf".*\.layers\..*\.({'|'.join(LORA_TARGETS)})"
    lora = peft.LoraConfig(
        r=spec.lora_rank, lora_alpha=spec.lora_rank, target_modules=decoder_projections, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, lora, autocast_adapter_dtype=False)
