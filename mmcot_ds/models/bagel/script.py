"""The course of one of BAGEL's responses: text, an image by flow matching, that image as context, and so on."""

from collections.abc import Generator
from typing import Any

import torch
from PIL import Image

from mmcot_ds.core.randomness import Address, normals, uniforms
from mmcot_ds.core.trajectory import Block, FlowBlock, Prompt, TextBlock
from mmcot_ds.media.flow import steps as flow
from mmcot_ds.media.image_processor import Latents
from mmcot_ds.media.script import Decode, Denoise, Draws, Extend, Script, text_feeds
from mmcot_ds.models.bagel.network import LATENT_WIDTH
from mmcot_ds.models.bagel.pixels import latent_grid
from mmcot_ds.models.bagel.sequence_format import Branch, FlowProtocol, Layout


def respond(prompt: Prompt, protocol: FlowProtocol, address: Address, device: torch.device) -> Script:
    """`address` ends with the sample's place in its group."""
    config, prompt_rows = protocol.rollout, protocol.prompt_rows(prompt)[0]
    blocks: list[Block] = []
    for number in range(config.max_images + 1):
        if number or not config.image_first:
            text, ended, asks = yield from _write(protocol, number, address)
            blocks.append(text)
            if not asks:
                return blocks, "eos" if ended else "length"
        before = protocol.lay_out(prompt, prompt_rows, blocks)
        blocks.append((yield from _draw(prompt, before, protocol, number, address, device)))
        if not protocol.feeds_back(number):
            break
        after, opener = protocol.lay_out(prompt, prompt_rows, blocks), before.sites[-1].opener
        yield Extend(Branch(opener, after.rows[opener:-1], after.fillers[len(before.fillers) :]))
    return blocks, "eos"


def _write(
    protocol: FlowProtocol, drawn: int, address: Address
) -> Generator[Decode, Draws, tuple[TextBlock, bool, bool]]:
    """A text block, whether it ended by itself, and whether an image is to follow."""
    config, tokens = protocol.rollout, protocol.tokens
    *noise, last_noise = uniforms(config.max_text_tokens + 1, *address, "text", drawn).tolist()
    due, ends = (tokens.im_end, ()) if config.force_caps else (-1, (tokens.im_end,))
    ids, log_probs, *_ = yield Decode(text_feeds(tokens.im_start, noise, False, due), ends)
    ended = int(ids[-1]) == tokens.im_end
    asks = ended and drawn < config.max_images
    if asks and config.flow.ask == "marker" and not config.force_caps:
        asks = config.flow.marker in protocol.spell(ids.tolist())
    if asks:  # the image sees `im_end`, so that is fed even where nothing is to be decided
        due = tokens.vision_start if config.force_caps else -1
        decision = yield Decode(text_feeds(tokens.im_end, [last_noise], True, due))
        if protocol.decides(drawn):
            ids, log_probs = torch.cat([ids, decision.tokens]), torch.cat([log_probs, decision.log_probs])
            asks = int(decision.tokens) == tokens.vision_start
    return TextBlock(ids, log_probs), ended, asks


def _draw(
    prompt: Prompt, layout: Layout, protocol: FlowProtocol, number: int, address: Address, device: torch.device
) -> Generator[Denoise, Any, FlowBlock]:
    config, size = protocol.rollout.flow, protocol.drawing_size(prompt)
    # A group shares its window, so that its advantages compare like with like.
    grid, window, address = latent_grid(size), flow.window(config, (*address[:-1], number)), (*address, "image", number)
    x, steps = normals((grid[0] * grid[1], LATENT_WIDTH), *address, "start").to(device), flow.schedule(config, window)
    states, log_probs = [], []
    for index, step in enumerate(steps):
        noised, count = Latents(x.to, step.time), flow.contexts_at(step.time, config)
        velocities = yield Denoise(protocol.branches(prompt, layout.rows, layout.sites[-1], grid, noised, count))
        states += [x] if index == window.start else []
        x = mean = step.mean(x, flow.guide(velocities, config))
        if step.noise:
            x = mean + normals(x.shape, *address, index).to(device) * step.variance**0.5
        if index in window:
            states.append(x)
            log_probs.append(step.log_prob(mean, x))
    if not x.isfinite().all():
        raise FloatingPointError("The model's velocities are not finite: its weights are damaged or have diverged.")
    pixels = protocol.autoencoder.pixels(x, grid, device)
    return FlowBlock(
        token_ids=torch.tensor(protocol.forced_ids(size, number), dtype=torch.int64),
        times=torch.tensor([steps[window.start].time, *(steps[index].next_time for index in window)]),
        states=torch.stack(states).cpu(),
        old_log_probs=torch.stack(log_probs).cpu(),
        latent=x.cpu(),
        pixels=pixels,
        context_latent=protocol.context_latent(Image.fromarray(pixels.numpy()), number, address, device),
    )
