"""Runs a transformers vision tower on one image or tile at a time, so that no other image can change its bits."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import torch
from cachetools import LRUCache
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from mmcot_ds.kernels.memory import aligned, upload
from mmcot_ds.kernels.third_party import deterministic_library_kernels
from mmcot_ds.layers import decoder
from mmcot_ds.layers.vision_attention import install_attention
from mmcot_ds.layers.visual_inputs import InputImage, Patches

# A stage calls one module of a tower. It gets the module's forward, the values of one image or tile, and their grid.
# The last stage returns [1, tokens, hidden] for a tile, and [tokens, levels, hidden] for values with a grid. An earlier
# stage may shorten the first dimension, by a factor that is the same for all images.
Stage = Callable[[Callable[..., Any], Tensor, Tensor | None], Tensor]

_PREPARING_THREADS = 8
_CACHED_BYTES = 2**30  # of a frozen tower's features, in the host's memory, which is pinned if there is a GPU


class VisionTower:
    """A view of the modules that turn an image into embeddings. The policy owns the modules themselves."""

    def __init__(
        self,
        stages: Sequence[tuple[nn.Module, Stage]],
        dummy: Patches,
        dtype: torch.dtype,
        activation_checkpointing: bool,
    ) -> None:
        self._stages = stages
        self._dummy = dummy
        self._dtype = dtype
        self._activation_checkpointing = activation_checkpointing
        # These are the modules that a backend shards. A frozen tower has none.
        self.units = [module for module, _ in stages if any(weight.requires_grad for weight in module.parameters())]
        self._cache = _FeatureCache(_CACHED_BYTES, lambda features: min(features.nbytes, _CACHED_BYTES))
        for module, _ in stages:
            decoder.install(module, _run_stage)
            install_attention(module)

    def __call__(self, images: Sequence[InputImage], device: torch.device) -> tuple[Tensor, ...]:
        """Returns the images' features [tokens, hidden] at each level, or no levels if there is nothing to compute."""
        if not self.units:
            return self._frozen_features(images, device).unbind(1) if images else ()
        if images:
            return self._compute([part for patches in _prepared(images) for part in patches], device).unbind(1)
        if torch.is_grad_enabled():  # Other ranks may have images, and every rank must enter every sharded unit.
            return self._compute([self._dummy], device)[:0].unbind(1)
        return ()

    def _frozen_features(self, images: Sequence[InputImage], device: torch.device) -> Tensor:
        """The rollout, training and a teacher that shares the tower all ask for the same images, so they are cached."""
        features = {image.key: upload(self._cache[image.key], device) for image in images if image.key in self._cache}
        new_images = {image.key: image for image in images if image.key not in features}
        for key, patches in zip(new_images, _prepared(list(new_images.values())), strict=True):
            features[key] = self._compute(patches, device)
            # Only the device reads the features again, so the host need not wait for the copy.
            self._cache[key] = features[key].to("cpu", non_blocking=True)
        return torch.cat([features[image.key] for image in images])

    def _compute(self, patches: Sequence[Patches], device: torch.device) -> Tensor:
        x = upload(torch.cat([part.values for part in patches]), device, self._dtype)
        lengths = [len(part.values) for part in patches]
        grids = [None if part.grid is None else upload(part.grid, device) for part in patches]
        for module, stage in self._stages:
            # A frozen tower runs only on ranks that have new images, so it must bypass the backends' hooks.
            forward = module if module in self.units else module.forward
            x = forward(x, _StageCall(stage, lengths, grids, self._activation_checkpointing))
            total = sum(lengths)
            lengths = [length * len(x) // total for length in lengths]
        return x.flatten(0, 1)[:, None] if patches[0].grid is None else x


def _prepared(images: Sequence[InputImage]) -> Iterator[list[Patches]]:
    """Yields each image's patches. Other threads decode and resize the later images while the tower runs."""
    with ThreadPoolExecutor(_PREPARING_THREADS) as threads:
        yield from threads.map(lambda image: image.patches(), images)


class _FeatureCache(LRUCache[str, Tensor]):
    def __deepcopy__(self, memo: Any) -> Self:
        """Replicas of a policy share its frozen weights, so they share the features of those weights too."""
        return self


@dataclass(frozen=True, eq=False)
class _StageCall:
    stage: Stage
    lengths: list[int]  # of each image or tile within the concatenated input
    grids: list[Tensor | None]
    activation_checkpointing: bool


class _OriginalForward(nn.Module):
    """Calls the forward of a module's class, which bypasses both `_run_stage` and the backends' hooks."""

    def __init__(self, inner: nn.Module, stage: Stage) -> None:
        super().__init__()
        self.inner = inner
        self.stage = stage

    def forward(self, x: Tensor, grid: Tensor | None) -> Tensor:
        return self.stage(type(self.inner).forward.__get__(self.inner), x, grid)


def _run_stage(module: nn.Module, x: Tensor, call: _StageCall) -> Tensor:
    """Runs the module on each image in turn.

    Ranks have different numbers of images but must call a sharded unit equally often, so the loop is inside the call.
    """
    original = _OriginalForward(module, call.stage)
    own_weights = dict(original.named_parameters())
    weights = {name: aligned(weight.to(x.dtype)) for name, weight in own_weights.items()}
    # Swapping the weights in is slow on the host, so inference leaves it out if none had to be converted.
    needs_swap = torch.is_grad_enabled() or any(weights[name] is not weight for name, weight in own_weights.items())

    def run(values: Tensor, grid: Tensor | None) -> Tensor:
        with deterministic_library_kernels(x.device):
            inputs = (values.clone(), grid)
            return functional_call(original, weights, inputs) if needs_swap else original(*inputs)

    inputs = zip(x.split(call.lengths), call.grids, strict=True)
    if call.activation_checkpointing and weights and torch.is_grad_enabled():
        return torch.cat([checkpoint(run, *pair, use_reentrant=False, preserve_rng_state=False) for pair in inputs])
    return torch.cat([run(*pair) for pair in inputs])
