"""The attention of transformers' vision towers, with bits that repeat in the backward pass too."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from mmcot_ds.kernels import ops
from mmcot_ds.kernels.layout import AttentionLayout, AttentionOptions

# A tower hands all windows of an image to one call, with their boundaries, only if this name contains "flash".
# Otherwise it makes a call for each window and block, which for Qwen2.5-VL is thousands for one image.
_NAME = "mmcot_ds_flash"

# The blocks of a tower pass the same tensor of boundaries. Reading it waits for the device, so that is done once.
_layouts = WeakIdKeyDictionary()


def install_attention(tower: nn.Module) -> None:
    """Makes every part of a tower use the attention of this module."""
    from transformers import AttentionInterface

    AttentionInterface.register(_NAME, _attention)
    for part in tower.modules():
        config = getattr(part, "config", None)
        if config is not None:
            config._attn_implementation = _NAME


def _attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, cu_seq_lens_q: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    """Attends within each window, and maps [tiles, heads, patches, dim] to [tiles, patches, heads, dim].

    `cu_seq_lens_q` has the boundaries of the windows. Without it, each tile is one window.
    """
    tiles, heads, patches, dim = q.shape
    scale = options.get("scaling")
    if scale is not None and math.isclose(scale, dim**-0.5):
        scale = None  # Both kernels then use their own value for it, which may differ in the last bit.
    if not ops.fuses(q):
        lengths = [patches] if cu_seq_lens_q is None else cu_seq_lens_q.diff().tolist()
        windows = zip(*(x.split(lengths, dim=2) for x in (q, k, v)), strict=True)
        attend = partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=k.shape[1] != heads)
        return torch.cat([attend(*window).transpose(1, 2) for window in windows], dim=1), None
    # On a GPU, the backward pass of torch's attention adds in no fixed order, so we use our own kernel.
    layout = AttentionLayout.full([patches] * tiles, q.device) if cu_seq_lens_q is None else layout_of(cu_seq_lens_q)
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    return ops.attention(q, k, v, layout, AttentionOptions(scale=scale)).unflatten(0, (tiles, patches)), None


def layout_of(boundaries: Tensor) -> AttentionLayout:
    """Returns the layout of windows with these boundaries, in each of which every patch attends to every other."""
    if boundaries not in _layouts:
        _layouts[boundaries] = AttentionLayout.full(boundaries.diff().tolist(), boundaries.device)
    return _layouts[boundaries]
