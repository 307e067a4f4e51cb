"""The path of a latent from noise to an image: sampled with the model, or made up for a demonstration."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmcot_ds.config.bagel import FlowConfig
from mmcot_ds.core.randomness import Address, normals
from mmcot_ds.core.trajectory import FlowBlock
from mmcot_ds.kernels.memory import upload
from mmcot_ds.layers.visual_inputs import Latents
from mmcot_ds.media.flow import steps
from mmcot_ds.media.script import Branch, Denoise, ResponseRequest


class FlowPath(NamedTuple):
    """The trained flow steps of one image, and the latent that the whole path ends at."""

    times: Tensor
    states: Tensor
    old_log_probs: Tensor
    latent: Tensor

    def block(self, token_ids: Tensor, pixels: Tensor, context_latent: Tensor) -> FlowBlock:
        return FlowBlock(token_ids=token_ids, pixels=pixels, context_latent=context_latent, **self._asdict())


def image_address(request: ResponseRequest, number: int) -> Address:
    """Returns the address of the noise of one of the response's images."""
    return (*request.address, "image", number)


def sample_path(
    request: ResponseRequest, number: int, shape: tuple[int, int], branches: Callable[[Latents, int], list[Branch]]
) -> Generator[Denoise, Any, FlowPath]:
    """Denoises the response's image `number`. `branches` places a noised latent in the first so many contexts."""
    config = request.config.flow
    address = image_address(request, number)
    # The window's address leaves out the sample. A group thus shares it, and its advantages compare like with like.
    window = steps.trained_window(config, (*request.address[:-1], number))
    schedule = steps.schedule(config, window)
    x = upload(normals(shape, *address, "start"), request.device)
    states = []
    log_probs = []
    for index, step in enumerate(schedule):
        velocities = yield Denoise(branches(Latents(x.to, step.time), steps.contexts_at(step.time, config)))
        if index == window.start:
            states.append(x)
        x = mean = step.mean(x, steps.guide(velocities, config))
        if step.noise:
            x = mean + upload(normals(x.shape, *address, index), request.device) * step.variance**0.5
        if index in window:
            states.append(x)
            log_probs.append(step.log_prob(mean, x))
    if not x.isfinite().all():
        raise FloatingPointError("The model's velocities are not finite: its weights are damaged or have diverged.")
    times = torch.tensor([schedule[window.start].time, *(schedule[index].next_time for index in window)])
    return FlowPath(times, torch.stack(states).cpu(), torch.stack(log_probs).cpu(), x.cpu())


def demonstrated_path(clean: Tensor, config: FlowConfig, address: Address) -> FlowPath:
    """Returns one flow step, from a noised latent at a random time straight to the clean latent."""
    time = steps.shifted(normals((1,), *address, "time").sigmoid().item(), config.sft_shift)
    noised = clean * (1 - time) + normals(clean.shape, *address, "start") * time
    return FlowPath(torch.tensor([time, 0.0]), torch.stack([noised, clean]), torch.zeros(1), clean)
