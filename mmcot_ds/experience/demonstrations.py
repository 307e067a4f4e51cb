"""The source of SFT, which reads each response from the data."""

import torch

from mmcot_ds.core.randomness import Address
from mmcot_ds.core.trajectory import Trajectory
from mmcot_ds.experience.source import Fetched, Source, home_groups
from mmcot_ds.experience.split import Split
from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.rollout.engine import PromptBatch


class Demonstrations(Source):
    """Makes each prompt a group of one trajectory, whose response is the row's completion."""

    def __init__(self, split: Split, context: ProcessContext) -> None:
        self._split = split
        self._context = context

    def fetch(self, update: int, prompts: PromptBatch) -> Fetched:
        groups = [
            [demonstration(self._split, prompts.prompt_indices[group], group, prompts.address, self._context.device)]
            for group in home_groups(prompts, self._context)
        ]
        return Fetched(groups, sampled_here=[])


def demonstration(split: Split, row: int, group: int, address: Address, device: torch.device) -> Trajectory:
    """Returns a row's completion as if it had been sampled. `address` is that of any noise that its images need."""
    prompt = split.packed.prompt(row)
    response = split.packed.prompt(row, "responses")
    images = [split.packed.image(key) for key in response.images]
    return Trajectory(
        prompt_index=row,
        group=group,
        sample=0,
        prompt_ids=prompt.ids,
        blocks=tuple(split.medium.demonstration(response.ids, images, (*address, group), device)),
        stop_reason="eos",
        prompt_images=prompt.images,
    )
