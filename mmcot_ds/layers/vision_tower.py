"""Runs a transformers vision tower so that no other image can change an image's bits.

Library kernels are not batch-invariant, so a tower gets one image or tile at a time. The exception is a frozen tower
that runs on our own batch-invariant GPU kernels, which gets several images in one call.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from cachetools import LRUCache
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from mmcot_ds.core.chunks import chunks_up_to
from mmcot_ds.kernels import ops
from mmcot_ds.kernels.memory import aligned, upload
from mmcot_ds.kernels.self_test import Probe, ProbeBuilder
from mmcot_ds.kernels.third_party import deterministic_library_kernels
from mmcot_ds.layers import decoder
from mmcot_ds.layers.vision_attention import install_attention
from mmcot_ds.layers.visual_inputs import InputImage, Patches

# A stage calls one module of a tower. It gets the module's forward, the values of one image or tile, and their grid.
# The last stage returns [1, tokens, hidden] for a tile, and [tokens, levels, hidden] for values with a grid. An earlier
# stage may shorten the first dimension, by a factor that is the same for all images. The stages of a batch-invariant
# tower may get the concatenated values and grids of several images instead.
Stage = Callable[[Callable[..., Any], Tensor, Tensor | None], Tensor]

_PREPARING_THREADS = 8
_CACHED_BYTES = 2**30  # of a frozen tower's features, in the host's memory, which is pinned if there is a GPU
_PATCHES_IN_A_CALL = 32768  # the limit for images that share a call; a larger image gets a call to itself
# The rows and columns of the self-test's images, in tokens. Together the images have so many patches that the tower
# switches to the kernel for large matrix products, so the self-test covers that kernel too.
_PROBED_GRIDS = ((1, 1), (3, 5), (9, 11), (17, 16), (26, 27))


class VisionTower:
    """A view of the modules that turn an image into embeddings. The policy owns the modules themselves.

    `is_batch_invariant` says that, on a GPU, the stages take the patches and grids of several images in one call, and
    give each image the bits that it would have alone. `dummy` must then hold exactly the patches that become one token.
    """

    def __init__(
        self,
        stages: Sequence[tuple[nn.Module, Stage]],
        dummy: Patches,
        dtype: torch.dtype,
        activation_checkpointing: bool,
        is_batch_invariant: bool = False,
    ) -> None:
        self._stages = stages
        self._dummy = dummy
        self._dtype = dtype
        self._activation_checkpointing = activation_checkpointing
        # These are the modules that a backend shards. A frozen tower has none.
        self.units = [module for module, _ in stages if any(weight.requires_grad for weight in module.parameters())]
        # A trained tower still gets one image at a time, so that activation checkpointing recomputes only one at once.
        self._joins_images = is_batch_invariant and not self.units
        self._cache = _FeatureCache(_CACHED_BYTES, lambda features: min(features.nbytes, _CACHED_BYTES))
        for module, _ in stages:
            decoder.install(module, _run_stage)
            install_attention(module)

    def __call__(self, images: Sequence[InputImage], device: torch.device) -> tuple[Tensor, ...]:
        """Returns the images' features [tokens, hidden] at each level, or no levels if there is nothing to compute."""
        if not self.units:
            return self._frozen_features(images, device).unbind(1) if images else ()
        if images:
            return self._compute([part for parts in self._uploaded(images, device) for part in parts]).unbind(1)
        if torch.is_grad_enabled():  # Other ranks may have images, and every rank must enter every sharded unit.
            return self._compute([self._upload(self._dummy, device)])[:0].unbind(1)
        return ()

    def _frozen_features(self, images: Sequence[InputImage], device: torch.device) -> Tensor:
        """The rollout, training and a teacher that shares the tower all ask for the same images, so they are cached."""
        features = {image.key: upload(self._cache[image.key], device) for image in images if image.key in self._cache}
        new_images = {image.key: image for image in images if image.key not in features}
        for key, computed in zip(new_images, self._features_of_each(list(new_images.values()), device), strict=True):
            features[key] = computed
            # Only the device reads the features again, so the host need not wait for the copy.
            self._cache[key] = computed.to("cpu", non_blocking=True)
        return torch.cat([features[image.key] for image in images])

    def _features_of_each(self, images: Sequence[InputImage], device: torch.device) -> Iterator[Tensor]:
        uploaded = self._uploaded(images, device)
        if not (self._joins_images and ops.fuses(torch.empty(0, device=device))):
            yield from map(self._compute, uploaded)
            return
        patches_in_token = len(self._dummy.values)
        # These towers don't cut an image into tiles, so each image has exactly one part.
        for chunk in chunks_up_to(_PATCHES_IN_A_CALL, (whole for (whole,) in uploaded), lambda part: len(part.values)):
            yield from self._compute_together(chunk).split([len(part.values) // patches_in_token for part in chunk])

    def _uploaded(self, images: Sequence[InputImage], device: torch.device) -> Iterator[list[Patches]]:
        """Yields each image's patches on the device. Other threads decode and resize the later images meanwhile."""

        def prepare(image: InputImage) -> list[Patches]:
            return [Patches(values.to(self._dtype), grid) for values, grid in image.patches()]

        with ThreadPoolExecutor(_PREPARING_THREADS) as threads:
            for parts in threads.map(prepare, images):
                yield [self._upload(part, device) for part in parts]

    def _upload(self, part: Patches, device: torch.device) -> Patches:
        grid = None if part.grid is None else upload(part.grid, device)
        return Patches(upload(part.values, device, self._dtype), grid)

    def _compute_together(self, images: Sequence[Patches]) -> Tensor:
        return self._compute([Patches(*map(torch.cat, zip(*images, strict=True)))])

    def _compute(self, patches: Sequence[Patches]) -> Tensor:
        x = torch.cat([part.values for part in patches])
        lengths = [len(part.values) for part in patches]
        grids = [part.grid for part in patches]
        for module, stage in self._stages:
            # A frozen tower runs only on ranks that have new images, so it must bypass the backends' hooks.
            forward = module if module in self.units else module.forward
            x = forward(x, _StageCall(stage, lengths, grids, self._activation_checkpointing))
            total = sum(lengths)
            lengths = [length * len(x) // total for length in lengths]
        return x.flatten(0, 1)[:, None] if patches[0].grid is None else x

    def probes(self, builder: ProbeBuilder) -> Iterator[Probe]:
        """Yields the self-test that an image has the same features alone as with others, if images share calls."""
        if not (self._joins_images and builder.fuses):
            return
        values, grid = self._upload(self._dummy, builder.device)
        assert grid is not None
        images = []
        for rows, columns in _PROBED_GRIDS:
            pixels = builder.noise(rows * columns * len(values), values.shape[1])
            images.append(Patches(pixels, grid * grid.new_tensor([1, rows, columns])))
        starts = [0, *accumulate(rows * columns for rows, columns in _PROBED_GRIDS)]

        def run(tokens: slice) -> Tensor:
            features = self._compute_together(images[starts.index(tokens.start) : starts.index(tokens.stop)])
            return features.view(torch.uint8)  # Damaged weights may give NaN, which equals itself only as bytes.

        yield Probe("vision tower", run, [slice(*bounds) for bounds in pairwise(starts)], slice(0, starts[-1]))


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
