"""The medium of a model that generates images as discrete codes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from mmcot_ds.core.randomness import Address
from mmcot_ds.core.trajectory import Block, ImageBlock, TextBlock, Trajectory
from mmcot_ds.kernels.distribution import Distribution, softmax
from mmcot_ds.kernels.memory import upload
from mmcot_ds.layers.batch import Queries
from mmcot_ds.layers.visual_inputs import InputImage
from mmcot_ds.media.actions import Actions, PackedBatch, ScoringSettings
from mmcot_ds.media.categorical import CategoricalActions, text_actions
from mmcot_ds.media.codes.image_processor import CodeImageProcessor
from mmcot_ds.media.codes.script import respond
from mmcot_ds.media.codes.sequence_format import CodeFormat
from mmcot_ds.media.image_processor import ImageProcessor
from mmcot_ds.media.medium import Medium
from mmcot_ds.media.packing import pack_sequences, text_rows
from mmcot_ds.media.script import ResponseRequest, Script


@dataclass(frozen=True)
class CodeMedium(Medium):
    """Each position of an image is one action, which draws a code for each factor from the image head."""

    format: CodeFormat
    processor: CodeImageProcessor

    description = "generates images with a codec"

    @property
    def identity(self) -> str:
        return self.format.codec.identity

    @property
    def demonstration_processor(self) -> ImageProcessor:
        return self.processor

    @property
    def image_positions(self) -> int:
        return self.format.codec.positions

    def respond(self, request: ResponseRequest) -> Script:
        return respond(request, self.format)

    def pack(self, trajectories: Sequence[Trajectory], settings: ScoringSettings, device: torch.device) -> PackedBatch:
        """Under guidance, each response with an image is packed a second time, after the unconditional prompt."""
        guidance = settings.rollout.guidance
        sequences = list(trajectories)
        if guidance != 1:
            with_images = [trajectory for trajectory in trajectories if trajectory.images]
            sequences += [trajectory.after(self.format.unconditional(trajectory.prompt)) for trajectory in with_images]
        tokens, tables = pack_sequences(sequences, self.format, device)
        text = upload(text_rows(trajectories, tables[: len(trajectories)]), device)
        pairs = zip(sequences, tables, strict=True)
        code_rows = [table[sequence.code_positions - 1] for sequence, table in pairs if sequence.images]
        # Without any image, the batch's first row stands in, so that the image head still runs on this rank.
        image = upload(torch.cat(code_rows or [torch.tensor([0])]), device)
        if guidance == 1:
            queries = Queries(text, image)
        else:
            conditional, unconditional = image.chunk(2) if code_rows else (image, image)
            queries = Queries(text, conditional, unconditional, guidance)
        actions: dict[str, Actions] = {
            "text": text_actions(trajectories, self.format, settings, device),
            "image": self._code_actions(trajectories, settings, device),
        }
        return PackedBatch(tokens, queries, actions)

    def _code_actions(
        self, trajectories: Sequence[Trajectory], settings: ScoringSettings, device: torch.device
    ) -> CategoricalActions:
        images = [image for trajectory in trajectories for image in trajectory.images]
        factors = self.format.factors
        dummy = torch.zeros(1, factors)

        def distribution(logits: Tensor, rows: slice, temperature: float) -> Distribution:
            return softmax(logits.reshape(len(logits) * factors, -1), logits.shape[1] // factors, temperature)

        return CategoricalActions(
            lengths=[trajectory.actions["image"] for trajectory in trajectories],
            chosen=upload(torch.cat([image.codes for image in images] or [dummy.long()]), device),
            old_log_probs=upload(torch.cat([image.old_factor_log_probs for image in images] or [dummy]), device),
            temperature=settings.rollout.image_temperature,
            opd=settings.opd,
            clip_range=(settings.grpo.image_clip_low, settings.grpo.image_clip_high),
            distribution=distribution,
        )

    def to_image(self, block: Block) -> Image.Image:
        assert isinstance(block, ImageBlock)
        return self.format.codec.decode(block.codes)

    def demonstration(
        self, ids: Tensor, images: Sequence[InputImage], address: Address, device: torch.device
    ) -> list[Block]:
        blocks: list[Block] = []
        for image in images:
            assert image.codes is not None
            text_length = int((ids == self.format.begin).nonzero()[0]) + 1
            blocks.append(TextBlock(ids[:text_length], torch.zeros(text_length)))
            blocks.append(self.format.block(image.codes, torch.zeros(image.codes.shape)))
            ids = ids[text_length + len(blocks[-1].token_ids) :]
        return [*blocks, TextBlock(ids, torch.zeros(len(ids)))]
