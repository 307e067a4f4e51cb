"""`mmcot-ds train --dry-run`: checks a job and shows what it would do, without loading weights or making a run."""

import re
from typing import Any

import torch

from mmcot_ds.commands.train.memory_estimate import estimate_memory
from mmcot_ds.config.schema import Config
from mmcot_ds.core.trajectory import Prompt, TextBlock, Trajectory
from mmcot_ds.data.privileged import JUDGED
from mmcot_ds.parallel.context import choose_device
from mmcot_ds.run.job import Job, prepare_job


def dry_run(config: Config, world_size: int) -> None:
    job = prepare_job(config, choose_device(config.parallel), world_size)
    split, tokenizer, row = job.train, job.student.tokenizer, job.train.usable[0]
    for name, each in (("data.train", job.train), ("data.eval", job.eval)):
        if each is not None:
            lengths = each.prompt_lengths
            print(f"{name}: {len(each.usable)} rows, with prompts of {min(lengths)} to {max(lengths)} tokens")
    print(f"Loss: {' + '.join(f'{weight:g} x {name}' for name, weight in job.config.components.items())}")
    _show(f"The first prompt ({split.rows[row].origin})", split.packed.prompt(row), tokenizer)
    if split.is_privileged:
        shown = split.privileged_prompt(row, {name: f"[the {name}]" for name in JUDGED})
        _show("The privileged teacher's", shown or split.packed.prompt(row, "privileged"), tokenizer)
    _try_rewards(job)
    print(f"\nEstimated GiB on each of {world_size} rank(s). tools/memory_smoke.py measures it.")
    parts = estimate_memory(job, world_size)
    for name, size in (parts | {"total": sum(parts.values())}).items():
        print(f"  {size / 2**30:8.2f}  {name}")


def _show(heading: str, prompt: Prompt, tokenizer: Any) -> None:
    text = re.sub(r"(<[^<>]+>)\1{3,}", lambda m: f"{m[1]} x {len(m[0]) // len(m[1])}", tokenizer.decode(prompt.ids))
    print(f"\n{heading}, in {len(prompt.ids)} tokens:\n{text}")


def _try_rewards(job: Job) -> None:
    """On one made-up group, whose completions are the row's answer."""
    split = job.eval if job.config.uses("sft") else job.train
    if split is None or not job.config.reward.functions:
        return
    row, tokenizer = split.usable[0], job.student.tokenizer
    ids = tokenizer(str(split.rows[row].columns.get("answer", "")), add_special_tokens=False)["input_ids"]
    block = TextBlock(torch.tensor([*ids, min(job.protocol.stop_tokens, default=0)]), torch.zeros(len(ids) + 1))
    prompt = split.packed.prompt(row)
    group = [
        Trajectory(row, 0, i, prompt.ids, (block,), "eos", prompt.images) for i in range(job.config.rollout.samples)
    ]
    verdict = split.judge.judge([group])[0][0]
    print(
        f"\nThe completion {verdict.completion[-80:]!r} would get {verdict.rewards}, and the route '{verdict.route}'."
    )
