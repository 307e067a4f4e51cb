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
from mmcot_ds.commands.benchmark.inputs import WorkloadSpec, random_prompt_ids, warm_up_lengths
from mmcot_ds.commands.benchmark.timing import Figures, now, spread
from mmcot_ds.config.loader import load_config
from mmcot_ds.config.rollout import RolloutConfig
from mmcot_ds.config.schema import Config
from mmcot_ds.core.trajectory import Prompt, Trajectory
from mmcot_ds.experience.metrics import sample_metrics
from mmcot_ds.experience.sampler import sample_share
from mmcot_ds.experience.stored_rollouts import Storage
from mmcot_ds.media.medium import Medium
from mmcot_ds.media.script import Decode, SampleScript, StepInput
from mmcot_ds.media.sequence_format import SequenceFormat
from mmcot_ds.models.loading import count_parameters
from mmcot_ds.models.policy import Policy
from mmcot_ds.parallel.context import ProcessContext, join_ranks
from mmcot_ds.rollout.batch import PromptBatch
from mmcot_ds.rollout.engine import RolloutEngine
from mmcot_ds.rollout.serving import Rollout
from mmcot_ds.run.job import prepare_job
from mmcot_ds.run.job_models import load_models
from mmcot_ds.run.recorder import store_divergences
from mmcot_ds.run.startup import start

ResponsePlan = Sequence[int]  # the lengths of a response's text blocks, with an image between each two


def job_config(spec: WorkloadSpec, changes: Mapping[str, Any]) -> Config:
    """Returns the config of a workload, with some settings changed."""
    settings = {
        "model.path": str(spec.model_path),
        "model.dtype": spec.dtype,
        "model.lora.rank": spec.lora_rank,
        "model.activation_checkpointing": spec.activation_checkpointing,
        "data.train": str(spec.data),
        "data.cache_root": str(spec.folder / "cache"),
        "rollout.prompts": spec.prompts,
        "rollout.samples": spec.samples,
        "rollout.max_text_tokens": spec.new_tokens,
        "parallel.device": spec.device,
    }
    if spec.teacher is not None:
        return load_config("opd", settings | {"teacher.path": str(spec.models_folder / spec.teacher)} | dict(changes))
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
            row = metrics | phases.take_times() | {"seconds": now(spec.device) - began}
            row["tokens"] = sum(outcome.response_length for outcome in batch.outcomes)
            row["prompt_tokens"] = sum(outcome.prompt_length for outcome in batch.outcomes)
            rows.append(row)
    timed = rows[1:]  # The first update is the warm-up.
    phase_keys = [key for key in timed[0] if key.startswith("time/")]
    return {
        "seconds": spread([row["seconds"] for row in timed]),
        "start_seconds": start_seconds,
        "ordered_sum": started.job.config.trainer.ordered_sum,
        "phases": {key.removeprefix("time/"): statistics.median(row[key] for row in timed) for key in phase_keys},
        "mean_length": statistics.fmean(row["completions/mean_length"] for row in timed),
        "tokens": statistics.fmean(row["tokens"] for row in timed),
        "prompt_tokens": statistics.fmean(row["prompt_tokens"] for row in timed),
        "trained_parameters": count_parameters(started.job.student, config.model)[0],
        "logprob_gap": max(row["logprob_gap"] or 0 for row in rows),
        "peak_memory_gib": peak_memory_gib(context.device),
    }


def _ending_with(step_inputs: Iterator[StepInput], length: int, last_token: int) -> Iterator[StepInput]:
    yield from islice(step_inputs, length - 1)
    yield next(step_inputs)._replace(forced_token=last_token)


def _following_plan(script: SampleScript, plan: ResponsePlan, sequence_format: SequenceFormat) -> SampleScript:
    """Gives each text block its planned length. Its last token is drawn as usual, and then replaced."""
    yield next(script)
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

    def script(self, batch: PromptBatch, group: int, sample: int) -> SampleScript:
        plan = self.plans[group * batch.samples + sample]
        return _following_plan(super().script(batch, group, sample), plan, self._medium.format)

    def serve(self, rollout: Rollout) -> None:
        running = rollout.running
        draws_before = rollout.draws
        super().serve(rollout)
        if rollout.draws > draws_before:
            self.steps.append(_TimedStep(time.perf_counter(), running, rollout.draws - draws_before))


