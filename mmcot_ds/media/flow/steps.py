"""The arithmetic of flow matching, for one image at a time. Rollouts and training share it, and so get equal bits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from mmcot_ds.config.bagel import FlowConfig
from mmcot_ds.core.randomness import Address, uniforms
from mmcot_ds.kernels.third_party import deterministic_library_kernels


def shifted(time: float, shift: float) -> float:
    """Moves a time towards noise, and rounds it to float32, in which times are stored."""
    return float(np.float32(shift * time / (1 + (shift - 1) * time)))


def _mean(values: Tensor) -> Tensor:
    with deterministic_library_kernels(values.device):
        return values.mean()


@dataclass(frozen=True)
class FlowStep:
    """One step on the way from noise at time 1 to the image at time 0.

    With `noise` above zero it is Flow-GRPO's stochastic step, whose result is Gaussian around `mean`.
    """

    time: float
    next_time: float
    noise: float = 0.0

    @property
    def _squared_diffusion(self) -> float:
        return self.noise**2 * self.time / (1 - (self.next_time if self.time == 1 else self.time))

    @property
    def variance(self) -> float:
        return self._squared_diffusion * (self.time - self.next_time)

    @property
    def entropy(self) -> float:
        """The entropy of the step's result, for each dimension."""
        return math.log(2 * math.pi * math.e * self.variance) / 2 if self.noise else 0.0

    def mean(self, x: Tensor, velocity: Tensor) -> Tensor:
        """Returns the expected latent after this step, given the latent `x` and the predicted velocity."""
        if self.noise:
            velocity = velocity + (x + velocity * (1 - self.time)) * (self._squared_diffusion / (2 * self.time))
        return x + velocity * (self.next_time - self.time)

    def divergence(self, mean: Tensor, other: Tensor) -> Tensor:
        """Returns the KL between two such steps, averaged over dimensions. Without noise, it is half the MSE."""
        return _mean((mean - other).square()) / (2 * self.variance if self.noise else 2)

    def log_prob(self, mean: Tensor, reached: Tensor) -> Tensor:
        """Returns the log-density of the latent that was reached, averaged over dimensions.

        Without noise it is 0 only at the mean, so that `logprob_gap` still compares rollouts with training.
        """
        return -self.divergence(mean, reached) - (self.entropy - 0.5 if self.noise else 0.0)

    def velocity_error(self, x: Tensor, velocity: Tensor, reached: Tensor) -> Tensor:
        """Returns the flow-matching loss of SFT, for which `reached` is the clean latent."""
        return _mean((velocity - (reached - x) / (self.next_time - self.time)).square())


def trained_window(config: FlowConfig, address: Address) -> range:
    """Draws the numbers of the consecutive flow steps that are stochastic and trained on."""
    within = config.window_within or max(config.window, config.steps // 2)
    first = int(uniforms(1, *address, "window")[0] * (within - config.window + 1))
    return range(first, first + config.window)


def schedule(config: FlowConfig, stochastic: range) -> list[FlowStep]:
    """Returns all the flow steps of one image."""
    times = [shifted(1 - number / config.steps, config.shift) for number in range(config.timesteps)]
    return [
        FlowStep(time, next_time, config.noise if number in stochastic else 0.0)
        for number, (time, next_time) in enumerate(pairwise(times))
    ]


def contexts_at(time: float, config: FlowConfig) -> int:
    """Returns in how many contexts the velocity is computed at this time. More than one means guidance."""
    low, high = (float(np.float32(bound)) for bound in config.guidance_interval)
    return config.contexts if low < time <= high else 1


def guide(velocities: Sequence[Tensor], config: FlowConfig) -> Tensor:
    """Returns the guided velocity.

    `velocities` has the first one, two or three of these: with the whole context, without the text, and without the
    images.
    """
    full, *others = (velocity.to(torch.float32, copy=True) for velocity in velocities)
    if not others:
        return full

    def guide_by_images(velocity: Tensor) -> Tensor:
        return others[1] + (velocity - others[1]) * config.image_guidance if len(others) > 1 else velocity

    def renormalise(velocity: Tensor) -> Tensor:
        with deterministic_library_kernels(velocity.device):
            dims = (0, 1) if config.renorm == "global" else (1,)
            full_norm = torch.linalg.vector_norm(full, dim=dims, keepdim=True)
            guided_norm = torch.linalg.vector_norm(velocity, dim=dims, keepdim=True)
        return velocity * (full_norm / (guided_norm + 1e-8)).clamp(config.renorm_min, 1)

    guided_by_text = others[0] + (full - others[0]) * config.text_guidance
    if config.renorm == "text_channel":
        return guide_by_images(renormalise(guided_by_text))
    return renormalise(guide_by_images(guided_by_text))
