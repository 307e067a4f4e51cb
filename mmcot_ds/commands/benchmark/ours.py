"""Our side of a benchmark, which times whole updates through the trainer, or rollouts through the engine alone."""

import json
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice, pairwise
from typing import Any, NamedTuple

import torch

from mmcot_ds.artifacts.phases import Phases, peak_memory_gib
from mmcot_ds.commands.benchmark import inputs
from mmcot_ds.commands.benchmark.inputs import WorkloadSpec
from mmcot_ds.commands.benchmark.timing import Figures, now, spread
from mmcot_ds.config.loader import load_config
from mmcot_ds.config.schema import Config
from mmcot_ds.experience.collector import choose_prompts
from mmcot_ds.experience.metrics import sample_metrics
from mmcot_ds.experience.sampler import sample_share
from mmcot_ds.experience.stored_rollouts import Storage
from mmcot_ds.media.script import Decode, Script, StepInput
from mmcot_ds.media.sequence_format import SequenceFormat
from mmcot_ds.models.loading import count_parameters
from mmcot_ds.parallel.context import join_ranks
from mmcot_ds.rollout.engine import PromptBatch, Replies, RolloutEngine
from mmcot_ds.rollout.model_runner import ModelRunner
from mmcot_ds.rollout.sample import RunningSample
from mmcot_ds.run.job import prepare_job
from mmcot_ds.run.job_models import load_models
from mmcot_ds.run.recorder import store_divergences
from mmcot_ds.run.startup import start

ResponsePlan = Sequence[int]  # the lengths of a response's text blocks, with an image between each two


def job_config(spec: WorkloadSpec, changes: Mapping[str, Any]) -> Config:
    """Returns the config of a workload, with some settings changed."""
    settings = {
        "model.path": str(spec.folder / spec.model),
        "model.dtype": spec.dtype,
        "model.lora.rank": spec.lora_rank,
        "data.train": str(spec.data),
        "data.cache_root": str(spec.folder / "cache"),
        "rollout.prompts": spec.prompts,
        "rollout.samples": spec.samples,
        "rollout.max_text_tokens": spec.new_tokens,
        "parallel.device": spec.device,
    }
    if spec.teacher is not None:
        return load_config("opd", settings | {"teacher.path": str(spec.folder / spec.teacher)} | dict(changes))
    return load_config("grpo", settings | {"reward.functions": [f"{inputs.__file__}:varied"]} | dict(changes))


def time_updates(spec: WorkloadSpec, zero_stage: int | None = None, ordered_sum: bool = False) -> Figures:
    """Times updates as a run does them, which includes writing their rollouts to disk."""
    output = tempfile.mkdtemp(dir=spec.folder)
    changes = {"run.output_dir": output, "tracking.wandb": "disabled", "trainer.ordered_sum": ordered_sum}
    if zero_stage is not None:
        ds_config = spec.folder / "ds_config.json"
        ds_config.write_text(json.dumps({"zero_optimization": {"stage": zero_stage}}))
        changes["parallel.ds_config"] = str(ds_config)
    config = job_config(spec, changes)
    rows: list[Any] = []
    with join_ranks(config.parallel) as context, ExitStack() as cleanup:
        phases = Phases(context)
        began = now(spec.device)
        started = start(config, context, cleanup, phases)
        start_seconds = now(spec.device) - began
        trainer = started.trainer
        assert trainer is not None
        collector = trainer.collector(Storage(started.run, started.provenance))
        for update in range(1, spec.repeats + 2):
            began = now(spec.device)
            batch = collector.collect(update)
            result = trainer.learner.learn(batch)
            store_divergences(trainer, started.run, update, result)
            metrics = result.metrics | sample_metrics(batch.outcomes, config)
            rows.append(metrics | phases.take_times() | {"seconds": now(spec.device) - began})
    timed = rows[1:]  # The first update is the warm-up.
    phase_keys = [key for key in timed[0] if key.startswith("time/")]
    return {
        "seconds": spread([row["seconds"] for row in timed]),
        "start_seconds": start_seconds,
        "ordered_sum": started.job.config.trainer.ordered_sum,
        "phases": {key.removeprefix("time/"): statistics.median(row[key] for row in timed) for key in phase_keys},
        "mean_length": statistics.fmean(row["completions/mean_length"] for row in timed),
        "trained_parameters": count_parameters(started.job.student, config.model)[0],
        "logprob_gap": max(row["logprob_gap"] or 0 for row in rows),
        "peak_memory_gib": peak_memory_gib(context.device),
    }


