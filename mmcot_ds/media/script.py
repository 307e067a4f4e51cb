"""The course of one response, as a generator: it asks for a block at a time, and is sent what was drawn."""

from collections.abc import Container, Generator, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmcot_ds.config.schema import RolloutConfig
from mmcot_ds.core.randomness import Address, uniforms
from mmcot_ds.core.trajectory import Block, ImageBlock, StopReason, TextBlock
from mmcot_ds.media.sequence_format import Drawing, TokenProtocol
from mmcot_ds.models.bagel.sequence_format import Branch

DRAWN = -1  # in place of a token or a code: the one that the step before drew, which need not have left the device


class Feed(NamedTuple):
    """The input of one decode step."""

    token: int
    noise: Sequence[float] = ()  # for what the token predicts: one number for text, or one for each factor
    may_draw: bool = False
    place: int = -1  # within an image, where the token carries codes
    codes: Sequence[int] = ()
    due: int = -1  # the token to take in place of a drawn one, as under `rollout.force_caps`


class Draws(NamedTuple):
    """A row for each step. It draws from both heads, so that sequences in any state share a batch."""

    tokens: Tensor
    log_probs: Tensor
    codes: Tensor  # [steps, factors]
    code_log_probs: Tensor


class Decode(NamedTuple):
    """Asks for a step for each feed, up to the first that draws one of `ends`. The reply is their draws."""

    feeds: Iterator[Feed]
    ends: Container[int] = ()


class Extend(NamedTuple):
    """Asks for rows to be added to the sequence at once."""

    branch: Branch


class Denoise(NamedTuple):
    """Asks for the velocity of each branch's noised block. The sequence stays as it is."""

    branches: list[Branch]


Request = Decode | Extend | Denoise
Script = Generator[Request, Any, tuple[list[Block], StopReason]]


def respond(
    token: int, protocol: TokenProtocol, config: RolloutConfig, address: Address, imposed: Sequence[Tensor] = ()
) -> Script:
    """`token` is the prompt's last. `imposed` codes replace those that are drawn, for the image ablation."""
    drawing, limit = protocol.drawing, config.max_text_tokens
    noise = uniforms(limit * (config.max_images + 1), *address, "text").tolist()
    ends = set() if config.force_caps else protocol.stop_tokens | ({drawing.begin} if drawing else set())
    blocks: list[Block] = []
    for images in range(config.max_images + 1):
        if forced := config.image_first and not images:
            yield Decode(iter([Feed(token)]))
        else:
            may_draw, due = images < config.max_images, -1
            if config.force_caps:
                due = drawing.begin if drawing and may_draw else min(protocol.stop_tokens, default=-1)
            draws = yield Decode(text_feeds(token, noise[images * limit : (images + 1) * limit], may_draw, due), ends)
            blocks.append(TextBlock(draws.tokens, draws.log_probs))
            token = int(draws.tokens[-1])
            if drawing is None or token != drawing.begin:
                break
        assert drawing is not None
        given = imposed[images % len(imposed)].tolist() if imposed else None
        blocks.append((yield from _draw(drawing, (*address, "image", images), forced, given)))
        token = drawing.end
    return blocks, "eos" if token in protocol.stop_tokens else "length"


def text_feeds(token: int, noise: Sequence[float], may_draw: bool, due: int) -> Iterator[Feed]:
    """`token` is fed first, and `due` is for the last step."""
    for number, uniform in enumerate(noise, 1):
        yield Feed(token if number == 1 else DRAWN, [uniform], may_draw, due=due if number == len(noise) else -1)


def _draw(
    drawing: Drawing, address: Address, forced: bool, given: list[list[int]] | None
) -> Generator[Decode, Draws, ImageBlock]:
    """The last position is fed too, for what follows the image."""
    noise = uniforms(drawing.positions * drawing.factors, *address).reshape(drawing.positions, -1).tolist()
    fed = given or [[DRAWN] * drawing.factors] * drawing.positions
    rest = (Feed(drawing.placeholder, each, False, place, fed[place]) for place, each in enumerate([*noise[1:], ()]))
    draws = yield Decode(chain([Feed(drawing.begin, noise[0])], rest))
    codes = draws.codes[:-1].clone() if given is None else torch.tensor(given)
    return drawing.block(codes, draws.code_log_probs[:-1].clone(), forced)
