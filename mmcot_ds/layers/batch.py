"""The input of one forward pass: the tokens of several sequences, laid out flat and without padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from mmcot_ds.kernels.layout import AttentionLayout
from mmcot_ds.layers.visual_inputs import InputImage, Latents

# A model's input is an int64 matrix with one row for each token. These are its columns.
TOKEN = 0
POSITIONS = slice(1, 4)  # three rotary positions, which are equal except within some models' images
PLACE = 4  # the token's place within an image of codes or latents, or -1 outside one
CODES = slice(5, None)  # one column for each factor of the codes


class KeyStore(Protocol):
    """What a decoder layer needs of the KV cache."""

    def pools(self, layer: int) -> tuple[Tensor, Tensor]:
        """Returns the layer's keys and values."""


@dataclass(frozen=True, eq=False)
class TokenBatch:
    """The input rows of a forward pass, which keys each row attends to, and the images that fill placeholders."""

    rows: Tensor  # [tokens, columns]
    layout: AttentionLayout
    images: Sequence[InputImage] = ()  # for the vision tower, in the order of their rows
    image_rows: Tensor | None = None  # the rows that the vision tower's features replace
    latents: Sequence[Latents] = ()  # in the order of their rows
    # Without a cache, the layout refers to the keys of the batch's own rows.
    cache: KeyStore | None = None
    cache_rows: Tensor | None = None  # [tokens]: where in the cache each row's key is written


@dataclass(frozen=True, eq=False)
class Queries:
    """The rows of a batch whose hidden states go to the text head, and those that go to the image head."""

    text: Tensor
    image: Tensor
    unconditional: Tensor | None = None  # under classifier-free guidance, the partner of each row in `image`
    guidance: float = 1.0
