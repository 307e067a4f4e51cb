"""Runs transformers' vision towers on one image, or one tile, at a time, so that no batch can change its bits."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from mmcot_ds.kernels import ops
from mmcot_ds.kernels.layout import AttentionLayout
from mmcot_ds.kernels.memory import aligned
from mmcot_ds.kernels.third_party import deterministic_library_kernels
from mmcot_ds.layers import decoder
from mmcot_ds.media.image_processor import Patches, Picture
from mmcot_ds.models.spec import Family, Stage

_ATTENTION = "mmcot_ds"
_REMEMBERED_BYTES = 2**30  # of a frozen tower's features, on the CPU


class Tower:
    """A view of some of a policy's modules."""

    def __init__(self, policy: nn.Module, family: Family, config: Any, dtype: torch.dtype, recompute: bool) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(_ATTENTION, _attention)
        self._stages = [(policy.get_submodule(path), stage) for path, stage in family.tower.items()]
        self._dummy, self._dtype, self._recompute = family.dummy_patches(config), dtype, recompute
        self._trained = any(p.requires_grad for module, _ in self._stages for p in module.parameters())
        self._memory = _Memory()
        for module, _ in self._stages:
            decoder.install(module, _run_stage)
            for part in module.modules():
                if (settings := getattr(part, "config", None)) is not None:
                    settings._attn_implementation = _ATTENTION

    @property
    def units(self) -> list[nn.Module]:
        return [module for module, _ in self._stages] if self._trained else []

    def __call__(self, pictures: Sequence[Picture], device: torch.device) -> tuple[Tensor, ...]:
        """The pictures' features [tokens, hidden] at each level, or no levels if there is nothing to compute."""
        if not self._trained:
            features = [self._remembered(picture, device) for picture in pictures]
            return torch.cat(features).unbind(1) if features else ()
        if pictures:
            return self._compute([part for picture in pictures for part in picture.patches()], device).unbind(1)
        return self._compute([self._dummy], device)[:0].unbind(1) if torch.is_grad_enabled() else ()

    def _remembered(self, picture: Picture, device: torch.device) -> Tensor:
        """Rollout, training and a teacher that shares the weights all ask for the same picture."""
        memory = self._memory
        if picture.key not in memory:
            memory[picture.key] = self._compute(picture.patches(), device).cpu()
        memory.move_to_end(picture.key)
        while len(memory) > 1 and sum(features.nbytes for features in memory.values()) > _REMEMBERED_BYTES:
            memory.popitem(last=False)
        return memory[picture.key].to(device)

    def _compute(self, patches: Sequence[Patches], device: torch.device) -> Tensor:
        x = torch.cat([part.values for part in patches]).to(device, self._dtype)
        pieces = [(len(part.values), None if part.grid is None else part.grid.to(device)) for part in patches]
        for module, stage in self._stages:
            # A frozen tower runs only where there are new images, so the backends' hooks must not see it.
            x = (module if self._trained else module.forward)(x, _Call(stage, pieces, self._recompute))
        return x.flatten(0, 1)[:, None] if patches[0].grid is None else x


class _Memory(OrderedDict[str, Tensor]):
    def __deepcopy__(self, memo: Any) -> Self:
        return self  # replicas share the frozen weights, and so what those make of a picture


@dataclass(frozen=True, eq=False)
class _Call:
    stage: Stage
    pieces: list[tuple[int, Tensor | None]]  # the length of each, and its grid
    recompute: bool


class _Unhooked(nn.Module):
    """Calls a module's own forward, past ours and past the hooks of the backends."""

    def __init__(self, inner: nn.Module, stage: Stage) -> None:
        super().__init__()
        self.inner, self.stage = inner, stage

    def forward(self, x: Tensor, grid: Tensor | None) -> Tensor:
        return self.stage(type(self.inner).forward.__get__(self.inner), x, grid)


def _run_stage(module: nn.Module, x: Tensor, call: _Call) -> Tensor:
    """The loop is inside the unit's one call, since ranks have different numbers of images."""
    unhooked = _Unhooked(module, call.stage)
    weights = {name: aligned(weight.to(x.dtype)) for name, weight in unhooked.named_parameters()}

    def run(piece: Tensor, grid: Tensor | None) -> Tensor:
        with deterministic_library_kernels(x.device):
            return functional_call(unhooked, weights, (piece.clone(), grid))

    pieces = zip(x.split([length for length, _ in call.pieces]), (grid for _, grid in call.pieces), strict=True)
    if call.recompute and weights and torch.is_grad_enabled():
        return torch.cat([checkpoint(run, *piece, use_reentrant=False, preserve_rng_state=False) for piece in pieces])
    return torch.cat([run(*piece) for piece in pieces])


def _attention(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    """[1, heads, patches, dim] -> [1, patches, heads, dim], where every patch sees every other."""
    if not q.is_cuda:
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).contiguous(), None
    # On a GPU, the backward pass of torch's attention adds in no fixed order.
    layout = AttentionLayout.full(q.shape[2], q.device)
    return ops.attention(q[0].transpose(0, 1), k[0].transpose(0, 1), v[0].transpose(0, 1), layout)[None], None
