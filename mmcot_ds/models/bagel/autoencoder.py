"""The VAE. It never trains, computes in float32, and sees one image at a time, so no batch can change its bits."""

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
from mmcot_ds.media.image_processor import Grid
from mmcot_ds.models.bagel import weights
from mmcot_ds.models.bagel.network import holder
from mmcot_ds.models.bagel.pixels import cut, joined

_LEVELS, _CHANNELS, _PATCH, _GROUPS = 4, 16, 2, 32
_SCALE, _SHIFT = 0.3611, 0.1159


def _norm(channels: int) -> nn.Module:
    return nn.GroupNorm(_GROUPS, channels, 1e-6)


def _conv(into: int, out: int) -> nn.Module:
    return nn.Conv2d(into, out, 3, padding=1)


class _Residual(nn.Module):
    def __init__(self, into: int, out: int) -> None:
        super().__init__()
        self.norm1, self.conv1, self.norm2, self.conv2 = _norm(into), _conv(into, out), _norm(out), _conv(out, out)
        self.nin_shortcut = nn.Identity() if into == out else nn.Conv2d(into, out, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.nin_shortcut(x) + self.conv2(F.silu(self.norm2(self.conv1(F.silu(self.norm1(x))))))


class _Middle(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.block_1, self.block_2 = _Residual(width, width), _Residual(width, width)
        self.attn_1 = holder(norm=_norm(width), **{n: nn.Conv2d(width, width, 1) for n in ("q", "k", "v", "proj_out")})

    def forward(self, x: Tensor) -> Tensor:
        x, attention = self.block_1(x), self.attn_1
        normed = attention.norm(x)
        q, k, v = (getattr(attention, name)(normed).flatten(2).mT[None].contiguous() for name in "qkv")
        return self.block_2(x + attention.proj_out(F.scaled_dot_product_attention(q, k, v)[0].mT.reshape(x.shape)))


def _blocks(into: int, out: int, count: int) -> nn.Module:
    return nn.Sequential(*(_Residual(out if number else into, out) for number in range(count)))


def empty_autoencoder(widths: Sequence[int], depth: int) -> Any:
    """`widths` are the channels of each level, and `depth` is the residual blocks in each of the encoder's."""
    with torch.device("meta"):
        down, up, last = nn.ModuleList(), nn.ModuleList(), _LEVELS - 1
        for level, width in enumerate(widths):
            halving = {"downsample": holder(conv=nn.Conv2d(width, width, 3, stride=2))} if level < last else {}
            doubling = {"upsample": holder(conv=_conv(width, width))} if level else {}
            down.append(holder(block=_blocks(widths[max(level - 1, 0)], width, depth), **halving))
            up.append(holder(block=_blocks(widths[min(level + 1, last)], width, depth + 1), **doubling))
        fine, coarse = widths[0], widths[last]
        encoder = {"conv_in": _conv(3, fine), "norm_out": _norm(coarse), "conv_out": _conv(coarse, 2 * _CHANNELS)}
        decoder = {"conv_in": _conv(_CHANNELS, coarse), "norm_out": _norm(fine), "conv_out": _conv(fine, 3)}
        return holder(
            encoder=holder(down=down, mid=_Middle(coarse), **encoder),
            decoder=holder(up=up, mid=_Middle(coarse), **decoder),
        )


class Autoencoder:
    def __init__(self, path: Path, setting: str) -> None:
        """The file has no config, so the sizes are read off its tensors."""
        self._path, self._setting = path, setting
        self._placed: dict[torch.device, Any] = {}
        shapes = weights.stored_shapes(path, setting)
        blocks = [int(found[1]) for name in shapes if (found := re.match(r"encoder\.down\.0\.block\.(\d+)\.", name))]
        rows = [(shapes.get(f"encoder.down.{level}.block.0.conv1.weight") or [0])[0] for level in range(_LEVELS)]
        self._sizes = [max(_GROUPS, count - count % _GROUPS) for count in rows], max(1, len(set(blocks)))
        weights.check_fits(empty_autoencoder(*self._sizes), path, setting)

    @cached_property
    def identity(self) -> str:
        with self._path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @torch.no_grad()
    def encode(self, planes: Tensor, noise: Address | None, device: torch.device) -> Tensor:
        """[3, height, width] -> [tokens, 64] on the CPU. Without `noise`, the posterior's mean."""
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
            return cut((latent - _SHIFT) * _SCALE, _PATCH).cpu().contiguous()

    @torch.no_grad()
    def decode(self, latent: Tensor, grid: Grid, device: torch.device) -> Tensor:
        """[tokens, 64] -> [3, height, width], about from -1 to 1."""
        decoder = self._on(device).decoder
        with deterministic_library_kernels(device):
            x = decoder.mid(
                decoder.conv_in(joined(latent.to(device), grid, _PATCH).contiguous()[None] / _SCALE + _SHIFT)
            )
            for level in reversed(decoder.up):
                x = level.block(x)
                if hasattr(level, "upsample"):
                    x = level.upsample.conv(F.interpolate(x, scale_factor=2))
            return decoder.conv_out(F.silu(decoder.norm_out(x)))[0]

    def pixels(self, latent: Tensor, grid: Grid, device: torch.device) -> Tensor:
        """[height, width, 3] uint8 on the CPU."""
        levels = (self.decode(latent, grid, device) * 0.5 + 0.5).clamp(0, 1) * 255
        return levels.permute(1, 2, 0).to("cpu", torch.uint8).contiguous()

    def _on(self, device: torch.device) -> Any:
        if device not in self._placed:
            module = weights.fill(empty_autoencoder(*self._sizes), self._path, self._setting).requires_grad_(False)
            for parameter in module.parameters():  # copied, since a mapped file's tensors are not aligned
                parameter.data = parameter.data.to(device, torch.float32, copy=True)
            self._placed[device] = module
        return self._placed[device]
