"""Times the libraries that this trainer is compared with: TRL's trainers, and `generate` in transformers."""

import math
import statistics
from itertools import pairwise
from typing import Any

import torch

from mmcot_ds.artifacts.phases import peak_memory_gib
from mmcot_ds.commands.benchmark.inputs import WorkloadSpec, varied
from mmcot_ds.commands.benchmark.timing import Figures, now, spread
from mmcot_ds.config.schema import LORA_TARGETS

_MICRO_BATCH_SEQUENCES = 16


def time_trl(spec: WorkloadSpec) -> Figures:
    """Times TRL's updates in its fastest setting without vLLM.

    In that setting the weights are in the compute dtype, and there are no master weights and no activation
    checkpointing.
    """
    from transformers import TrainerCallback

    step_ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_ends.append(now(spec.device))

    trainer = _build_trl_trainer(spec, Clock())
    trainer.train()
    lengths = [row["completions/mean_length"] for row in trainer.state.log_history if "completions/mean_length" in row]
    return {
        # Timing starts at the end of the first update, which is the warm-up.
        "seconds": spread([end - start for start, end in pairwise(step_ends)]),
        "mean_length": statistics.fmean(lengths),
        "trained_parameters": trainer.get_num_trainable_parameters(),
        "peak_memory_gib": peak_memory_gib(torch.device(spec.device)),
    }


def _build_trl_trainer(spec: WorkloadSpec, callback: Any) -> Any:
    """Returns TRL's GRPO trainer, or its distillation trainer if the workload has a teacher."""
    import pyarrow.json
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer

    prompts = pyarrow.json.read_json(spec.data)
    batch_size = spec.prompts * spec.samples
    settings = {
        "output_dir": str(spec.folder / "trl"),
        "per_device_train_batch_size": min(_MICRO_BATCH_SEQUENCES, batch_size),
        "gradient_accumulation_steps": math.ceil(batch_size / _MICRO_BATCH_SEQUENCES),
        "max_completion_length": spec.new_tokens,
        "max_steps": spec.repeats + 1,
        "bf16": spec.dtype == "bfloat16",
        "use_cpu": spec.device == "cpu",
        "gradient_checkpointing": False,
        "report_to": "none",
        "save_strategy": "no",
        "logging_steps": spec.repeats + 1,
    }
    common = {"processing_class": AutoTokenizer.from_pretrained(spec.folder / spec.model), "callbacks": [callback]}
    if spec.teacher is None:
        config = trl.GRPOConfig(num_generations=spec.samples, **settings)
        return trl.GRPOTrainer(_load_student(spec), varied, config, Dataset(prompts, fingerprint="a"), **common)
    # The distillation trainer samples once for each row, so each prompt is repeated to make a group.
    repeated = prompts.take([row for row in range(len(prompts)) for _ in range(spec.samples)])
    student = _load_student(spec)
    teacher = _load_model(spec, spec.teacher)
    config = trl.DistillationConfig(beta=1.0, **settings)
    return trl.DistillationTrainer(student, teacher, config, Dataset(repeated, fingerprint="b"), **common)


def _load_model(spec: WorkloadSpec, name: str) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(spec.folder / name, dtype=getattr(torch, spec.dtype)).to(spec.device)


def _load_student(spec: WorkloadSpec) -> Any:
    import peft

    model = _load_model(spec, spec.model)
    if not spec.lora_rank:
        return model
    lora = peft.LoraConfig(
        r=spec.lora_rank, lora_alpha=spec.lora_rank, target_modules=list(LORA_TARGETS), task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, lora, autocast_adapter_dtype=False)


@torch.no_grad()
def time_generate(spec: WorkloadSpec) -> Figures:
    """Times one decode step of `generate`, and estimates the floor that memory bandwidth sets for any decode step."""
    model = _load_model(spec, spec.model)
    prompts = torch.randint(2, model.config.vocab_size, (spec.prompts, spec.prompt_tokens), device=spec.device)

    def seconds_to_generate(tokens: int) -> float:
        start = now(spec.device)
        model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            top_k=0,
            min_new_tokens=tokens,
            max_new_tokens=tokens,
        )
        return now(spec.device) - start

    step_ms = []
    for _ in range(spec.repeats + 1):
        # Subtracting the time for a single token takes out the prefill.
        decode_seconds = seconds_to_generate(spec.new_tokens) - seconds_to_generate(1)
        step_ms.append(1e3 * decode_seconds / (spec.new_tokens - 1))
    # The peak is read first, because measuring the bandwidth allocates a large tensor.
    peak_memory = peak_memory_gib(torch.device(spec.device))
    floor_seconds = _bytes_read_per_step(model, spec) / _measure_bandwidth(spec.device)
    return {"full_step_ms": spread(step_ms[1:]), "floor_ms": 1e3 * floor_seconds, "peak_memory_gib": peak_memory}


def _bytes_read_per_step(model: Any, spec: WorkloadSpec) -> float:
    """Returns the size of the weights and of the KV cache at its mean length. A decode step reads each once."""
    config = model.config
    weights = model.num_parameters()
    if not config.tie_word_embeddings:
        # The input embeddings are as large as the head, and a decode step reads only a few of their rows.
        weights -= model.lm_head.weight.numel()
    kv_width = config.hidden_size // config.num_attention_heads * config.num_key_value_heads
    mean_length = spec.prompt_tokens + spec.new_tokens / 2
    keys_and_values = 2 * config.num_hidden_layers * kv_width * spec.prompts * mean_length
    return (weights + keys_and_values) * model.dtype.itemsize


def _measure_bandwidth(device: str) -> float:
    """Returns how many bytes the device reads from its memory in a second."""
    values = torch.ones(2**30 if device == "cuda" else 2**25, device=device)
    seconds = []
    for _ in range(5):
        start = now(device)
        values.sum()
        seconds.append(now(device) - start)
    return values.nbytes / min(seconds)
