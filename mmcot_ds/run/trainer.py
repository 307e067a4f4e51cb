"""One update, from choosing prompts to the optimizer steps."""

import math
import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from torch import Tensor

from mmcot_ds.artifacts.checkpoints import Checkpoint
from mmcot_ds.artifacts.phases import Phases
from mmcot_ds.core.trajectory import Groups, Trajectory
from mmcot_ds.data.order import choose_rows
from mmcot_ds.experience.exchange import deliver, restore_order, share_outcomes
from mmcot_ds.experience.metrics import Metrics, sample_metrics
from mmcot_ds.experience.routing import route
from mmcot_ds.experience.sampler import Sampler
from mmcot_ds.experience.stored_rollouts import Ledger
from mmcot_ds.kernels.third_party import deterministic_library_kernels
from mmcot_ds.learner import teachers
from mmcot_ds.learner.lr_schedule import learning_rate
from mmcot_ds.learner.micro_batches import Work, assemble, consult
from mmcot_ds.learner.plan import StepPlan, plan_steps
from mmcot_ds.learner.step import Tally, accumulate
from mmcot_ds.media.flow.scoring import scorer_for
from mmcot_ds.models.policy import Policy
from mmcot_ds.objectives.components import build_components
from mmcot_ds.parallel.backend import Backend, Masters
from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.rewards.manager import Verdict
from mmcot_ds.rollout.engine import RolloutBatch
from mmcot_ds.run.job import Job
from mmcot_ds.run.job_models import Models


@dataclass(frozen=True)
class UpdateResult:
    metrics: Metrics
    groups: Groups  # those whose home is this rank
    verdicts: list[list[Verdict]]
    produced: list[tuple[int, int]]  # the (group, sample) that this rank sampled
    trained: list[Trajectory]  # by this rank


def training_batch(job: Job, update: int) -> RolloutBatch:
    config, packed = job.config, job.train.packed
    usable = job.train.usable
    places = choose_rows(len(usable), config.rollout.prompts, update, config.run.seed, config.data.shuffle)
    if config.rollout.force_caps:  # the longest prompts too
        longest = sorted(range(len(usable)), key=job.train.prompt_lengths.__getitem__, reverse=True)
        places = [longest[place % len(longest)] for place in range(len(places))]
    rows = [usable[place] for place in places]
    address = ("train", config.run.seed, update)
    return RolloutBatch(rows, [packed.prompt(row) for row in rows], config.rollout.samples, address)


