"""Our side: whole updates through the trainer, and rollouts through the engine."""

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
from mmcot_ds.experience.sampler import sample_share
from mmcot_ds.experience.stored_rollouts import RunLedger
from mmcot_ds.media.script import Decode, Feed, Script
from mmcot_ds.media.sequence_format import TokenProtocol
from mmcot_ds.models.loading import count_parameters
from mmcot_ds.parallel.context import join_ranks
from mmcot_ds.rollout.engine import RolloutBatch, RolloutEngine
from mmcot_ds.rollout.model_runner import Decoder
from mmcot_ds.rollout.sample import Sample
from mmcot_ds.run.job import prepare_job
from mmcot_ds.run.job_models import load_models
from mmcot_ds.run.startup import start
from mmcot_ds.run.trainer import training_batch

Course = Sequence[int]  # the lengths of a response's text blocks, with an image between each two


def job_config(spec: WorkloadSpec, changes: Mapping[str, Any]) -> Config:
    settings = {
        "model.path": str(spec.folder / spec.model), "model.dtype": spec.dtype, "data.train": str(spec.data),
        "data.cache_root": str(spec.folder / "cache"), "rollout.prompts": spec.prompts, "rollout.samples": spec.samples,
        "rollout.max_text_tokens": spec.new_tokens, "parallel.device": spec.device, "model.lora.rank": spec.lora_rank,
    }  # fmt: skip
    if spec.teacher is not None:
        return load_config("opd", settings | {"teacher.path": str(spec.folder / spec.teacher)} | dict(changes))
    return load_config("grpo", settings | {"reward.functions": [f"{inputs.__file__}:varied"]} | dict(changes))


def time_updates(spec: WorkloadSpec, zero_stage: int | None = None, ordered_sum: bool = False) -> Figures:
    """As in a run, with its rollouts written to disk."""
    folder = tempfile.mkdtemp(dir=spec.folder)
    changes = {"run.output_dir": folder, "tracking.wandb": "disabled", "trainer.ordered_sum": ordered_sum}
    if zero_stage is not None:
        (file := spec.folder / "ds_config.json").write_text(json.dumps({"zero_optimization": {"stage": zero_stage}}))
        changes["parallel.ds_config"] = str(file)
    config, rows = job_config(spec, changes), []
    with join_ranks(config.parallel) as context, ExitStack() as cleanup:
        begun = now(spec.device)
        started = start(config, context, cleanup, phases := Phases(context))
        start_seconds = now(spec.device) - begun
        assert started.trainer is not None
        for update in range(1, spec.repeats + 2):
            begun = now(spec.device)
            ledger = RunLedger(started.run, update, started.provenance, context, lambda: None)
            metrics = started.trainer.update(update, ledger).metrics
            rows.append(metrics | phases.take_times() | {"seconds": now(spec.device) - begun})
    timed: list[Any] = rows[1:]
    return {
        "seconds": spread([row["seconds"] for row in timed]),
        "start_seconds": start_seconds,
        "ordered_sum": started.job.config.trainer.ordered_sum,
        "phases": {k[5:]: statistics.median(row[k] for row in timed) for k in timed[0] if k.startswith("time/")},
        "mean_length": statistics.fmean(row["completions/mean_length"] for row in timed),
        "trained_parameters": count_parameters(started.job.student, config.model)[0],
        "logprob_gap": max(row["logprob_gap"] or 0 for row in rows),
        "peak_memory_gib": peak_memory_gib(context.device),
    }


def _cut(feeds: Iterator[Feed], length: int, due: int) -> Iterator[Feed]:
    yield from islice(feeds, length - 1)
    yield next(feeds)._replace(due=due)


def _steered(script: Script, course: Course, protocol: TokenProtocol) -> Script:
    """Gives each text block its planned length, and replaces its last token after that was paid for."""
    stop, begin = min(protocol.stop_tokens), protocol.drawing.begin if protocol.drawing else -1
    request = next(script)
    for number, length in enumerate(course, 1):
        assert isinstance(request, Decode)
        draws = yield Decode(_cut(request.feeds, length, begin if number < len(course) else stop))
        try:
            image = script.send(draws)
        except StopIteration as end:
            return end.value
        request = script.send((yield image))
    raise AssertionError("the response outlasted its course")


class _Step(NamedTuple):
    end: float
    running: int  # sequences
    draws: int  # that were kept


class _Engine(RolloutEngine):
    """Follows planned courses, and takes note of each decode step as its draws arrive."""

    courses: Sequence[Course]
    steps: list[_Step]

    def script(self, batch: RolloutBatch, group: int, sample: int) -> Script:
        course = self.courses[group * batch.samples + sample]
        return _steered(super().script(batch, group, sample), course, self._protocol)

    def serve(self, decoder: Decoder, running: Sequence[Sample]) -> list[tuple[Sample, Any]]:
        before = sum(sample.tokens for sample in running)
        replies = super().serve(decoder, running)
        if draws := sum(sample.tokens for sample in running) - before:
            self.steps.append(_Step(time.perf_counter(), len(running), draws))
        return replies


@torch.no_grad()
def time_rollouts(spec: WorkloadSpec, courses: Sequence[Course], changes: Mapping[str, Any]) -> Figures | None:
    """Full steps include the prompts that were admitted since the step before."""
    config, seconds, steps, rates, sequences = job_config(spec, changes), [], [], [], []
    with join_ranks(config.parallel) as context:
        job = prepare_job(config, context.device, context.world_size)
        policy = load_models(job, context.device).student.place(context.device)
        engine = _Engine(policy, config.rollout, job.protocol, context.device)
        for update in range(1, spec.repeats + 2):
            engine.courses, engine.steps = courses, []
            context.barrier()
            begun = now(spec.device)
            produced = sample_share(engine, config.rollout, context, training_batch(job, update))
            seconds.append(max(context.share(now(spec.device) - begun)))
            sequences = context.share(len(produced))
            full = [(b.end - a.end, b.draws) for a, b in pairwise(engine.steps) if b.running == config.rollout.slots]
            taken, draws = map(sum, zip(*full, strict=True))
            steps.append(taken / len(full))
            rates.append(draws / taken)
        figures = {
            "seconds": spread(seconds[1:]),
            "full_step_ms": spread([1e3 * step for step in steps[1:]]),
            "tokens_per_second": statistics.median(rates[1:]),
            "sequences_by_rank": sequences,
            "tokens": sum(context.share(sum(len(t.input_ids) - t.prompt_length for t in produced))),
            "peak_memory_gib": peak_memory_gib(context.device),
        }
        return figures if context.is_main else None
