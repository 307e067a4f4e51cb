"""How a model takes in the images of a prompt: the tokens that stand for one, and what fills them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

Grid = tuple[int, int]  # rows and columns of tokens


class Patches(NamedTuple):
    """What a vision tower sees at once: an image, or a tile of one."""

    values: Tensor
    grid: Tensor | None = None  # for towers that take any size


@dataclass(frozen=True, eq=False)
class Picture:
    key: str  # a hash of its file
    grid: Grid
    codes: Tensor | None  # for a model without a tower
    patches: Callable[[], list[Patches]]  # for one with a tower
    image: Callable[[], Image.Image]


class Latents(NamedTuple):
    """An image in a VAE's space, as the input of a model that draws by flow matching."""

    values: Callable[[torch.device], Tensor]  # [tokens, channels] float32
    time: float  # 0 if it is clean, and 1 if it is noise


Filler = Picture | Latents  # of placeholders


class Sight(ABC):
    marker: str  # what a chat template writes for an image
    in_template = True  # whether the template takes images as typed parts, or needs the marker as text

    @property
    def bare(self) -> str:
        """An image in a prompt that no template marks up."""
        return self.marker

    @property
    @abstractmethod
    def identity(self) -> Any:
        """As JSON: everything that decides what an image becomes."""

    @abstractmethod
    def expand(self, image: Image.Image) -> tuple[str, Grid]:
        """The text that replaces the marker."""


class TowerSight(Sight):
    def __init__(self, processor: Any, marker: str) -> None:
        self.processor, self.marker = processor, marker

    @property
    def identity(self) -> Any:
        return [self.processor.to_json_string(), self.marker]

    @abstractmethod
    def patches(self, image: Image.Image) -> list[Patches]: ...


class CodeSight(Sight):
    """A model without a tower sees an image as it sees those that it drew."""

    in_template = False

    def __init__(self, begin: str, placeholder: str, end: str, positions: int) -> None:
        self.marker, self._text, self._positions = placeholder, begin + placeholder * positions + end, positions

    @property
    def identity(self) -> Any:
        return self._text

    def expand(self, image: Image.Image) -> tuple[str, Grid]:
        return self._text, (1, self._positions)
