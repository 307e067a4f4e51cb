"""BAGEL's rules for resizing an image, and the order in which it cuts an image into tokens."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mmcot_ds.config.bagel import LATENT_PIXELS, PATCH_GRID, PATCH_PIXELS, BagelConfig
from mmcot_ds.layers.visual_inputs import Grid, Patches

Size = tuple[int, int]  # height and width, in pixels

_MOST_PIXELS = 1_806_336


def fitted(size: Size, sides: tuple[int, int], stride: int) -> Size:
    """Scales a size to lie within the least and the most side, and rounds each side to a multiple of the stride."""

    def scaled(size: Size, factor: float) -> Size:
        height, width = (max(stride, stride * round(round(side * factor) / stride)) for side in size)
        return height, width

    least, most = sides
    size = scaled(size, max(min(most / max(size), 1), least / min(size)))
    if size[0] * size[1] > _MOST_PIXELS:
        size = scaled(size, _MOST_PIXELS / (size[0] * size[1]))
    return scaled(size, most / max(size)) if max(size) > most else size


def patchify(planes: Tensor, side: int) -> Tensor:
    """Cuts [channels, height, width] into [tokens, side x side x channels], in reading order."""
    squares = planes.unflatten(2, (-1, side)).unflatten(1, (-1, side))
    return squares.permute(1, 3, 2, 4, 0).flatten(2).flatten(0, 1)


def unpatchify(tokens: Tensor, grid: Grid, side: int) -> Tensor:
    """Undoes `patchify`."""
    squares = tokens.reshape(*grid, side, side, -1).permute(4, 0, 2, 1, 3)
    return squares.reshape(-1, grid[0] * side, grid[1] * side)


def table_rows(grid: Grid, table_side: int) -> Tensor:
    """Returns each token's row in a square table of position embeddings, of which the image takes the top left."""
    return (torch.arange(grid[0])[:, None] * table_side + torch.arange(grid[1])).flatten()


def latent_grid(size: Size) -> Grid:
    return size[0] // LATENT_PIXELS, size[1] // LATENT_PIXELS


def resize(image: Image.Image, size: Size) -> Image.Image:
    return image.resize(size[::-1], Image.Resampling.BICUBIC)


def normalised(image: Image.Image) -> Tensor:
    """Returns the pixels as [3, height, width], with values from -1 to 1."""
    return (torch.from_numpy(np.array(image)).permute(2, 0, 1).float() / 255 - 0.5) / 0.5


class Resizer:
    """Resizes as the original does: first by the VAE's rule, and then that result again for the VAE and for the ViT."""

    def __init__(self, config: BagelConfig) -> None:
        self._config = config

    def input_size(self, size: Size) -> Size:
        return fitted(size, self._config.vae_sides, LATENT_PIXELS)

    def vae_size(self, size: Size) -> Size:
        return self.input_size(self.input_size(size))

    def vit_size(self, size: Size) -> Size:
        return fitted(self.input_size(size), self._config.vit_sides, PATCH_PIXELS)

    def patch_grid(self, size: Size) -> Grid:
        height, width = self.vit_size(size)
        return height // PATCH_PIXELS, width // PATCH_PIXELS

    def vae_input(self, image: Image.Image) -> Tensor:
        size = image.height, image.width
        return normalised(resize(resize(image, self.input_size(size)), self.vae_size(size)))

    def vit_input(self, image: Image.Image) -> Patches:
        size = image.height, image.width
        planes = normalised(resize(resize(image, self.input_size(size)), self.vit_size(size)))
        return Patches(patchify(planes, PATCH_PIXELS), table_rows(self.patch_grid(size), PATCH_GRID))
