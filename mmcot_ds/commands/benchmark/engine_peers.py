"""Times the engines that the rollout engine is compared with: vLLM, and `generate` in transformers."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import torch

from mmcot_ds.artifacts.phases import peak_memory_gib
from mmcot_ds.commands.benchmark.inputs import WorkloadSpec, random_prompt_ids, warm_up_lengths
from mmcot_ds.commands.benchmark.timing import Figures, now, spread

# Every workload gives vLLM the same limits, so that vLLM can reuse what it has compiled for a model.
VLLM_CONTEXT_TOKENS = 8704
VLLM_SEQUENCES = 256
VLLM_CACHE_BYTES = 16 * 2**30

_SHORT_RESPONSE_TOKENS = 8


class _Rollout(NamedTuple):
    seconds: float
    tokens: int  # how many were generated


def time_vllm_steps(cases: Sequence[WorkloadSpec]) -> Figures:
    """Times a decode step of vLLM in each of the cases, which share one model and so one engine."""
    llm = _start_vllm(cases[0])
    measured = []
    for case in cases:
        steps = _time_steps(case, partial(_vllm_rollout, llm, case))
        # vLLM reserves its cache at the start, and in another process, so it has no peak to compare.
        measured.append({"name": _vllm_name(), **steps, "peak_memory_gib": None})
    return {"cases": measured}


def time_vllm_lengths(spec: WorkloadSpec, lengths: Sequence[int]) -> Figures:
    """Times vLLM's rollouts of responses with these lengths."""
    llm = _start_vllm(spec)
    _vllm_rollout(llm, spec, warm_up_lengths(lengths))
    rollouts = []
    for _ in range(spec.repeats):
        llm.reset_prefix_cache()  # Our engine also computes the prompts in every rollout.
        rollouts.append(_vllm_rollout(llm, spec, lengths))
    return {
        "name": _vllm_name(),
        "seconds": spread([rollout.seconds for rollout in rollouts]),
        "tokens": rollouts[-1].tokens,
    }


def _start_vllm(spec: WorkloadSpec) -> Any:
    from vllm import LLM

    return LLM(
        str(spec.model_path),
        dtype=spec.dtype,
        skip_tokenizer_init=True,
        max_model_len=VLLM_CONTEXT_TOKENS,
        max_num_seqs=VLLM_SEQUENCES,
        kv_cache_memory_bytes=VLLM_CACHE_BYTES,
        # With the cache's size given, this is only the share of the GPU that must be free at the start.
        gpu_memory_utilization=0.3,
        # This is vLLM's first choice on Hopper. Naming it keeps both of vLLM's modes on the same backend.
        attention_backend="FLASH_ATTN",
    )


def _vllm_name() -> str:
    name = f"vLLM {version('vllm')}"
    return f"{name}, batch-invariant" if os.environ.get("VLLM_BATCH_INVARIANT") == "1" else name


def _vllm_rollout(llm: Any, spec: WorkloadSpec, lengths: Sequence[int]) -> _Rollout:
    """Samples responses of these lengths at temperature 1. As in our engine, each token comes with its log-prob."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": ids} for ids in random_prompt_ids(spec) for _ in range(spec.samples)]
    settings = [SamplingParams(max_tokens=length, ignore_eos=True, logprobs=0, detokenize=False) for length in lengths]
    # The engine runs in another process, and `generate` waits for it, so this process need not touch the GPU.
    began = time.perf_counter()
    outputs = llm.generate(prompts, settings, use_tqdm=False)
    seconds = time.perf_counter() - began
    return _Rollout(seconds, sum(len(output.outputs[0].token_ids) for output in outputs))


@torch.no_grad()
def time_generate_steps(cases: Sequence[WorkloadSpec]) -> Figures:
    """Times a decode step of `generate` in each of the cases, which share one model."""
    from transformers import AutoModelForCausalLM

    spec = cases[0]
    model = AutoModelForCausalLM.from_pretrained(spec.model_path, dtype=getattr(torch, spec.dtype)).to(spec.device)
    name = f"transformers {version('transformers')}, generate"
    measured = []
    for case in cases:
        steps = _time_steps(case, partial(_generate_rollout, model, case))
        # The cases grow, so the peak so far is this case's.
        measured.append({"name": name, **steps, "peak_memory_gib": peak_memory_gib(torch.device(spec.device))})
    return {"cases": measured}


def _generate_rollout(model: Any, spec: WorkloadSpec, lengths: Sequence[int]) -> _Rollout:
    (length,) = set(lengths)
    prompts = torch.tensor(random_prompt_ids(spec), device=spec.device).repeat_interleave(spec.samples, dim=0)
    began = now(spec.device)
    sequences = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=True,
        top_k=0,
        min_new_tokens=length,
        max_new_tokens=length,
    )
    return _Rollout(now(spec.device) - began, sequences.numel() - prompts.numel())


def _time_steps(case: WorkloadSpec, roll_out: Callable[[Sequence[int]], _Rollout]) -> Figures:
    """Times a decode step as the difference between a full rollout and a short one, which takes out the prefill."""
    short_length = min(_SHORT_RESPONSE_TOKENS, case.new_tokens // 2)
    step_ms = []
    for _ in range(case.repeats + 1):
        full = roll_out([case.new_tokens] * case.batch_size)
        short = roll_out([short_length] * case.batch_size)
        step_ms.append(1e3 * (full.seconds - short.seconds) / (case.new_tokens - short_length))
    # The first pair is the warm-up, which also leaves the prompts in vLLM's prefix cache for both rollouts of a pair.
    return {"full_step_ms": spread(step_ms[1:]), "tokens": full.tokens}