def _ending_with(step_inputs: Iterator[StepInput], length: int, last_token: int) -> Iterator[StepInput]:
    yield from islice(step_inputs, length - 1)
    yield next(step_inputs)._replace(forced_token=last_token)


def _following_plan(script: Script, plan: ResponsePlan, sequence_format: SequenceFormat) -> Script:
    """Gives each text block its planned length. Its last token is drawn as usual, and then replaced."""
    request = next(script)
    for number, length in enumerate(plan, 1):
        assert isinstance(request, Decode)
        opens_image = number < len(plan)
        last_token = sequence_format.generated_image_ids[0] if opens_image else min(sequence_format.stop_tokens)
        draws = yield Decode(_ending_with(request.inputs, length, last_token))
        try:
            image_request = script.send(draws)
        except StopIteration as end:
            return end.value
        request = script.send((yield image_request))
    raise AssertionError("The response went on beyond its plan.")


class _TimedStep(NamedTuple):
    end: float
    running: int  # how many samples were in the engine
    draws: int  # how many of its draws were kept


class _PlannedEngine(RolloutEngine):
    """Makes responses follow their plans, and notes the time at which the draws of each decode step arrive."""

    plans: Sequence[ResponsePlan]
    steps: list[_TimedStep]

    def script(self, batch: PromptBatch, group: int, sample: int) -> Script:
        plan = self.plans[group * batch.samples + sample]
        return _following_plan(super().script(batch, group, sample), plan, self._medium.format)

    def serve(self, runner: ModelRunner, running: Sequence[RunningSample]) -> Replies:
        tokens_before = sum(sample.tokens for sample in running)
        replies = super().serve(runner, running)
        draws = sum(sample.tokens for sample in running) - tokens_before
        if draws:
            self.steps.append(_TimedStep(time.perf_counter(), len(running), draws))
        return replies


@torch.no_grad()
def time_rollouts(spec: WorkloadSpec, plans: Sequence[ResponsePlan], changes: Mapping[str, Any]) -> Figures | None:
    """Times rollouts, and returns the figures on the main rank.

    A full step is a decode step with every slot in use. Its time includes any prompts that were admitted before it.
    """
    config = job_config(spec, changes)
    seconds = []
    step_seconds = []
    rates = []
    with join_ranks(config.parallel) as context:
        job = prepare_job(config, context.device, context.world_size)
        policy = load_models(job, context.device).student.place(context.device)
        engine = _PlannedEngine(policy, config.rollout, job.medium, context.device)
        engine.plans = plans
        for update in range(1, spec.repeats + 2):
            engine.steps = []
            context.barrier()
            began = now(spec.device)
            sampled = sample_share(engine, config.rollout, context, choose_prompts(job.train, job.config, update))
            seconds.append(max(context.share(now(spec.device) - began)))
            full_steps = [pair for pair in pairwise(engine.steps) if pair[1].running == config.rollout.slots]
            total = sum(step.end - previous.end for previous, step in full_steps)
            step_seconds.append(total / len(full_steps))
            rates.append(sum(step.draws for _, step in full_steps) / total)
        tokens = sum(len(trajectory.input_ids) - trajectory.prompt_length for trajectory in sampled)
        figures = {
            "seconds": spread(seconds[1:]),
            "full_step_ms": spread([1e3 * step for step in step_seconds[1:]]),
            "tokens_per_second": statistics.median(rates[1:]),
            "sequences_by_rank": context.share(len(sampled)),
            "tokens": sum(context.share(tokens)),
            "peak_memory_gib": peak_memory_gib(context.device),
        }
        return figures if context.is_main else None
