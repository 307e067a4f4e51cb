"""A rank's micro-batches, with what the teacher and the reference say of them. Both speak before the weights move."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmcot_ds.core.trajectory import Trajectory
from mmcot_ds.learner.plan import MicroBatch
from mmcot_ds.learner.scoring import Lesson, Scorer
from mmcot_ds.learner.teachers import Teacher
from mmcot_ds.objectives.components import Component, is_distilled
from mmcot_ds.objectives.outcome import Outcome


@dataclass
class Work:
    outcomes: list[Outcome]  # those that are distilled come first
    trajectories: list[Trajectory]
    shown: list[Trajectory]  # those that are distilled, as the teacher sees them
    lessons: dict[str, Lesson] | None = None  # by modality
    reference: dict[str, Tensor] | None = None  # by modality


def assemble(
    batches: Iterable[Iterable[MicroBatch]],
    trajectories: Iterable[Trajectory],
    views: Iterable[Trajectory],
    components: Sequence[Component],
) -> list[list[Work]]:
    """The work for each micro-batch of each step. `views` have the privileged teacher's prompt."""
    plain, privileged = {t.key: t for t in trajectories}, {t.key: t for t in views}

    def work(batch: MicroBatch) -> Work:
        distilled = [outcome for outcome in batch if is_distilled(outcome, components)]
        outcomes = distilled + [outcome for outcome in batch if not is_distilled(outcome, components)]
        shown = [(privileged if outcome.teaching == "privileged" else plain)[outcome.key] for outcome in distilled]
        return Work(outcomes, [plain[outcome.key] for outcome in outcomes], shown)

    return [[work(batch) for batch in step] for step in batches]


@torch.no_grad()
def consult(
    steps: Sequence[Sequence[Work]], teacher: Teacher | None, reference: Teacher | None, scorer: Scorer
) -> None:
    works = [work for step in steps for work in step if work.outcomes]
    if teacher is not None:
        with teacher.gathered() as policy:
            for work in works:
                work.lessons = scorer.lessons(policy, work.shown) if work.shown else None
    if reference is not None:
        with reference.gathered() as policy:
            for work in works:
                work.reference = scorer.references(policy, work.trajectories)
