"""Records each update: its metrics and samples, and, when they are due, an evaluation and a checkpoint."""

import logging
import time

from mmcot_ds.artifacts import checkpoints, rollouts
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.artifacts.tracking import Tracker
from mmcot_ds.experience.collector import JudgedBatch
from mmcot_ds.experience.metrics import Metrics, sample_metrics
from mmcot_ds.learner.learner import LearningResult
from mmcot_ds.run.alerts import Alerts
from mmcot_ds.run.evaluation import evaluate_during_run
from mmcot_ds.run.trainer import Trainer

logger = logging.getLogger(__name__)


class Recorder:
    """Writes a run's progress to its folder. Every rank calls each method, and only the main rank has a tracker."""

    def __init__(self, trainer: Trainer, run: RunDirectory, tracker: Tracker | None, done: int) -> None:
        self.done = done  # the last update that was recorded
        self._saved = done  # the last update that has a checkpoint
        self._trainer = trainer
        self._run = run
        self._tracker = tracker
        self._config = trainer.job.config
        self._context = trainer.context
        self._phases = trainer.phases
        self._alerts = Alerts(self._config, self._context.world_size)
        self._update_began = 0.0

    def begin(self) -> None:
        """Evaluates the initial weights of a new run, and starts the clock of the first update."""
        if not self.done:
            self._evaluate(0)
        self._restart_clock()

    def record(self, batch: JudgedBatch, result: LearningResult) -> None:
        update = batch.update
        store_divergences(self._trainer, self._run, update, result)
        evaluation = self._evaluate(update) if self._is_due(update, self._config.eval.every) else {}
        self._log(batch, result, evaluation)
        self.done = update
        # The checkpoint comes last. A resume drops the metrics beyond its checkpoint, but can't make up missing ones.
        if self._is_due(update, self._config.checkpoint.every):
            self._save()
        self._restart_clock()

    def save_finished_updates(self) -> None:
        if self._saved < self.done:
            self._save()
        self._context.barrier()  # A rank that goes on to fail ends the others, which may still be writing.

    def save_after_stop(self) -> None:
        self.save_finished_updates()
        if self._context.is_main:
            logger.info("Stopped by a signal, with %d updates saved. Run the same command to go on.", self.done)

    def _log(self, batch: JudgedBatch, result: LearningResult, evaluation: Metrics) -> None:
        memory_by_rank = self._context.share(self._phases.take_memory())
        if self._tracker is None:
            return
        update = batch.update
        metrics = {"update": update, **result.metrics, **sample_metrics(batch.outcomes, self._config)}
        memory = {name: max(rank.get(name, 0.0) for rank in memory_by_rank) for name in memory_by_rank[0]}
        times = self._phases.take_times() | {"time/update": time.perf_counter() - self._update_began}
        self._alerts.check(metrics)
        if update == 1 or self._is_due(update, self._config.tracking.samples_every):
            split = self._trainer.job.train
            self._tracker.log_samples(update, split.rows, batch.groups, batch.verdicts, split.rewards.images)
        self._tracker.log_update(update, metrics | times | memory | evaluation)

    def _evaluate(self, update: int) -> Metrics:
        held_out = self._trainer.job.eval
        if held_out is None:
            return {}
        with self._phases("eval"):
            part = self._run.eval_samples(update) / f"rank-{self._context.rank:05d}"
            metrics = evaluate_during_run(self._trainer, held_out, part)
        if self._tracker is not None:
            self._tracker.log_evaluation(update, metrics)
        return metrics

    def _save(self) -> None:
        shards = self._trainer.backend.shards()
        averages = self._trainer.teachers.state
        with self._phases("checkpoint"):
            checkpoints.save(self._run, self.done, shards, averages, self._config.checkpoint.keep, self._context)
        self._saved = self.done
        if self._context.is_main:
            self._run.drop_superseded(self.done)

    def _is_due(self, update: int, every: int) -> bool:
        return update == self._config.run.updates or (every > 0 and update % every == 0)

    def _restart_clock(self) -> None:
        """Start-up and checkpoints are not part of any update, so their times are dropped."""
        self._phases.take_times()
        self._update_began = time.perf_counter()


def store_divergences(trainer: Trainer, run: RunDirectory, update: int, result: LearningResult) -> None:
    """Stores the teacher's divergence at each action that this rank distilled, beside the update's rollouts."""
    with trainer.phases("record"):
        rollouts.store_divergences(run.rollouts(update) / f"teacher-{trainer.context.rank:05d}", result.divergences)
