"""The forward and backward passes of one optimizer step."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from mmcot_ds.core import progress
from mmcot_ds.core.trajectory import TextBlock, Trajectory
from mmcot_ds.learner.expert_load import ExpertLoad, LoadSummary
from mmcot_ds.learner.measurements import Measurements
from mmcot_ds.learner.micro_batches import MicroBatch
from mmcot_ds.learner.plan import StepPlan
from mmcot_ds.learner.scoring import Scorer
from mmcot_ds.objectives.scores import Scores
from mmcot_ds.parallel.backend import Backend
from mmcot_ds.parallel.context import ProcessContext

# Every rank must enter every sharded unit in every round. A rank without a micro-batch runs this, with a loss of zero.
_DUMMY = Trajectory(
    prompt_index=0,
    group=0,
    sample=0,
    prompt_ids=torch.tensor([0]),
    blocks=(TextBlock(torch.tensor([0]), torch.zeros(1)),),
    stop_reason="length",
)


def accumulate_gradients(
    plan: StepPlan,
    micro_batches: Sequence[MicroBatch],
    scorer: Scorer,
    backend: Backend,
    measurements: Measurements,
    context: ProcessContext,
    balance_weight: float = 0.0,
) -> LoadSummary:
    """Runs this rank's micro-batch of each round, which leaves the gradient of the whole step's loss in the backend.

    Returns what the routers did, if the model is a mixture of experts.
    """
    load = ExpertLoad(balance_weight, context.share)

    def score(micro_batch: MicroBatch, last: bool) -> dict[str, Scores]:
        forward = load.watch(partial(backend.forward, last=last), is_dummy=not micro_batch.trajectories)
        trajectories = micro_batch.trajectories or [_DUMMY]
        return scorer.score(forward, trajectories, micro_batch.teacher_outputs, micro_batch.reference_outputs)

    load.count_ahead(partial(score, micro_batch, last=False) for micro_batch in micro_batches)
    for number, micro_batch in enumerate(progress.track(micro_batches, "training on", "micro-batches")):
        scores = score(micro_batch, last=number + 1 == len(micro_batches))
        loss = micro_batch_loss(scores, micro_batch, plan, measurements)
        # By default, autograd hands a GPU's backward pass to another thread. Ours is mostly Python code that launches
        # kernels, and it is faster on the calling thread.
        with torch.autograd.set_multithreading_enabled(False):
            backend.backward(loss, len(plan.micro_batches) - number * context.world_size)
    measurements.finished_steps += 1
    return load.summarise()


def micro_batch_loss(
    scores: Mapping[str, Scores], micro_batch: MicroBatch, plan: StepPlan, measurements: Measurements
) -> Tensor:
    """Returns this micro-batch's part of the step's loss.

    Each component is divided by its count over the whole step and all ranks, so the parts' gradients only need adding.
    """
    # This is zero, but it is attached to the whole graph, so that every parameter gets a gradient.
    loss = torch.stack([modality_scores.factor_log_probs[:0].sum() for modality_scores in scores.values()]).sum()
    if not micro_batch.outcomes:
        return loss
    for component in plan.components:
        term = component.term(scores, micro_batch.outcomes)
        if term is not None:
            normalised = term.loss / plan.denominators[component.name]
            loss = loss + component.weight * normalised
            measurements.add_term(component, normalised, term.statistics)
    for modality, modality_scores in scores.items():
        measurements.add_scores(modality, modality_scores, micro_batch)
    return loss
