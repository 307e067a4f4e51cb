"""How text and images follow one another in a sequence, and which tokens may be sampled where.

A response is text, or text that ends with `begin`, then an image's `placeholder`s and `end`, and so on. The policy
samples `begin` like any token. The placeholders carry the sampled codes; they and `end` are forced.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmcot_ds.config.schema import RolloutConfig
from mmcot_ds.core.trajectory import ImageBlock, Prompt, Trajectory
from mmcot_ds.media.image_processor import Filler, Picture

# The logit of an illegal token. Its probability is exactly 0, and unlike -inf it leaves every divergence finite.
MASKED = -1e30

# The model's input is an int64 matrix with a row for each token. These are its columns.
TOKEN, POSITIONS, PLACE, CODES = 0, slice(1, 4), 4, slice(5, None)  # PLACE is within an image, and -1 outside one


@dataclass(frozen=True)
class Drawing:
    begin: int
    placeholder: int
    end: int
    positions: int
    factors: int
    pad: int  # what guidance blanks a prompt with
    unblanked: tuple[int, ...]  # and the tokens that it leaves

    def block(self, codes: Tensor, log_probs: Tensor, forced: bool = False) -> ImageBlock:
        """`forced` is whether the image was opened for the model rather than by it."""
        tokens = [self.begin] * forced + [self.placeholder] * self.positions + [self.end]
        return ImageBlock(torch.tensor(tokens), codes, log_probs)

    def blanked(self, prompt: Prompt) -> Prompt:
        """The unconditional side of classifier-free guidance."""
        return Prompt(prompt.ids.where(torch.isin(prompt.ids, torch.tensor(self.unblanked)), self.pad))


def _no_gallery(key: str) -> Picture:
    raise KeyError(key)


@dataclass(frozen=True)
class TokenProtocol:
    vocabulary: int  # how many ids may be sampled. Heads are often padded with rows that no token has.
    stop_tokens: frozenset[int]
    forbidden: tuple[int, ...] = ()  # in every state
    drawing: Drawing | None = None
    picture_token: int | None = None  # holds the places of a prompt's images
    grid_positions: bool = False  # whether those get rotary positions by row and column
    gallery: Callable[[str], Picture] = _no_gallery

    @property
    def factors(self) -> int:
        return 0 if self.drawing is None else self.drawing.factors

    @property
    def placeholders(self) -> tuple[int, ...]:
        """The tokens that stand for parts of a prompt's images."""
        return () if self.picture_token is None else (self.picture_token,)

    def longest_response(self, config: RolloutConfig) -> int:
        image = 0 if self.drawing is None else self.drawing.positions + 1
        return config.max_text_tokens + config.max_images * (image + config.max_text_tokens)

    def may_draw(self, trajectory: Trajectory, config: RolloutConfig) -> list[bool]:
        """For each sampled text token, whether an image could have been opened in its place."""
        blocks = trajectory.text_blocks_after_images
        return [drawn < config.max_images for block, drawn in blocks for _ in range(len(block.token_ids))]

    def held_by_pictures(self, rows: Tensor) -> Tensor:
        """Which input rows a vision tower fills."""
        return (rows[:, TOKEN] == self.picture_token) & (rows[:, PLACE] < 0)

    def sees_ahead(self, rows: Tensor) -> Tensor | int:
        """How many later tokens each input row attends to."""
        return 0

    def mask(self, logits: Tensor, may_draw: Tensor) -> Tensor:
        """Text logits with the illegal tokens taken out: the one mask of sampling, training, teacher and reference."""
        if not self.forbidden:
            return logits
        logits = logits.clone()
        for token in self.forbidden:
            logits[:, token].fill_(MASKED)
        if self.drawing is not None:
            logits[:, self.drawing.begin].masked_fill_(~may_draw, MASKED)
        return logits

    def prompt_rows(self, prompt: Prompt) -> tuple[Tensor, Sequence[Filler]]:
        """The input rows, and what is to fill their placeholders."""
        rows, pictures = self._rows(prompt.ids, 0), [self.gallery(key) for key in prompt.images]
        if not pictures or self.picture_token is None:
            return rows, []
        held = (prompt.ids == self.picture_token).nonzero()[:, 0]
        if codes := [picture.codes for picture in pictures if picture.codes is not None]:
            self._write_codes(rows, held, torch.cat(codes))
            return rows, []
        if self.grid_positions:
            for picture, places in zip(pictures, held.split([p.grid[0] * p.grid[1] for p in pictures]), strict=True):
                grid = torch.cartesian_prod(torch.arange(1), *map(torch.arange, picture.grid))
                rows[places, POSITIONS] = rows[places[0], POSITIONS] + grid
                rows[int(places[-1]) + 1 :, POSITIONS] -= len(places) - max(picture.grid)
        return rows, pictures

    def response_rows(self, trajectory: Trajectory, prompt_rows: Tensor) -> Tensor:
        rows = self._rows(trajectory.input_ids[trajectory.prompt_length :], int(prompt_rows[-1, 1]) + 1)
        if trajectory.images:
            positions = trajectory.code_positions - trajectory.prompt_length
            self._write_codes(rows, positions, trajectory.sampled_visual_codes)
        return rows

    def _rows(self, ids: Tensor, first_position: int) -> Tensor:
        rows = torch.zeros(len(ids), CODES.start + self.factors, dtype=torch.int64)
        rows[:, TOKEN], rows[:, PLACE] = ids, -1
        rows[:, POSITIONS] = torch.arange(first_position, first_position + len(ids))[:, None]
        return rows

    def _write_codes(self, rows: Tensor, where: Tensor, codes: Tensor) -> None:
        assert self.drawing is not None
        rows[where, PLACE], rows[where, CODES] = torch.arange(len(where)) % self.drawing.positions, codes
