"""Prepares an image of the data as codes."""

from typing import Any

from PIL import Image

from mmcot_ds.layers.visual_inputs import Grid, Patches
from mmcot_ds.media.codes.codec import Codec
from mmcot_ds.media.image_processor import ImageProcessor


class CodeImageProcessor(ImageProcessor):
    """Encodes the images of SFT targets. A model without a vision tower reads the images of prompts this way too."""

    in_template = False
    stored_as = "codes"

    def __init__(self, codec: Codec, tokens: tuple[str, str, str] | None = None) -> None:
        """`tokens` are the opening, placeholder and closing tokens. Only the images of prompts need them."""
        begin, placeholder, end = tokens or ("", "", "")
        self.marker = placeholder
        self.codec_identity = codec.identity
        self._codec = codec
        self._text = begin + placeholder * codec.positions + end
        self._grid = (1, codec.positions) if tokens else (0, 0)

    @property
    def identity(self) -> Any:
        return self._text

    def expand(self, image: Image.Image) -> tuple[str, Grid]:
        return self._text, self._grid

    def patches(self, image: Image.Image) -> list[Patches]:
        return []

    def to_cache(self, image: Image.Image, file: bytes) -> bytes:
        return self._codec.encode(image).numpy().astype("<i4").tobytes()
