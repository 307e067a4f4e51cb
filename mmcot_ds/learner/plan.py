"""Optimizer steps, with their counts and micro-batches. They follow from the logical batch, never from the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import groupby, pairwise

from mmcot_ds.config.schema import TrainerConfig
from mmcot_ds.models.policy import Use
from mmcot_ds.objectives.components import Component, denominator
from mmcot_ds.objectives.outcome import Outcome

MicroBatch = list[Outcome]


@dataclass(frozen=True)
class StepPlan:
    denominators: dict[str, int]  # for each component
    micro_batches: list[MicroBatch]  # the costliest first, so that those of one round take about equally long
    uses: frozenset[Use]  # what the step really holds, on any rank

    def dealt_to(self, rank: int, world_size: int) -> list[MicroBatch]:
        """One for each round. It is empty where the rank has nothing to do but join the collectives."""
        padding: list[MicroBatch] = [[] for _ in range(-len(self.micro_batches) % world_size)]
        return (self.micro_batches + padding)[rank::world_size]


def plan_steps(outcomes: Sequence[Outcome], components: Sequence[Component], config: TrainerConfig) -> list[StepPlan]:
    """One pass over the batch, cut in logical order into steps of equally many samples."""
    cuts = [len(outcomes) * step // config.steps_per_batch for step in range(config.steps_per_batch + 1)]
    return [plan_step(outcomes[start:end], components, config.microbatch_tokens) for start, end in pairwise(cuts)]


def plan_step(outcomes: Sequence[Outcome], components: Sequence[Component], budget: int) -> StepPlan:
    denominators = {component.name: denominator(component, components, outcomes) for component in components}
    trained = [outcome for outcome in outcomes if any(component.count(outcome) for component in components)]
    held: dict[Use, bool] = {
        "prompt_images": any(outcome.prompt_images for outcome in trained),
        "drawn_images": any(outcome.drawn_images for outcome in trained),
        "text": any(c.count(outcome) for c in components if c.modality == "text" for outcome in trained),
        "image": any(c.count(outcome) for c in components if c.modality == "image" for outcome in trained),
    }
    return StepPlan(denominators, split(trained, budget), frozenset(use for use, found in held.items() if found))


def tokens(outcomes: Sequence[Outcome]) -> int:
    """The rows that packing these makes: each prompt once."""
    prefixes = {outcome.group: outcome.prompt_length - 1 for outcome in outcomes}
    return sum(prefixes.values()) + sum(outcome.cost for outcome in outcomes)


def split(outcomes: Sequence[Outcome], budget: int) -> list[MicroBatch]:
    """Cuts groups into pieces within the budget, and packs the pieces first-fit, the largest first.

    A trajectory that exceeds the budget by itself gets a micro-batch of its own.
    """
    pieces: list[MicroBatch] = []
    for _, group in groupby(outcomes, key=lambda outcome: outcome.group):
        room = 0
        for outcome in group:
            if outcome.cost > room:
                pieces.append([])
                room = budget - (outcome.prompt_length - 1)
            pieces[-1].append(outcome)
            room -= outcome.cost
    return sorted(_first_fit(pieces, budget), key=tokens, reverse=True)


def _first_fit(pieces: list[MicroBatch], budget: int) -> list[MicroBatch]:
    """Pieces only get smaller, so a batch that has room for one has room for the next, until it is added to."""
    batches: list[MicroBatch] = []
    roomy: list[tuple[int, int]] = []  # a heap of (index, load)
    others: list[tuple[int, int]] = []  # a heap of (load, index)
    for piece in sorted(pieces, key=tokens, reverse=True):
        size = tokens(piece)
        while others and others[0][0] + size <= budget:
            load, index = heappop(others)
            heappush(roomy, (index, load))
        index, load = heappop(roomy) if roomy else (len(batches), 0)
        if index == len(batches):
            batches.append([])
        batches[index] += piece
        heappush(others, (load + size, index))
    return batches
