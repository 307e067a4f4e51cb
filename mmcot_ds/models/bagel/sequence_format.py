"""How BAGEL's blocks follow one another, where they stand, and what each sees.

A text block is `im_start`, text, `im_end`. An image is a VAE block and then a ViT block, each between `vision_start`
and `vision_end`; all of such a block stands at one position and sees all of itself. A noised block branches off the
sequence, and nothing later sees it.

A prompt ends with the token that opens the response. An image's `vision_start`, its opener, belongs to the block
before it if the model sampled it, and the `im_start` after an image belongs to the image.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from mmcot_ds.config.bagel import LATENT_GRID, LATENT_PIXELS, PATCH_GRID, PATCH_PIXELS, BagelConfig
from mmcot_ds.config.schema import RolloutConfig
from mmcot_ds.core.randomness import Address
from mmcot_ds.core.trajectory import Block, FlowBlock, Prompt, Trajectory
from mmcot_ds.media.image_processor import Filler, Grid, Latents, Picture
from mmcot_ds.media.sequence_format import MASKED, PLACE, POSITIONS, TOKEN, TokenProtocol
from mmcot_ds.models.bagel.autoencoder import Autoencoder
from mmcot_ds.models.bagel.network import LATENT_WIDTH
from mmcot_ds.models.bagel.pixels import Resizer, Size, latent_grid, places

# Columns after the usual ones, which decoding leaves out. PLACE is a latent's row in its table, and PATCH a patch's.
PATCH, AHEAD = 5, 6
_REMEMBERED_LATENTS = 256  # of prompts' images, at up to 1 MiB each


class Tokens(NamedTuple):
    im_start: int
    im_end: int
    vision_start: int
    vision_end: int
    latent: int  # these two only hold places, and are never embedded as such
    patch: int


class Site(NamedTuple):
    """Where an image is drawn, as the number of tokens in its context."""

    opener: int
    without_text: int


class Branch(NamedTuple):
    """Rows that follow the first `start` tokens of a sequence. They end with a noised block, or extend the sequence."""

    start: int
    rows: Tensor
    fillers: Sequence[Filler]


class Layout(NamedTuple):
    rows: Tensor
    fillers: list[Filler]  # the response's
    sites: list[Site]  # of each image that was drawn, and last, of one that would be drawn next


def image_of(block: FlowBlock) -> Image.Image:
    return Image.fromarray(block.pixels.numpy())


def size_of(block: FlowBlock) -> Size:
    return block.pixels.shape[0], block.pixels.shape[1]


@dataclass(frozen=True, kw_only=True)
class FlowProtocol(TokenProtocol):
    tokens: Tokens
    model: BagelConfig
    rollout: RolloutConfig
    autoencoder: Autoencoder
    spell: Callable[[list[int]], str]
    remembered: dict[str, Tensor] = field(default_factory=dict)

    @property
    def resizer(self) -> Resizer:
        return Resizer(self.model)

    @property
    def placeholders(self) -> tuple[int, ...]:
        return self.tokens.latent, self.tokens.patch

    def decides(self, drawn: int) -> bool:
        """Whether one more token is sampled after `im_end`, to open an image or end the response."""
        return self.rollout.flow.ask == "token" and drawn < self.rollout.max_images

    def feeds_back(self, number: int) -> bool:
        return not (self.rollout.flow.end_on_image and number + 1 == self.rollout.max_images)

    def may_draw(self, trajectory: Trajectory, config: RolloutConfig) -> list[bool]:
        flags = []
        for block, drawn in trajectory.text_blocks_after_images:
            ended = trajectory.valid or block is not trajectory.blocks[-1]
            flags += [False] * (len(block.token_ids) - 1) + [ended and self.decides(drawn)]
        return flags

    def mask(self, logits: Tensor, may_draw: Tensor) -> Tensor:
        """Only a token that can follow a block may decide, so that none becomes part of the answer's text."""
        if not self.decides(0):
            return logits
        masked = logits.masked_fill(may_draw[:, None], MASKED)
        for token in (self.tokens.vision_start, self.tokens.im_start, self.tokens.im_end):
            masked[:, token] = logits[:, token]
        return masked

    def held_by_pictures(self, rows: Tensor) -> Tensor:
        return rows[:, PATCH] >= 0

    def sees_ahead(self, rows: Tensor) -> Tensor:
        return rows[:, AHEAD]

    def drawing_size(self, prompt: Prompt) -> Size:
        flow = self.rollout.flow
        if flow.height is not None and flow.width is not None:
            return flow.height, flow.width
        most = self.model.vae_sides[1]
        return self.resizer.input_size(self.gallery(prompt.images[-1]).grid) if prompt.images else (most, most)

    @property
    def most_latents(self) -> int:
        """In a noised block."""
        rows, columns = latent_grid(self.drawing_size(Prompt(torch.empty(0))))
        return rows * columns

    def longest_response(self, config: RolloutConfig) -> int:
        image = self.most_latents + (self.model.vit_sides[1] // PATCH_PIXELS) ** 2 + 4
        if config.flow.height is not None:
            image = len(self.image_ids(self.drawing_size(Prompt(torch.empty(0)))))
        return config.max_text_tokens + config.max_images * (image + 2 + config.max_text_tokens)

    def image_ids(self, size: Size) -> list[int]:
        """Where only text is wanted, an image is its ViT block alone."""
        tokens, (height, width), (rows, columns) = (
            self.tokens,
            self.resizer.vae_size(size),
            self.resizer.patch_grid(size),
        )
        latents = [tokens.vision_start, *[tokens.latent] * (height * width // LATENT_PIXELS**2), tokens.vision_end]
        patches = [tokens.vision_start, *[tokens.patch] * (rows * columns), tokens.vision_end]
        return latents + patches if self.rollout.max_images else patches

    def forced_ids(self, size: Size, number: int) -> list[int]:
        """The `token_ids` of a response's image."""
        opened = self.decides(number) or (self.rollout.image_first and not number)
        ids = [*self.image_ids(size), self.tokens.im_start] if self.feeds_back(number) else [self.tokens.vision_start]
        return ids[opened:]

    def encode(self, planes: Tensor, address: Address, device: torch.device) -> Tensor:
        return self.autoencoder.encode(planes, (*address, "vae") if self.model.sample_latents else None, device)

    def context_latent(self, image: Image.Image, number: int, address: Address, device: torch.device) -> Tensor:
        if not self.feeds_back(number):
            return torch.empty(0, LATENT_WIDTH)
        return self.encode(self.resizer.vae_input(image), address, device)

    def prompt_rows(self, prompt: Prompt) -> tuple[Tensor, list[Filler]]:
        rows, fillers = self._text_rows(prompt.ids), []
        openers = (prompt.ids == self.tokens.vision_start).nonzero()[:, 0].tolist()
        for key, opener in zip(prompt.images, openers[:: 2 if self.rollout.max_images else 1], strict=False):
            picture = self.gallery(key)
            fillers += self._mark_image(rows, opener, picture, partial(self._prompt_latent, picture))
        return _positioned(rows, 0), fillers

    def lay_out(self, prompt: Prompt, prompt_rows: Tensor, blocks: Sequence[Block]) -> Layout:
        """Prompt and response."""
        rows = torch.cat([prompt_rows, *(self._text_rows(block.token_ids) for block in blocks)])
        fillers: list[Filler] = []
        sites, end, without_text = [], len(prompt_rows), self._before_last_text(prompt)
        for block in blocks:
            end += len(block.token_ids)
            if isinstance(block, FlowBlock):
                fed_back = len(block.context_latent) > 0
                sites.append(Site(end - 1 - fed_back * len(self.image_ids(size_of(block))), without_text))
                if fed_back:
                    fillers += self._mark_image(rows, sites[-1].opener, self._picture(block), block.context_latent.to)
                without_text = end - 1
        opened = not blocks or self.decides(len(sites))
        return Layout(_positioned(rows, 0), fillers, [*sites, Site(end - opened, without_text)])

    def branches(
        self, prompt: Prompt, rows: Tensor, site: Site, grid: Grid, latents: Latents, count: int
    ) -> list[Branch]:
        """A noised block in the first `count` of three contexts: everything, no last text, and the prompt's text."""
        nothing, noised = rows[:0], self.noised_rows(grid)
        contexts = [(site.opener, nothing), (site.without_text, nothing), (len(prompt.ids) - 1, nothing)]
        if prompt.images and count == 3:
            ids, of_images = prompt.ids[:-1], torch.tensor(self.tokens[2:])
            contexts[2] = 0, self._text_rows(ids[~torch.isin(ids, of_images)])
        return [
            Branch(
                start, _positioned(torch.cat([text, noised]), int(rows[start - 1, 1]) + 1 if start else 0), [latents]
            )
            for start, text in contexts[:count]
        ]

    def noised_rows(self, grid: Grid) -> Tensor:
        tokens = self.tokens
        rows = self._text_rows(torch.tensor([tokens.vision_start, *[0] * (grid[0] * grid[1]), tokens.vision_end]))
        _mark_block(rows, 0, PLACE, places(grid, LATENT_GRID))
        return rows

    def _text_rows(self, ids: Tensor) -> Tensor:
        rows = torch.zeros(len(ids), AHEAD + 1, dtype=torch.int64)
        rows[:, TOKEN], rows[:, PLACE], rows[:, PATCH] = ids, -1, -1
        return rows

    def _mark_image(
        self, rows: Tensor, opener: int, picture: Picture, latent: Callable[[torch.device], Tensor]
    ) -> list[Filler]:
        fillers: list[Filler] = [picture]
        if self.rollout.max_images:
            grid = latent_grid(self.resizer.vae_size(picture.grid))
            opener = _mark_block(rows, opener, PLACE, places(grid, LATENT_GRID))
            fillers.append(Latents(latent, 0.0))
        _mark_block(rows, opener, PATCH, places(self.resizer.patch_grid(picture.grid), PATCH_GRID))
        return fillers

    def _before_last_text(self, prompt: Prompt) -> int:
        ids = prompt.ids[:-1]
        ends_with_text = len(ids) > 0 and ids[-1] == self.tokens.im_end
        return int((ids == self.tokens.im_start).nonzero()[-1]) if ends_with_text else len(ids)

    def _picture(self, block: FlowBlock) -> Picture:
        key = f"drawn-{size_of(block)}-{hashlib.sha256(block.pixels.numpy().tobytes()).hexdigest()}"
        return Picture(
            key, size_of(block), None, lambda: [self.resizer.vit_input(image_of(block))], partial(image_of, block)
        )

    def _prompt_latent(self, picture: Picture, device: torch.device) -> Tensor:
        """Its noise is addressed by the file, so a prompt's latent is the same wherever and whenever it is needed."""
        if (latent := self.remembered.pop(picture.key, None)) is None:
            latent = self.encode(self.resizer.vae_input(picture.image()), (picture.key,), device)
        self.remembered[picture.key] = latent
        if len(self.remembered) > _REMEMBERED_LATENTS:
            del self.remembered[next(iter(self.remembered))]
        return latent.to(device)


def _mark_block(rows: Tensor, opener: int, column: int, table_rows: Tensor) -> int:
    """Returns where the block ends."""
    end = opener + len(table_rows) + 2
    rows[opener + 1 : end - 1, column], rows[opener + 1 : end - 1, TOKEN] = table_rows, 0
    rows[opener:end, AHEAD] = torch.arange(end - opener).flip(0)
    return end


def _positioned(rows: Tensor, first: int) -> Tensor:
    """The position advances after each row that ends a block, and a text token is a block of its own."""
    advances = (rows[:, AHEAD] == 0).long()
    rows[:, POSITIONS] = (first + advances.cumsum(0) - advances)[:, None]
    return rows
