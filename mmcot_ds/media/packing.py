"""Packs sequences into one flat batch. Each distinct prompt appears once, and so does an opening that all share.

A prompt's last token is packed with each response rather than with the shared prompt. Every sampled token is then
predicted from a row of its own sequence, so the first one needs no special case in training or in decoding.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmcot_ds.core.trajectory import Trajectory
from mmcot_ds.kernels.layout import AttentionLayout
from mmcot_ds.kernels.memory import upload
from mmcot_ds.layers.batch import TOKEN, TokenBatch
from mmcot_ds.layers.visual_inputs import InputImage, Latents, VisualInput
from mmcot_ds.media.observations import including, lay_out_response, stored_images
from mmcot_ds.media.sequence_format import SequenceFormat


class Span(NamedTuple):
    """Consecutive input rows of one sequence. `table` lists the keys that they attend to, and ends with their own."""

    rows: Tensor
    table: Tensor
    visual_inputs: Sequence[VisualInput] = ()

    @property
    def own_keys(self) -> Tensor:
        return self.table[len(self.table) - len(self.rows) :]


def token_batch(spans: Sequence[Span], sequence_format: SequenceFormat, device: torch.device) -> TokenBatch:
    """Joins spans into the input of one forward pass."""
    rows = torch.cat([span.rows for span in spans])
    visual_inputs = [visual for span in spans for visual in span.visual_inputs]
    images = [visual for visual in visual_inputs if isinstance(visual, InputImage)]
    latents = [visual for visual in visual_inputs if isinstance(visual, Latents)]
    image_rows = upload(sequence_format.filled_by_tower(rows).nonzero()[:, 0], device) if images else None
    tables = [span.table for span in spans]
    lengths = [len(span.rows) for span in spans]
    layout = AttentionLayout.causal(tables, lengths, device, sequence_format.lookahead(rows))
    return TokenBatch(upload(rows, device), layout, images, image_rows, latents)


class Packer:
    """Collects the spans of a batch without a KV cache, whose tables therefore refer to the batch's own rows."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._row_count = 0

    def append(self, rows: Tensor, prefix: Tensor, visual_inputs: Sequence[VisualInput] = ()) -> Tensor:
        """Adds rows that follow the tokens in the table `prefix`, and returns that table extended by them."""
        table = torch.cat([prefix, torch.arange(self._row_count, self._row_count + len(rows))])
        if len(rows):
            self.spans.append(Span(rows, table, visual_inputs))
            self._row_count += len(rows)
        return table


def pack_sequences(
    trajectories: Sequence[Trajectory], sequence_format: SequenceFormat, device: torch.device
) -> tuple[TokenBatch, list[Tensor]]:
    """Returns the batch, and for each trajectory a table of the batch's row for each of its tokens but the last."""
    sequence_format = including(sequence_format, stored_images(trajectories, sequence_format))
    distinct = {trajectory.prompt.key: trajectory.prompt for trajectory in trajectories}
    prompts = {key: sequence_format.prompt_rows(prompt) for key, prompt in distinct.items()}
    opening = _shared_opening([rows for rows, _ in prompts.values()], sequence_format.image_token)
    packer = Packer()
    opening_table = packer.append(opening, torch.arange(0))
    prompt_tables = {}
    tables = []
    for trajectory in trajectories:
        key = trajectory.prompt.key
        prompt_rows, visual_inputs = prompts[key]
        if key not in prompt_tables:
            prompt_tables[key] = packer.append(prompt_rows[len(opening) : -1], opening_table, visual_inputs)
        response_rows, observed_inputs = lay_out_response(trajectory, prompt_rows, sequence_format)
        rows = torch.cat([prompt_rows[-1:], response_rows[:-1]])
        tables.append(packer.append(rows, prompt_tables[key], observed_inputs))
    return token_batch(packer.spans, sequence_format, device), tables


def text_rows(trajectories: Sequence[Trajectory], tables: Sequence[Tensor]) -> Tensor:
    """Returns the rows of the batch that predict the sampled text tokens, in the order of the trajectories."""
    pairs = zip(trajectories, tables, strict=True)
    return torch.cat([table[trajectory.text_positions - 1] for trajectory, table in pairs])


def _shared_opening(prompts: Sequence[Tensor], image_token: int | None) -> Tensor:
    """Returns the first rows that all prompts have in common, such as those of a system prompt.

    The opening ends before the first image, because equal placeholders may stand for different images.
    """
    shortest = min(map(len, prompts)) - 1
    tokens = torch.stack([rows[:shortest, TOKEN] for rows in prompts])
    is_shared = (tokens == tokens[0]).all(0)
    if image_token is not None:
        is_shared &= tokens[0] != image_token
    return prompts[0][: int(is_shared.cumprod(0).sum())]
