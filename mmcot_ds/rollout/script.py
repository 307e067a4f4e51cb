"""The course of one response, as a generator: it yields what to feed the model next, and is sent what was drawn."""

import math
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmcot_ds.config.schema import RolloutConfig
from mmcot_ds.models.bagel.protocol import Branch
from mmcot_ds.models.protocol import Drawing, TokenProtocol
from mmcot_ds.randomness import Address, uniforms
from mmcot_ds.trajectory import Block, ImageBlock, StopReason, TextBlock


class Feed(NamedTuple):
    token: int
    noise: Sequence[float] = ()  # for what the token predicts: one number for text, or one for each factor
    may_draw: bool = False
    place: int = -1  # within an image, where the token carries codes
    codes: Sequence[int] = ()
    due: int = -1  # under `rollout.force_caps`, the token to take in place of a drawn one


class Draw(NamedTuple):
    """Every step draws from both heads, so that sequences in any state share a batch. Each takes what it is due."""

    token: int
    log_prob: float
    codes: list[int]
    code_log_probs: list[float]


class Extend(NamedTuple):
    """Asks for rows to be added to the sequence at once."""

    branch: Branch


class Denoise(NamedTuple):
    """Asks for the velocity of each branch's noised block. The sequence stays as it is."""

    branches: list[Branch]


Request = Feed | Extend | Denoise
Script = Generator[Request, Any, tuple[list[Block], StopReason]]


def respond(
    token: int, protocol: TokenProtocol, config: RolloutConfig, address: Address, imposed: Sequence[Tensor] = ()
) -> Script:
    """`token` is the prompt's last. `imposed` codes replace those that are drawn, for the image ablation."""
    drawing, limit = protocol.drawing, config.max_text_tokens
    noise = uniforms(limit * (config.max_images + 1), *address, "text").tolist()
    blocks: list[Block] = []
    for images in range(config.max_images + 1):
        if forced := config.image_first and not images:
            yield Feed(token)
        else:
            tokens: list[int] = []
            log_probs: list[float] = []
            for uniform in noise[images * limit : (images + 1) * limit]:
                may_draw, due = images < config.max_images, -1
                if config.force_caps and len(tokens) == limit - 1:
                    due = drawing.begin if drawing and may_draw else min(protocol.stop_tokens, default=-1)
                token, log_prob, *_ = yield Feed(token, [uniform], may_draw, due=due)
                tokens.append(token)
                log_probs.append(finite(log_prob))
                ends = token in protocol.stop_tokens or (drawing is not None and token == drawing.begin)
                if ends and not config.force_caps:
                    break
            blocks.append(TextBlock(torch.tensor(tokens), torch.tensor(log_probs, dtype=torch.float32)))
            if drawing is None or token != drawing.begin:
                break
        assert drawing is not None
        given = imposed[images % len(imposed)].tolist() if imposed else None
        blocks.append((yield from _draw(drawing, (*address, "image", images), forced, given)))
        token = drawing.end
    return blocks, "eos" if token in protocol.stop_tokens else "length"


def _draw(
    drawing: Drawing, address: Address, forced: bool, given: list[list[int]] | None
) -> Generator[Feed, Draw, ImageBlock]:
    noise = uniforms(drawing.positions * drawing.factors, *address).reshape(drawing.positions, -1).tolist()
    feed, codes, log_probs = Feed(drawing.begin), [], []
    for place in range(drawing.positions):
        draw = yield feed._replace(noise=noise[place])
        codes.append(draw.codes if given is None else given[place])
        log_probs.append([finite(value) for value in draw.code_log_probs])
        feed = Feed(drawing.placeholder, place=place, codes=codes[-1])
    yield feed
    return drawing.block(torch.tensor(codes), torch.tensor(log_probs, dtype=torch.float32), forced)


def finite(log_prob: float) -> float:
    if not math.isfinite(log_prob):
        raise FloatingPointError("The model's logits are not finite: its weights are damaged or have diverged.")
    return log_prob
