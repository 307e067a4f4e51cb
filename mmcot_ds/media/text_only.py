"""The medium of a model that writes text and generates no images."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from mmcot_ds.core.randomness import Address, uniforms
from mmcot_ds.core.trajectory import Block, TextBlock, Trajectory
from mmcot_ds.kernels.memory import upload
from mmcot_ds.layers.batch import Queries
from mmcot_ds.layers.visual_inputs import InputImage
from mmcot_ds.media.actions import PackedBatch, ScoringSettings
from mmcot_ds.media.categorical import text_actions
from mmcot_ds.media.medium import Medium
from mmcot_ds.media.packing import pack_sequences, text_rows
from mmcot_ds.media.script import NO_TOKEN, Decode, ResponseRequest, Script, text_inputs


@dataclass(frozen=True)
class TextOnly(Medium):
    """Every turn is one block of text. Prompts may still hold images."""

    description = "generates no images"

    @property
    def identity(self) -> str | None:
        return None

    def respond(self, request: ResponseRequest) -> Script:
        config = request.config
        stop_tokens = self.format.stop_tokens
        noise = uniforms(config.max_text_tokens, *request.text_address).tolist()
        forced_last = min(stop_tokens, default=NO_TOKEN) if config.force_caps else NO_TOKEN
        inputs = text_inputs(request.last_token, noise, may_open_image=False, forced_last=forced_last)
        stop_strings = self.format.stop_strings(config)
        draws = yield Decode(inputs, () if config.force_caps else stop_tokens, stop_strings)
        ended = int(draws.tokens[-1]) in stop_tokens or stop_strings.found
        return [TextBlock(draws.tokens, draws.log_probs)], "eos" if ended else "length"

    def pack(self, trajectories: Sequence[Trajectory], settings: ScoringSettings, device: torch.device) -> PackedBatch:
        tokens, tables = pack_sequences(trajectories, self.format, device)
        rows = upload(text_rows(trajectories, tables), device)
        actions = text_actions(trajectories, self.format, settings, device)
        return PackedBatch(tokens, Queries(rows, rows[:0]), {"text": actions})

    def to_image(self, block: Block) -> Image.Image:
        raise TypeError(f"A model that writes only text can't have generated a block of the kind '{block.kind}'.")

    def demonstration(
        self, ids: Tensor, images: Sequence[InputImage], address: Address, device: torch.device
    ) -> list[Block]:
        return [TextBlock(ids, torch.zeros(len(ids)))]
