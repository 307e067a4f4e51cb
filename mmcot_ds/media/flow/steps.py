"""The arithmetic of flow matching, on one image at a time. Rollouts and training share it, and so its bits."""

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
    """Rounded to float32, in which times are stored."""
    return float(np.float32(shift * time / (1 + (shift - 1) * time)))


def _mean(values: Tensor) -> Tensor:
    with deterministic_library_kernels(values.device):
        return values.mean()


@dataclass(frozen=True)
class Step:
    """From noise at time 1 towards the image at time 0. With `noise`, it is Flow-GRPO's stochastic step."""

    time: float
    next_time: float
    noise: float = 0.0

    @property
    def _diffusion(self) -> float:
        """s squared."""
        return self.noise**2 * self.time / (1 - (self.next_time if self.time == 1 else self.time))

    @property
    def variance(self) -> float:
        return self._diffusion * (self.time - self.next_time)

    @property
    def entropy(self) -> float:
        """Of each dimension."""
        return math.log(2 * math.pi * math.e * self.variance) / 2 if self.noise else 0.0

    def mean(self, x: Tensor, velocity: Tensor) -> Tensor:
        if self.noise:
            velocity = velocity + (x + velocity * (1 - self.time)) * (self._diffusion / (2 * self.time))
        return x + velocity * (self.next_time - self.time)

    def divergence(self, mean: Tensor, other: Tensor) -> Tensor:
        """The KL between two such steps, averaged over dimensions. Without noise, half the squared difference."""
        return _mean((mean - other).square()) / (2 * self.variance if self.noise else 2)

    def log_prob(self, mean: Tensor, reached: Tensor) -> Tensor:
        """Averaged over dimensions. Without noise it is 0 only at the mean, which keeps `logprob_gap` a real check."""
        return -self.divergence(mean, reached) - (self.entropy - 0.5 if self.noise else 0.0)

    def velocity_error(self, x: Tensor, velocity: Tensor, reached: Tensor) -> Tensor:
        """The flow loss, where `reached` is the clean latent."""
        return _mean((velocity - (reached - x) / (self.next_time - self.time)).square())


def window(config: FlowConfig, address: Address) -> range:
    """The steps that are trained on."""
    within = config.window_within or max(config.window, config.steps // 2)
    first = int(uniforms(1, *address, "window")[0] * (within - config.window + 1))
    return range(first, first + config.window)


def schedule(config: FlowConfig, stochastic: range) -> list[Step]:
    times = [shifted(1 - number / config.steps, config.shift) for number in range(config.timesteps)]
    return [Step(*pair, config.noise * (number in stochastic)) for number, pair in enumerate(pairwise(times))]


def contexts_at(time: float, config: FlowConfig) -> int:
    low, high = (float(np.float32(bound)) for bound in config.guidance_interval)
    return config.contexts if low < time <= high else 1


def guide(velocities: Sequence[Tensor], config: FlowConfig) -> Tensor:
    """From the velocity with everything, without the text and without the images, as far as those were computed."""
    full, *others = (velocity.to(torch.float32, copy=True) for velocity in velocities)
    if not others:
        return full

    def mix(velocity: Tensor) -> Tensor:
        return others[1] + (velocity - others[1]) * config.image_guidance if len(others) > 1 else velocity

    def renormalise(velocity: Tensor) -> Tensor:
        with deterministic_library_kernels(velocity.device):
            dims = (0, 1) if config.renorm == "global" else (1,)
            wanted, found = (torch.linalg.vector_norm(v, dim=dims, keepdim=True) for v in (full, velocity))
        return velocity * (wanted / (found + 1e-8)).clamp(config.renorm_min, 1)

    by_text = others[0] + (full - others[0]) * config.text_guidance
    return mix(renormalise(by_text)) if config.renorm == "text_channel" else renormalise(mix(by_text))
