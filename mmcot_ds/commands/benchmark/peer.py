"""The other side: TRL's trainers, and transformers' `generate`."""

import statistics
from itertools import pairwise
from typing import Any

import torch

from mmcot_ds.artifacts.phases import peak_memory_gib
from mmcot_ds.commands.benchmark.inputs import Work, varied
from mmcot_ds.commands.benchmark.timing import Figures, now, spread
from mmcot_ds.config.schema import LORA_TARGETS

_MICRO_BATCH = 16  # sequences


def _model(work: Work, name: str) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(work.folder / name, dtype=getattr(torch, work.dtype)).to(work.device)


def _student(work: Work) -> Any:
    import peft

    if not (rank := work.lora_rank):
        return _model(work, work.model)
    adapters = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=list(LORA_TARGETS), task_type="CAUSAL_LM")
    return peft.get_peft_model(_model(work, work.model), adapters, autocast_adapter_dtype=False)


def time_trl(work: Work) -> Figures:
    """In its fastest setting without vLLM: weights in the compute dtype, with no masters and no checkpointing."""
    import pyarrow.json
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback

    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(now(work.device))

    table, samples = pyarrow.json.read_json(work.data), work.prompts * work.samples
    settings = {
        "output_dir": str(work.folder / "trl"), "per_device_train_batch_size": min(_MICRO_BATCH, samples),
        "gradient_accumulation_steps": -(-samples // _MICRO_BATCH), "max_completion_length": work.new_tokens,
        "max_steps": work.repeats + 1, "bf16": work.dtype == "bfloat16", "use_cpu": work.device == "cpu",
        "gradient_checkpointing": False, "report_to": "none", "save_strategy": "no", "logging_steps": work.repeats + 1,
    }  # fmt: skip
    common = {"processing_class": AutoTokenizer.from_pretrained(work.folder / work.model), "callbacks": [Clock()]}
    if work.teacher is None:
        arguments = trl.GRPOConfig(num_generations=work.samples, **settings)
        trainer = trl.GRPOTrainer(_student(work), varied, arguments, Dataset(table, fingerprint="a"), **common)
    else:  # it draws one sample for each row
        rows = Dataset(table.take([row for row in range(len(table)) for _ in range(work.samples)]), fingerprint="b")
        models = _student(work), _model(work, work.teacher)
        trainer = trl.DistillationTrainer(*models, trl.DistillationConfig(beta=1.0, **settings), rows, **common)
    trainer.train()
    lengths = [row["completions/mean_length"] for row in trainer.state.log_history if "completions/mean_length" in row]
    return {
        "seconds": spread([end - start for start, end in pairwise(ends)]),
        "mean_length": statistics.fmean(lengths),
        "trained_parameters": trainer.get_num_trainable_parameters(),
        "peak_memory_gib": peak_memory_gib(torch.device(work.device)),
    }


@torch.no_grad()
def time_generate(work: Work) -> Figures:
    """A step's time leaves out the prompts'. The floor is for reading the weights and the keys once."""
    model = _model(work, work.model)
    prompts = torch.randint(2, model.config.vocab_size, (work.prompts, work.prompt_tokens), device=work.device)

    def seconds(tokens: int) -> float:
        begun, lengths = now(work.device), {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=True, top_k=0, **lengths)
        return now(work.device) - begun

    steps = [1e3 * (seconds(work.new_tokens) - seconds(1)) / (work.new_tokens - 1) for _ in range(work.repeats + 1)]
    config, memory = model.config, peak_memory_gib(torch.device(work.device))
    weights = model.num_parameters() - (0 if config.tie_word_embeddings else model.lm_head.weight.numel())
    width = config.hidden_size // config.num_attention_heads * config.num_key_value_heads
    keys = 2 * config.num_hidden_layers * width * work.prompts * (work.prompt_tokens + work.new_tokens / 2)
    floor = (weights + keys) * model.dtype.itemsize / _bandwidth(work.device)
    return {"full_step_ms": spread(steps[1:]), "floor_ms": 1e3 * floor, "peak_memory_gib": memory}


def _bandwidth(device: str) -> float:
    """Bytes read in a second."""
    block, times = torch.ones(2**30 if device == "cuda" else 2**25, device=device), []
    for _ in range(5):
        begun = now(device)
        block.sum()
        times.append(now(device) - begun)
    return block.nbytes / min(times)
