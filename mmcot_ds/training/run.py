"""A whole run: start or resume, then update, evaluate, record and save until done."""

import logging
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from transformers.utils.logging import disable_progress_bar

from mmcot_ds.artifacts import checkpoints, provenance, rollouts
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.artifacts.tracking import Tracker, wandb_mode
from mmcot_ds.config.schema import Config
from mmcot_ds.log import show_log
from mmcot_ds.parallel.context import ProcessContext, join_ranks
from mmcot_ds.training.alerts import Alerts
from mmcot_ds.training.evaluation import evaluate
from mmcot_ds.training.job import Job, prepare_job
from mmcot_ds.training.loaded import load_models
from mmcot_ds.training.metrics import Metrics, Stopwatch, peak_memory_gib
from mmcot_ds.training.trainer import Trainer

logger = logging.getLogger(__name__)


def train(config: Config) -> Path:
    """Trains, or resumes from the last checkpoint in `run.output_dir`, and returns that folder.

    Call it on every rank that `torchrun` or `deepspeed` started, or in a plain process for one rank.
    """
    show_log()
    with join_ranks(config.parallel) as context, ExitStack() as cleanup:
        if not context.is_main:
            disable_progress_bar()
        job = prepare_job(config, context.device, context.world_size, context.shares_gpu)
        config, run = job.config, RunDirectory(Path(config.run.output_dir).expanduser())
        identity = provenance.settings(config) | {"data.train (content)": job.train.packed.content}
        identity["codec"] = job.student.codec and job.student.codec.identity
        if context.is_main:
            mode = wandb_mode(config.tracking)
            cleanup.enter_context(run.claim())
            run.check_resumable(identity, config.run.updates)
        context.barrier()
        models = load_models(job, context.device)
        identity |= {f"{name} (weights)": value for name, value in models.fingerprints.items()}
        provenance.check_ranks_agree(context.share(identity))
        checkpoint = checkpoints.latest(run)
        done = checkpoint.update if checkpoint else 0
        if context.is_main:
            run.check_resumable(identity, config.run.updates)
            run.begin(config, identity, done, job.ds_config)
            logger.info(_announcement(job, context, run, done))
        if done < config.run.updates:
            trainer = Trainer(job, models, context, checkpoint)
            tracker = cleanup.enter_context(Tracker(run, config, mode, done)) if context.is_main else None
            _loop(trainer, run, tracker, done)
        if context.is_main:
            run.finish()
    return run.path


def _loop(trainer: Trainer, run: RunDirectory, tracker: Tracker | None, done: int) -> None:
    job, context, config = trainer.job, trainer.context, trainer.job.config
    rank = f"rank-{context.rank:05d}"
    if job.eval is not None and not done:
        baseline = evaluate(trainer, job.eval, run.eval_samples(0) / rank)
        if tracker:
            tracker.log_evaluation(0, baseline)
    alerts = Alerts(config, context.world_size)
    for update in range(done + 1, config.run.updates + 1):
        start, timed = time.perf_counter(), Stopwatch(context.device)
        part = run.rollouts(update) / rank
        result = trainer.update(update, partial(rollouts.store, part))
        if not config.uses("sft"):
            rollouts.store_verdicts(part, result.groups, result.verdicts)
        evaluation: Metrics = {}
        if job.eval is not None and _is_due(update, config.eval.every, config):
            with timed("eval"):
                evaluation = evaluate(trainer, job.eval, run.eval_samples(update) / rank)
        memory = max(context.share(peak_memory_gib(context.device)))
        if tracker:
            cost = timed.times | {"time/update": time.perf_counter() - start, "peak_memory_gib": memory}
            metrics = result.metrics | cost
            alerts.check(metrics)
            if update == 1 or _is_due(update, config.tracking.samples_every, config):
                tracker.log_samples(update, job.train.rows, result.groups, result.verdicts)
            if evaluation:
                tracker.log_evaluation(update, evaluation)
            tracker.log_update(update, metrics | evaluation)
        # After the update's row: a resume drops rows beyond its checkpoint, but could not make up for a missing one.
        if _is_due(update, config.checkpoint.every, config):
            checkpoints.save(run, update, trainer.backend.shards(), trainer.averages, config.checkpoint.keep, context)


def _is_due(update: int, every: int, config: Config) -> bool:
    return update == config.run.updates or (every > 0 and update % every == 0)


def _announcement(job: Job, context: ProcessContext, run: RunDirectory, done: int) -> str:
    config = job.config
    if done == config.run.updates:
        return f"{run.path} is complete. Raise run.updates to continue it, or choose another --output-dir."
    backend = f"ZeRO-{job.ds_config['zero_optimization']['stage']}" if job.ds_config else "FSDP2"
    doing = f"Resuming after update {done}" if done else "Training"
    return (
        f"{doing}: {config.model.path} in {config.model.dtype}, "
        f"{backend} on {context.world_size} x {context.device.type}, writing to {run.path}"
    )
