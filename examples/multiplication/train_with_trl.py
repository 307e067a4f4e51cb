"""Trains the job of grpo.yaml with TRL's GRPO trainer, and prints its held-out accuracy, for comparison.

The arguments change settings, as they do for `mmcot-ds train`. TRL keeps its own defaults for the loss, and has float32
master weights, as we do. It needs `pip install '.[bench]'`.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset

from mmcot_ds import load_config
from mmcot_ds.rewards.builtin import final_number


def read_rows(file: Any) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def is_right(completions: list[Any], answer: list[int], **_: Any) -> Any:
    return final_number(completions=completions, answer=answer)


def accuracy(model: Any, tokenizer: Any, rows: list[dict[str, Any]], max_tokens: int) -> float:
    """Samples an answer to each row at temperature 1, as our evaluation does."""
    prompts = [row["prompt"] for row in rows]
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
    sampled = model.eval().generate(
        **inputs.to(model.device), max_new_tokens=max_tokens, do_sample=True, top_k=0, use_cache=True
    )
    answers = tokenizer.batch_decode(sampled[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return statistics.fmean(is_right(answers, [row["answer"] for row in rows]))


def main() -> None:
    config = load_config(Path(__file__).with_name("grpo.yaml"), sys.argv[1:])
    rollout = config.rollout
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.path, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(config.model.path, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.GRPOConfig(
            output_dir=folder,
            seed=config.run.seed,
            max_steps=config.run.updates,
            per_device_train_batch_size=rollout.prompts * rollout.samples,
            num_generations=rollout.samples,
            max_completion_length=rollout.max_text_tokens,
            learning_rate=config.trainer.lr,
            lr_scheduler_type=config.trainer.schedule,
            warmup_steps=config.trainer.warmup_steps,
            bf16=config.model.dtype == "bfloat16",
            use_cpu=not torch.cuda.is_available(),
            gradient_checkpointing=False,
            report_to="none",
            save_strategy="no",
        )
        dataset = Dataset.from_list(read_rows(config.data.train))
        trl.GRPOTrainer(model, is_right, settings, dataset, processing_class=tokenizer).train()
    held_out = read_rows(config.data.eval) * config.eval.samples
    print(f"Held-out accuracy: {accuracy(model, tokenizer, held_out, rollout.max_text_tokens):.1%}")


if __name__ == "__main__":
    main()
