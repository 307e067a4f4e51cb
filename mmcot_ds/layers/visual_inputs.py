"""The forms in which an image enters a model, where it fills the placeholder tokens that stand for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

Grid = tuple[int, int]  # rows and columns of tokens


class Patches(NamedTuple):
    """The pixel values that a vision tower processes in one call: an image, or one tile of it."""

    values: Tensor
    grid: Tensor | None = None  # the arrangement of the patches, for towers that take images of any size


@dataclass(frozen=True, eq=False)
class InputImage:
    """An image that the model is shown. Its pixels are decoded only when they are asked for."""

    key: str  # a hash of the image's file
    grid: Grid
    codes: Tensor | None  # for a model that reads images as codes, because it has no vision tower
    patches: Callable[[], list[Patches]]
    image: Callable[[], Image.Image]


class Latents(NamedTuple):
    """An image in a VAE's latent space, as the input of a model that generates images by flow matching."""

    values: Callable[[torch.device], Tensor]  # returns [tokens, channels] float32 on that device
    time: float  # 0 for a clean latent, and 1 for pure noise


VisualInput = InputImage | Latents
