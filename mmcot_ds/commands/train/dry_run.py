"""`mmcot-ds train --dry-run` checks a job and shows what it would do, without loading weights or making a run."""

import re
from typing import Any

import torch

from mmcot_ds.commands.train.memory_estimate import estimate_memory
from mmcot_ds.config.schema import Config
from mmcot_ds.core.trajectory import Prompt, TextBlock, Trajectory
from mmcot_ds.data.privileged import VERDICT_PLACEHOLDERS
from mmcot_ds.parallel.context import choose_device
from mmcot_ds.run.job import Job, prepare_job


def dry_run(config: Config, world_size: int) -> None:
    job = prepare_job(config, choose_device(config.parallel), world_size)
    for name, split in (("data.train", job.train), ("data.eval", job.eval)):
        if split is not None:
            lengths = split.prompt_lengths
            print(f"{name}: {len(split.usable_rows)} rows, with prompts of {min(lengths)} to {max(lengths)} tokens")
    print(f"Loss: {' + '.join(f'{weight:g} x {name}' for name, weight in job.config.components.items())}")
    _show_first_prompts(job)
    _try_rewards(job)
    print(f"\nEstimated GiB on each of {world_size} rank(s). tools/memory_smoke.py measures it.")
    parts = estimate_memory(job, world_size)
    for name, size in (parts | {"total": sum(parts.values())}).items():
        print(f"  {size / 2**30:8.2f}  {name}")


def _show_first_prompts(job: Job) -> None:
    split = job.train
    row = split.usable_rows[0]
    _show(f"The first prompt ({split.rows[row].origin})", split.packed.prompt(row), job.student.tokenizer)
    if split.is_privileged:
        prompt = split.privileged_prompt(row, {name: f"[the {name}]" for name in VERDICT_PLACEHOLDERS})
        _show(
            "The privileged teacher's prompt", prompt or split.packed.prompt(row, "privileged"), job.student.tokenizer
        )


def _show(heading: str, prompt: Prompt, tokenizer: Any) -> None:
    """Prints a prompt, with each long run of one placeholder shortened to a count."""

    def counted(run: re.Match[str]) -> str:
        return f"{run[1]} x {len(run[0]) // len(run[1])}"

    text = re.sub(r"(<[^<>]+>)\1{3,}", counted, tokenizer.decode(prompt.ids))
    print(f"\n{heading}, in {len(prompt.ids)} tokens:\n{text}")


def _try_rewards(job: Job) -> None:
    """Calls the rewards on one made-up group, whose completions are the row's answer."""
    split = job.eval if job.config.uses("sft") else job.train
    if split is None or not job.config.reward.functions:
        return
    row = split.usable_rows[0]
    ids = job.student.tokenizer(str(split.rows[row].columns.get("answer", "")), add_special_tokens=False)["input_ids"]
    ids.append(min(job.medium.format.stop_tokens, default=0))
    prompt = split.packed.prompt(row)
    group = [
        Trajectory(
            prompt_index=row,
            group=0,
            sample=sample,
            prompt_ids=prompt.ids,
            blocks=(TextBlock(torch.tensor(ids), torch.zeros(len(ids))),),
            stop_reason="eos",
            prompt_images=prompt.images,
        )
        for sample in range(job.config.rollout.samples)
    ]
    verdict = split.rewards.judge([group])[0][0]
    print(
        f"\nThe completion {verdict.completion[-80:]!r} would get {verdict.rewards}, and the route '{verdict.route}'."
    )
