"""Lays BAGEL's trajectories out as one batch, with a noised block for each trained step in each of its contexts."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from mmcot_ds.core.trajectory import Trajectory
from mmcot_ds.media.flow.steps import Step, contexts_at
from mmcot_ds.media.image_processor import Latents
from mmcot_ds.media.packing import Packer, Queries, TokenBatch, token_batch
from mmcot_ds.models.bagel.network import LATENT_WIDTH
from mmcot_ds.models.bagel.pixels import latent_grid
from mmcot_ds.models.bagel.sequence_format import FlowProtocol, size_of


class Transition(NamedTuple):
    step: Step
    state: Tensor
    reached: Tensor
    contexts: int  # each has a query for every token of the state


def pack_flows(
    trajectories: Sequence[Trajectory], protocol: FlowProtocol, sampled: bool, device: torch.device
) -> tuple[TokenBatch, Queries, list[Transition]]:
    """Demonstrations, which are not `sampled`, have no guidance. Rows stand in where a head would have none."""
    packer, flow, nothing = Packer(), protocol.rollout.flow, torch.arange(0)
    prompts, text, latents, transitions = {}, [], [], []
    for t in trajectories:
        if t.prompt.key not in prompts:
            rows, fillers = protocol.prompt_rows(t.prompt)
            prompts[t.prompt.key] = rows, packer.append(rows[:-1], nothing, fillers)
        prompt_rows, prefix = prompts[t.prompt.key]
        layout = protocol.lay_out(t.prompt, prompt_rows, t.blocks)
        table = packer.append(layout.rows[len(prefix) : -1], prefix, layout.fillers)
        text.append(table[t.text_positions - 1])
        for block, site in zip(t.flows, layout.sites, strict=False):
            grid = latent_grid(size_of(block))
            for times, (state, reached) in zip(
                pairwise(block.times.tolist()), pairwise(block.states.to(device)), strict=True
            ):
                count, noised = contexts_at(times[0], flow) if sampled else 1, Latents(state.to, times[0])
                transitions.append(Transition(Step(times[0], times[1], flow.noise * sampled), state, reached, count))
                for branch in protocol.branches(t.prompt, layout.rows, site, grid, noised, count):
                    latents.append(
                        packer.append(branch.rows, table[: branch.start], branch.fillers)[-1 - len(state) : -1]
                    )
    if not latents:
        blank = Latents(torch.zeros(1, LATENT_WIDTH).to, 0.0)
        latents.append(packer.append(protocol.noised_rows((1, 1)), nothing, [blank])[1:2])
    predicting = torch.cat(text)
    queries = Queries((predicting if len(predicting) else torch.tensor([0])).to(device), torch.cat(latents).to(device))
    return token_batch(packer.runs, protocol, device), queries, transitions
