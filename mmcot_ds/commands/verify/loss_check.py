"""Checks the trainer's loss code against the reference, by the gradient that each sends into the model's heads.

The gradients are compared there, in float32, and not at the weights. A bfloat16 backward pass magnifies the last-bit
differences between two correct implementations until they would hide a small bug.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmcot_ds.commands.verify.reference.losses import BatchLoss, Heads, project, trial_log_ratios
from mmcot_ds.core.trajectory import Trajectory
from mmcot_ds.kernels.vocabulary import LogitReducer
from mmcot_ds.layers.batch import Queries, TokenBatch
from mmcot_ds.learner.measurements import Measurements
from mmcot_ds.learner.micro_batches import MicroBatch
from mmcot_ds.learner.plan import StepPlan
from mmcot_ds.learner.scoring import Scorer
from mmcot_ds.learner.step import micro_batch_loss
from mmcot_ds.media.actions import ScoringSettings
from mmcot_ds.media.medium import Medium
from mmcot_ds.models.policy import Policy

_TOLERANCE = 1e-4  # as a share of the gradient's norm
# Where a teacher nearly equals the student, the gradient is a difference of nearly equal numbers, and rounding is a
# larger share of it. The allowance therefore grows by this multiple of the reference's own error in float32.
_ROUNDING_MARGIN = 30


@torch.no_grad()
def run_alone(
    policy: Policy, medium: Medium, settings: ScoringSettings, device: torch.device, trajectory: Trajectory
) -> Heads:
    """Runs a model on one trajectory for the reference. Text logits are masked as they are in sampling."""
    packed = medium.pack([trajectory], settings, device)
    features = policy.features(packed.tokens, packed.queries)
    heads = policy.heads()
    may_open_image = torch.tensor(medium.format.may_open_image(trajectory, settings.rollout), device=device)

    def read(modality: str, rows: slice) -> Tensor:
        output = heads[modality](features[modality][rows].clone())
        return medium.format.mask(output, may_open_image[rows]) if modality == "text" else output

    return read


def check_loss(
    expected: BatchLoss, policy: Policy, plan: StepPlan, micro_batches: Sequence[MicroBatch], scorer: Scorer
) -> dict[str, Any]:
    """Returns the `faults` in which the trainer's plan and loss differ from the reference, and what was measured."""
    faults = [
        f"{name} is divided by {plan.denominators[name]}, and by {denominator} in the reference"
        for name, denominator in expected.denominators.items()
        if denominator and plan.denominators[name] != denominator
    ]
    # A sample that the plan leaves out or takes twice keeps an error, just as one with a wrong loss does.
    errors = {key: -gradient.exact for key, gradient in expected.gradients.items()}
    for micro_batch in micro_batches:
        for modality, gradient in _head_gradients(policy, plan, micro_batch, scorer).items():
            for trajectory in micro_batch.trajectories:
                error = errors.get((*trajectory.key, modality))
                if error is not None:
                    error += gradient[: len(error)]
                    gradient = gradient[len(error) :]
    measured = {modality: _measure(errors, modality, expected) for modality in sorted({key[-1] for key in errors})}
    for modality, figures in measured.items():
        if not figures["distance"] <= figures["allowed"]:  # This is negated so that a NaN fails it.
            faults.append(
                f"the loss's gradient at the {modality} head is {figures['distance']:.3g} away from the reference's, "
                f"whose norm is {figures['norm']:.3g} (allowed: {figures['allowed']:.3g}), and differs most in "
                f"group {figures['worst'][0]}, sample {figures['worst'][1]}"
            )
    return {"faults": faults, "head_gradients": measured}


def _measure(errors: Mapping[tuple[int, int, str], Tensor], modality: str, expected: BatchLoss) -> dict[str, Any]:
    """Returns the size of one modality's errors, and how much of that rounding could explain."""
    gradients = {key: gradient for key, gradient in expected.gradients.items() if key[-1] == modality}
    distances = {}
    norms = []
    roundings = []
    for key, (exact, rounded, is_at_clip) in gradients.items():
        distances[key[:2]] = errors[key][~is_at_clip].norm().item()
        norms.append(exact.norm().item())
        roundings.append((rounded - exact)[~is_at_clip].norm().item())
    return {
        "distance": math.hypot(*distances.values()),
        "norm": math.hypot(*norms),
        "allowed": _TOLERANCE * math.hypot(*norms) + _ROUNDING_MARGIN * math.hypot(*roundings),
        "worst": max(distances, key=distances.__getitem__),
    }


def _head_gradients(policy: Policy, plan: StepPlan, micro_batch: MicroBatch, scorer: Scorer) -> dict[str, Tensor]:
    """Returns the projected gradient of the trainer's loss at each head's output, under the trial ratios."""
    head_inputs = []
    chunks: dict[str, dict[int, Tensor]] = {}  # by modality, and then by first row

    def observe(modality: str, reducer: LogitReducer, output: Tensor, rows: slice) -> Tensor:
        output = output.to(torch.float32, copy=True)
        if output.requires_grad:
            output.register_hook(lambda gradient: chunks[modality].update({rows.start: project(gradient)}))
        return reducer(output, rows)

    def forward(batch: TokenBatch, queries: Queries, reducers: Mapping[str, LogitReducer]) -> tuple[Tensor, ...]:
        with torch.no_grad():
            features = policy.features(batch, queries)
        reduced = []
        for modality, reducer in reducers.items():
            chunks[modality] = {}
            head_inputs.append(features[modality].requires_grad_())
            reduced.append(policy.head_modules[modality](head_inputs[-1], partial(observe, modality, reducer)))
        return tuple(reduced)

    trajectories = micro_batch.trajectories
    scores = scorer.score(forward, trajectories, micro_batch.teacher_outputs, micro_batch.reference_outputs)
    for modality, modality_scores in scores.items():
        log_probs = modality_scores.factor_log_probs.detach()
        log_ratios = torch.cat([trial_log_ratios(trajectory, modality) for trajectory in trajectories])
        old_log_probs = log_probs - log_ratios.to(log_probs)[:, None] / log_probs.shape[1]
        scores[modality] = replace(modality_scores, old_factor_log_probs=old_log_probs)
    torch.autograd.grad(micro_batch_loss(scores, micro_batch, plan, Measurements()), head_inputs)
    return {modality: torch.cat([parts[start] for start in sorted(parts)]) for modality, parts in chunks.items()}