class Trainer:
    def __init__(
        self,
        job: Job,
        models: Models,
        context: ProcessContext,
        checkpoint: Checkpoint | None = None,
        phases: Phases | None = None,
        shard: Callable[[Policy, Masters, Job, ProcessContext], Backend] | None = None,
    ) -> None:
        """Shards the student, starting from `checkpoint` if given, and otherwise from the weights as loaded."""
        self.job, self.context, config = job, context, job.config
        self.phases = phases or Phases(context)
        loaded: dict[str, Tensor] = {name: parameter.data for name, parameter in models.student.named_parameters()}
        replica, masters = models.student.replica(), checkpoint.master if checkpoint else loaded.__getitem__
        self.backend = (shard or _shard)(models.student, masters, job, context)
        self.sampler = Sampler(replica, self.backend, config.rollout, job.protocol, context)
        self.scorer = scorer_for(job.protocol, config, context.device)
        self.components = build_components(config)
        self.teacher = self._teacher(models)
        self._reference = None
        if models.reference is not None:
            shared = models.reference is models.teacher
            self._reference = self.teacher if shared else self._frozen(models.reference, initial=True)
        if checkpoint:
            checkpoint.restore(self.backend.shards(), self.averages)

    @property
    def averages(self) -> dict[str, Tensor]:
        """This rank's part of a moving-average teacher, which a checkpoint holds beside the backend's shards."""
        return self.teacher.values if isinstance(self.teacher, teachers.MovingAverage) else {}

    def update(self, update: int, ledger: Ledger | None = None) -> UpdateResult:
        config, context, timed = self.job.config, self.context, self.phases
        batch, ledger = training_batch(self.job, update), ledger or Ledger()
        groups, produced = self._collect(batch, ledger)
        with timed("judge"):
            verdicts = ledger.judge(self.job.train.judge, groups)
            own, views = route(groups, verdicts, config, self.job.train)
            outcomes = share_outcomes(own, context)
        with timed("plan"):
            plans = plan_steps(outcomes, self.components, config.trainer)
            trajectories = deliver((t for group in groups for t in group), plans, context)
            dealt = [plan.dealt_to(context.rank, context.world_size) for plan in plans]
            steps = assemble(dealt, trajectories, deliver(views, plans, context), self.components)
        with timed("teacher"):
            if not isinstance(self.teacher, teachers.Current):  # a sharded teacher may need the room
                self.sampler.invalidate()
            consult(steps, self.teacher, self._reference, self.scorer)
        tally = Tally(sampled=not config.uses("sft"))
        losses = self._optimize(update, list(zip(plans, steps, strict=True)), tally)
        with timed("record"):
            ledger.store_divergences(tally.divergences)
        counts = {f"count/{c.name}": sum(map(c.count, outcomes)) for c in self.components}
        metrics = {"update": update, **losses, **counts, **sample_metrics(outcomes, config)}
        return UpdateResult(metrics, groups, verdicts, [t.key for t in produced], trajectories)

    def _collect(self, batch: RolloutBatch, ledger: Ledger) -> tuple[Groups, list[Trajectory]]:
        """The groups whose home is this rank, and what it sampled."""
        context, timed = self.context, self.phases
        if self.job.config.uses("sft"):
            own_rows = list(enumerate(batch.prompt_indices))[context.rank :: context.world_size]
            packed = self.job.train.packed
            return [[packed.demonstration(row, group, batch.address, context.device)] for group, row in own_rows], []
        with timed("record"):
            groups, produced = ledger.recall(batch, self.backend.shards()), []
        if groups is None:
            with timed("gather"):
                self.sampler.gather()
            with timed("rollout"):
                produced = self.sampler.sample(batch)
                groups = restore_order(produced, batch, context)
        with timed("record"):
            ledger.store(groups)
        return groups, produced

    def _optimize(self, update: int, one_pass: list[tuple[StepPlan, list[Work]]], tally: Tally) -> Metrics:
        config, norms = self.job.config, []
        steps = one_pass * config.trainer.passes
        self.sampler.invalidate()
        for number, (plan, rounds) in enumerate(steps, (update - 1) * len(steps) + 1):
            lr = learning_rate(config.trainer, number, config.run.updates * len(steps))
            if not rounds:  # no parameter was used, and momentum and decay must not move them
                continue
            with self.phases("forward_backward"), self._same_backward():
                accumulate(plan, rounds, self.components, self.scorer, self.backend, tally, self.context.world_size)
            with self.phases("step"):
                norms.append(self.backend.step(lr, plan.uses))
                if isinstance(self.teacher, teachers.MovingAverage) and math.isfinite(norms[-1]):
                    self.teacher.follow()
        with self._same_backward():
            measured = tally.combine(self.components, self.context)
        return measured | {
            "grad_norm": statistics.fmean(norms) if norms else 0.0,
            "learning_rate": lr,
            "micro_batches": sum(len(plan.micro_batches) for plan, _ in steps),
            "skipped_steps": len(steps) - sum(map(math.isfinite, norms)),
        }

    def _same_backward(self) -> AbstractContextManager[None]:
        """A CPU's backward pass and sums round by the number of threads, which would follow the number of ranks."""
        return (
            deterministic_library_kernels(self.context.device) if self.job.config.trainer.ordered_sum else nullcontext()
        )

    def _teacher(self, models: Models) -> teachers.Teacher | None:
        config = self.job.config.teacher
        if models.teacher is not None:
            return self._frozen(models.teacher, initial=config.path is None)
        if not self.job.config.uses("opd"):
            return None
        if config.weights == "current":
            return teachers.Current(self.sampler)
        replica = self.sampler.policy.replica()
        return teachers.MovingAverage(replica, self.backend, config.average_decay, config.shard, self.context)

    def _frozen(self, policy: Policy, initial: bool) -> teachers.Teacher:
        config = self.job.config
        students_own = initial and config.model.lora.rank > 0  # its frozen weights, which it needs whole
        if config.teacher.shard and not students_own:
            return teachers.Sharded(policy, self.context)
        return teachers.Whole(policy)


def _shard(policy: Policy, masters: Masters, job: Job, context: ProcessContext) -> Backend:
    if job.ds_config is None:
        from mmcot_ds.parallel.fsdp2 import Fsdp2Backend

        return Fsdp2Backend(policy, masters, job.config.trainer, context)
    from mmcot_ds.parallel.zero import ZeroBackend

    return ZeroBackend(policy, masters, job.config.trainer, context, job.ds_config)
