"""BAGEL's VAE, whose design and weight names are those of the autoencoder of FLUX, by Black Forest Labs.

It is never trained. It computes in float32 and on one image at a time, so that no batch can change its bits.
"""

import hashlib
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmcot_ds.core.randomness import Address, normals
from mmcot_ds.kernels.third_party import deterministic_library_kernels
from mmcot_ds.layers.visual_inputs import Grid
from mmcot_ds.models.bagel import weights
from mmcot_ds.models.bagel.network import container
from mmcot_ds.models.bagel.pixels import patchify, unpatchify

_LEVELS = 4  # of resolution, each half as fine as the one before
_CHANNELS = 16  # of a latent
_PATCH = 2  # A latent token is a square of this many latent pixels on a side.
_GROUPS = 32  # of the group norms
_SCALE = 0.3611
_SHIFT = 0.1159


def _norm(channels: int) -> nn.Module:
    return nn.GroupNorm(_GROUPS, channels, 1e-6)


def _conv(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1)


class _Residual(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.norm1 = _norm(in_channels)
        self.conv1 = _conv(in_channels, out_channels)
        self.norm2 = _norm(out_channels)
        self.conv2 = _conv(out_channels, out_channels)
        self.nin_shortcut = nn.Identity() if in_channels == out_channels else nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.nin_shortcut(x) + self.conv2(F.silu(self.norm2(self.conv1(F.silu(self.norm1(x))))))


class _Middle(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.block_1 = _Residual(width, width)
        self.block_2 = _Residual(width, width)
        projections = {name: nn.Conv2d(width, width, 1) for name in ("q", "k", "v", "proj_out")}
        self.attn_1 = container(norm=_norm(width), **projections)

    def forward(self, x: Tensor) -> Tensor:
        x = self.block_1(x)
        attention = self.attn_1
        normed = attention.norm(x)
        q, k, v = (getattr(attention, name)(normed).flatten(2).mT[None].contiguous() for name in "qkv")
        return self.block_2(x + attention.proj_out(F.scaled_dot_product_attention(q, k, v)[0].mT.reshape(x.shape)))


def _blocks(in_channels: int, out_channels: int, count: int) -> nn.Module:
    return nn.Sequential(*(_Residual(out_channels if number else in_channels, out_channels) for number in range(count)))


def empty_autoencoder(widths: Sequence[int], depth: int) -> Any:
    """Returns the VAE with shapes but no values, given the channels of each level and the encoder's blocks in each."""
    with torch.device("meta"):
        down = nn.ModuleList()
        up = nn.ModuleList()
        last = _LEVELS - 1
        for level, width in enumerate(widths):
            halving = {"downsample": container(conv=nn.Conv2d(width, width, 3, stride=2))} if level < last else {}
            doubling = {"upsample": container(conv=_conv(width, width))} if level else {}
            down.append(container(block=_blocks(widths[max(level - 1, 0)], width, depth), **halving))
            up.append(container(block=_blocks(widths[min(level + 1, last)], width, depth + 1), **doubling))
        fine = widths[0]
        coarse = widths[last]
        encoder = {"conv_in": _conv(3, fine), "norm_out": _norm(coarse), "conv_out": _conv(coarse, 2 * _CHANNELS)}
        decoder = {"conv_in": _conv(_CHANNELS, coarse), "norm_out": _norm(fine), "conv_out": _conv(fine, 3)}
        return container(
            encoder=container(down=down, mid=_Middle(coarse), **encoder),
            decoder=container(up=up, mid=_Middle(coarse), **decoder),
        )


def _infer_sizes(shapes: dict[str, list[int]]) -> tuple[list[int], int]:
    """Reads the widths and the depth off the tensors, since the file comes without a config.

    The result can always be built, so that `check_fits` can go on to say what is wrong with a damaged file.
    """
    blocks = {int(match[1]) for name in shapes if (match := re.match(r"encoder\.down\.0\.block\.(\d+)\.", name))}
    widths = [(shapes.get(f"encoder.down.{level}.block.0.conv1.weight") or [0])[0] for level in range(_LEVELS)]
    return [max(_GROUPS, width - width % _GROUPS) for width in widths], max(1, len(blocks))


class Autoencoder:
    """Encodes and decodes images. The weights are checked at once, and loaded on first use."""

    def __init__(self, path: Path, setting: str) -> None:
        self._path = path
        self._setting = setting
        self._placed: dict[torch.device, Any] = {}
        self._sizes = _infer_sizes(weights.stored_shapes(path, setting))
        weights.check_fits(empty_autoencoder(*self._sizes), path, setting)

    @cached_property
    def identity(self) -> str:
        with self._path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @torch.no_grad()
    def encode(self, planes: Tensor, noise: Address | None, device: torch.device) -> Tensor:
        """Turns [3, height, width] into [tokens, 64] on the CPU. Without `noise`, that is the posterior's mean."""
        encoder = self._on(device).encoder
        with deterministic_library_kernels(device):
            x = encoder.conv_in(planes.to(device).contiguous()[None])
            for level in encoder.down:
                x = level.block(x)
                if hasattr(level, "downsample"):
                    x = level.downsample.conv(F.pad(x, (0, 1, 0, 1)))
            latent, log_variance = encoder.conv_out(F.silu(encoder.norm_out(encoder.mid(x))))[0].chunk(2)
            if noise is not None:
                latent = latent + (log_variance / 2).exp() * normals(latent.shape, *noise).to(device)
            return patchify((latent - _SHIFT) * _SCALE, _PATCH).cpu().contiguous()

    @torch.no_grad()
    def decode(self, latent: Tensor, grid: Grid, device: torch.device) -> Tensor:
        """Turns [tokens, 64] into [3, height, width], with values from about -1 to 1."""
        decoder = self._on(device).decoder
        with deterministic_library_kernels(device):
            x = unpatchify(latent.to(device), grid, _PATCH).contiguous()[None] / _SCALE + _SHIFT
            x = decoder.mid(decoder.conv_in(x))
            for level in reversed(decoder.up):
                x = level.block(x)
                if hasattr(level, "upsample"):
                    x = level.upsample.conv(F.interpolate(x, scale_factor=2))
            return decoder.conv_out(F.silu(decoder.norm_out(x)))[0]

    def pixels(self, latent: Tensor, grid: Grid, device: torch.device) -> Tensor:
        """Returns the decoded image as [height, width, 3] uint8 on the CPU."""
        levels = (self.decode(latent, grid, device) * 0.5 + 0.5).clamp(0, 1) * 255
        return levels.permute(1, 2, 0).to("cpu", torch.uint8).contiguous()

    def _on(self, device: torch.device) -> Any:
        if device not in self._placed:
            module = weights.fill(empty_autoencoder(*self._sizes), self._path, self._setting).requires_grad_(False)
            # The weights are copied even on a CPU, because the tensors of a mapped file are not aligned.
            for parameter in module.parameters():
                parameter.data = parameter.data.to(device, torch.float32, copy=True)
            self._placed[device] = module
        return self._placed[device]
