"""A whole run: start or resume, then update, evaluate, record and save until done."""

import errno
import logging
import time
from contextlib import ExitStack
from pathlib import Path

from transformers.utils.logging import disable_progress_bar

from mmcot_ds.artifacts import checkpoints
from mmcot_ds.artifacts.phases import Phases
from mmcot_ds.artifacts.tracking import Tracker
from mmcot_ds.config.schema import Config
from mmcot_ds.core.errors import InputError
from mmcot_ds.core.log import show_log
from mmcot_ds.experience.metrics import Metrics
from mmcot_ds.experience.stored_rollouts import Ledger, RunLedger
from mmcot_ds.parallel.context import ProcessContext, join_ranks
from mmcot_ds.run.alerts import Alerts
from mmcot_ds.run.evaluation import evaluate
from mmcot_ds.run.startup import Started, start
from mmcot_ds.run.stopping import Stop, StopRequests
from mmcot_ds.run.trainer import Trainer

logger = logging.getLogger(__name__)


def train(config: Config) -> Path:
    """Trains, or resumes from the last checkpoint in `run.output_dir`, and returns that folder.

    Call it on every rank that `torchrun` or `deepspeed` started, or in a plain process for one rank. After SIGTERM or
    SIGUSR1 it saves and returns early, and the folder has no COMPLETE.
    """
    with join_ranks(config.parallel) as context:
        return run_job(config, context, Phases(context))


def run_job(config: Config, context: ProcessContext, phases: Phases) -> Path:
    show_log()
    if not context.is_main:
        disable_progress_bar()
    try:
        with ExitStack() as cleanup:
            started = start(config, context, cleanup, phases)
            run, config, done = started.run, started.job.config, started.done
            stop = cleanup.enter_context(StopRequests(context))
            if context.is_main:
                logger.info(announcement(started, context))
            if started.trainer is not None:
                tracker = None
                if context.is_main:
                    run.begin(config, started.provenance, done, started.damaged, started.job.ds_config)
                    tracker = cleanup.enter_context(Tracker(run, config, started.wandb_mode, done))
                context.barrier()
                done = _Loop(started, started.trainer, tracker, stop).run()
            if context.is_main and done == config.run.updates:
                run.finish()
            return run.path
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise InputError(
            f"Rank {context.rank} has no room to write to '{config.run.output_dir}': {error}. The checkpoints that "
            "were finished are whole. Free some space, and run the same command again."
        ) from error


class _Loop:
    def __init__(self, started: Started, trainer: Trainer, tracker: Tracker | None, stop: StopRequests) -> None:
        self._started, self._trainer, self._tracker, self._stop = started, trainer, tracker, stop
        self._config, self._context = trainer.job.config, trainer.context
        self._alerts = Alerts(self._config, self._context.world_size)

    def run(self) -> int:
        """Returns how many updates are done."""
        config, done = self._config, self._started.done
        saved = done
        if not done:
            self._evaluate(0)
        try:
            while done < config.run.updates:
                self._stop.safe_point()
                self._update(done + 1)
                done += 1
                # After the update's row: a resume drops rows beyond its checkpoint, but can't make up a missing one.
                if self._is_due(done, config.checkpoint.every):
                    self._save(saved := done)
        except Stop:
            if saved < done:
                self._save(done)
            if self._context.is_main:
                logger.info("Stopped by a signal, with %d updates saved. Run the same command to go on.", done)
        return done

    def _update(self, update: int) -> None:
        trainer, config, context, started = self._trainer, self._config, self._context, self._started
        begun, ledger = time.perf_counter(), Ledger()
        trainer.phases.take_times()  # those of start-up, or of the last checkpoint
        if not config.uses("sft"):
            ledger = RunLedger(started.run, update, started.provenance, context, self._stop.safe_point)
        result = trainer.update(update, ledger)
        evaluation = self._evaluate(update) if self._is_due(update, config.eval.every) else {}
        ranks = context.share(trainer.phases.take_memory())
        if self._tracker:
            memory = {name: max(rank.get(name, 0.0) for rank in ranks) for name in ranks[0]}
            times = trainer.phases.take_times() | {"time/update": time.perf_counter() - begun}
            self._alerts.check(result.metrics)
            if update == 1 or self._is_due(update, config.tracking.samples_every):
                self._tracker.log_samples(
                    update, trainer.job.train.rows, result.groups, result.verdicts, trainer.job.train.judge.pictures
                )
            self._tracker.log_update(update, result.metrics | times | memory | evaluation)

    def _evaluate(self, update: int) -> Metrics:
        trainer, part = self._trainer, self._started.run.eval_samples(update) / f"rank-{self._context.rank:05d}"
        if trainer.job.eval is None:
            return {}
        with trainer.phases("eval"):
            metrics = evaluate(trainer, trainer.job.eval, part)
        if self._tracker:
            self._tracker.log_evaluation(update, metrics)
        return metrics

    def _save(self, update: int) -> None:
        trainer, run = self._trainer, self._started.run
        with trainer.phases("checkpoint"):
            checkpoints.save(
                run, update, trainer.backend.shards(), trainer.averages, self._config.checkpoint.keep, self._context
            )
        if self._context.is_main:
            run.drop_superseded(update)

    def _is_due(self, update: int, every: int) -> bool:
        return update == self._config.run.updates or (every > 0 and update % every == 0)


def announcement(started: Started, context: ProcessContext) -> str:
    job, path, config = started.job, started.run.path, started.job.config
    if started.done == config.run.updates:
        return f"{path} is complete. Raise run.updates to continue it, or choose another --output-dir."
    backend = f"ZeRO-{job.ds_config['zero_optimization']['stage']}" if job.ds_config else "FSDP2"
    doing = f"Resuming after update {started.done}" if started.done else "Training"
    return (
        f"{doing}: {config.model.path} in {config.model.dtype}, "
        f"{backend} on {context.world_size} x {context.device.type}, writing to {path}\n"
        f"Ranks: {', '.join(f'{rank} on {place}' for rank, place in enumerate(context.places))}"
    )