@torch.no_grad()
def time_rollouts(
    spec: WorkloadSpec,
    plans: Sequence[ResponsePlan],
    changes: Mapping[str, Any],
    warm_up_plans: Sequence[ResponsePlan] | None = None,
) -> Figures | None:
    """Times rollouts, and returns the figures on the main rank. The warm-up follows `plans`, unless it has its own."""
    config = job_config(spec, changes)
    with join_ranks(config.parallel) as context:
        policy, medium = _load_policy(config, context)
        engine = _PlannedEngine(policy, config.rollout, medium, context.device)
        figures = _time_engine(engine, config.rollout, context, spec, plans, warm_up_plans or plans)
        return figures if context.is_main else None


def time_lengths(spec: WorkloadSpec, lengths: Sequence[int]) -> Figures | None:
    """Times rollouts of text responses with these lengths, with a slot for each response."""
    plans = [[length] for length in lengths]
    warm_up_plans = [[length] for length in warm_up_lengths(lengths)]
    return time_rollouts(spec, plans, {"rollout.slots": len(lengths)}, warm_up_plans)


@torch.no_grad()
def time_decode_steps(cases: Sequence[WorkloadSpec]) -> Figures:
    """Times the decode steps of several sizes of batch with one model, and measures the bandwidth of the memory."""
    config = job_config(cases[0], {})
    measured = []
    with join_ranks(config.parallel) as context:
        policy, medium = _load_policy(config, context)
        for case in cases:
            if case.device == "cuda":
                torch.cuda.reset_peak_memory_stats()
            rollout = job_config(case, {"rollout.slots": case.batch_size}).rollout
            engine = _PlannedEngine(policy, rollout, medium, context.device)
            plans = [[case.new_tokens]] * case.batch_size
            measured.append(_time_engine(engine, rollout, context, case, plans, plans))
            engine.release()
    return {"cases": measured, "bandwidth": _measure_bandwidth(cases[0].device)}


def _load_policy(config: Config, context: ProcessContext) -> tuple[Policy, Medium]:
    job = prepare_job(config, context.device, context.world_size)
    return load_models(job, context.device).student.place(context.device), job.medium


def _time_engine(
    engine: _PlannedEngine,
    config: RolloutConfig,
    context: ProcessContext,
    spec: WorkloadSpec,
    plans: Sequence[ResponsePlan],
    warm_up_plans: Sequence[ResponsePlan],
) -> Figures:
    """Times an engine's rollouts after one warm-up.

    A full step is a decode step with every slot in use. Its time includes any prompts that were admitted before it.
    """
    prompts = [Prompt(torch.tensor(ids)) for ids in random_prompt_ids(spec)[: config.prompts]]

    def roll_out(number: int, response_plans: Sequence[ResponsePlan]) -> list[Trajectory]:
        engine.plans = response_plans
        engine.steps = []
        batch = PromptBatch(list(range(len(prompts))), prompts, config.samples, ("benchmark", 0, number))
        return sample_share(engine, config, context, batch)

    roll_out(0, warm_up_plans)
    seconds = []
    step_ms = []
    rates = []
    for repeat in range(1, spec.repeats + 1):
        context.barrier()
        began = now(spec.device)
        sampled = roll_out(repeat, plans)
        seconds.append(max(context.share(now(spec.device) - began)))
        full_steps = [pair for pair in pairwise(engine.steps) if pair[1].running == config.slots]
        total = sum(step.end - previous.end for previous, step in full_steps)
        step_ms.append(1e3 * total / len(full_steps))
        rates.append(sum(step.draws for _, step in full_steps) / total)
    tokens = sum(len(trajectory.input_ids) - trajectory.prompt_length for trajectory in sampled)
    return {
        "seconds": spread(seconds),
        "full_step_ms": spread(step_ms),
        "tokens_per_second": statistics.median(rates),
        "sequences_by_rank": context.share(len(sampled)),
        "tokens": sum(context.share(tokens)),
        "peak_memory_gib": peak_memory_gib(context.device),
    }


def _measure_bandwidth(device: str) -> float:
    """Returns how many bytes the device reads from its memory in a second."""
    values = torch.ones(2**30 if device == "cuda" else 2**25, device=device)
    seconds = []
    for _ in range(5):
        start = now(device)
        values.sum()
        seconds.append(now(device) - start)
    return values.nbytes / min(seconds)
