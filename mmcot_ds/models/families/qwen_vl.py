"""The Qwen-VL models, which are vision-language models that keep an image's shape and position its tokens on a grid."""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from mmcot_ds.config.model import ModelConfig, VisionConfig
from mmcot_ds.core.boxes import BoxConvention, PatchResize
from mmcot_ds.layers.qwen_tower import install_fused_parts
from mmcot_ds.layers.vision_tower import VisionTower
from mmcot_ds.layers.visual_inputs import Grid, Patches
from mmcot_ds.media.image_processor import ImageProcessor, TransformersImageProcessor
from mmcot_ds.models.files import ModelFiles
from mmcot_ds.models.info import ModelInfo
from mmcot_ds.models.vision_language import VisionLanguageSpec

_LONGEST_ASPECT_RATIO = 200  # transformers' processor refuses a narrower image


class _GridProcessor(TransformersImageProcessor):
    def __init__(self, processor: Any, start: str, marker: str, end: str, boxes_in_pixels: bool) -> None:
        super().__init__(processor, marker)
        self._delimited_marker = start + marker + end
        self._token_side = processor.patch_size * processor.merge_size
        self._resize = PatchResize(self._token_side, processor.size["shortest_edge"], processor.size["longest_edge"])
        if boxes_in_pixels:
            self.boxes = BoxConvention(scale=None, resize=self._resize if processor.do_resize else None)

    @property
    def marker_without_template(self) -> str:
        return self._delimited_marker

    def expand(self, image: Image.Image) -> tuple[str, Grid]:
        """The grid follows from the image's size, so its pixels need not be resized and cut into patches yet."""
        token_side = self._token_side
        width, height = image.size
        if self.processor.do_resize:
            if max(image.size) > _LONGEST_ASPECT_RATIO * min(image.size):
                raise ValueError(f"its aspect ratio must not be more than {_LONGEST_ASPECT_RATIO}")
            width, height = self._resize(image.size)
        elif height % token_side or width % token_side:
            raise ValueError(f"it doesn't resize images, so each side must be a multiple of {token_side} pixels")
        rows = height // token_side
        columns = width // token_side
        return self.marker * (rows * columns), (rows, columns)

    def patches(self, image: Image.Image) -> list[Patches]:
        output = self.processor([image], return_tensors="pt", input_data_format="channels_last")
        return [Patches(output["pixel_values"], output["image_grid_thw"])]


def _encode_image(forward: Callable[..., Any], patches: Tensor, grid: Tensor | None) -> Tensor:
    """The tower's one stage. Qwen3-VL's DeepStack features become further levels."""
    output = forward(patches, grid_thw=grid, return_dict=True)
    return torch.stack([output.pooler_output, *(getattr(output, "deepstack_features", None) or ())], dim=1)


class _GridSpec(VisionLanguageSpec):
    """Describes what all generations share. At first, time, row and column each had a section of the frequencies."""

    tower_stages = {"model.visual": _encode_image}  # noqa: RUF012
    tower_is_batch_invariant = True
    connector_paths = ("model.visual.merger", "model.visual.deepstack_merger_list")
    vision_settings = (*VisionLanguageSpec.vision_settings, "max_pixels")
    grid_positions = True
    boxes_in_pixels = False  # whether coordinates are pixels of the resized image, or run from 0 to 1000

    def rotary_axes(self, text_config: Any, frequencies: int) -> list[int]:
        sections = text_config.rope_parameters.get("mrope_section", [16, 24, 24])
        return [axis for axis, count in enumerate(sections) for _ in range(count)]

    def placeholders(self, config: Any) -> list[int]:
        return [config.image_token_id, config.video_token_id]

    def image_processor(self, files: ModelFiles, config: Any, tokenizer: Any, vision: VisionConfig) -> ImageProcessor:
        processor = files.image_processor("Qwen2VLImageProcessorPil")
        if vision.max_pixels is not None:  # Despite their names, both of these sizes are counts of pixels.
            processor.size["longest_edge"] = vision.max_pixels
            processor.size["shortest_edge"] = min(processor.size["shortest_edge"], vision.max_pixels)
        tokens = [config.vision_start_token_id, config.image_token_id, config.vision_end_token_id]
        start, marker, end = tokenizer.convert_ids_to_tokens(tokens)
        return _GridProcessor(processor, start, marker, end, self.boxes_in_pixels)

    def vision_tower(self, network: Any, info: ModelInfo, config: ModelConfig) -> VisionTower:
        install_fused_parts(network.get_submodule("model.visual"))
        return super().vision_tower(network, info, config)

    def dummy_patches(self, config: Any) -> Patches:
        vision = config.vision_config
        side = vision.spatial_merge_size
        values_in_patch = 3 * vision.temporal_patch_size * vision.patch_size**2
        return Patches(torch.zeros(side**2, values_in_patch), torch.tensor([[1, side, side]]))


class Qwen2VLSpec(_GridSpec):
    """Describes Qwen2-VL."""


class Qwen25VLSpec(_GridSpec):
    """Describes Qwen2.5-VL, which has another tower, and is the one generation that gives coordinates in pixels."""

    boxes_in_pixels = True


class Qwen3VLSpec(_GridSpec):
    """Describes Qwen3-VL, in which the three axes take turns until row and column have had their frequencies."""

    default_sections: tuple[int, ...] = (24, 20, 20)

    def rotary_axes(self, text_config: Any, frequencies: int) -> list[int]:
        sections = text_config.rope_parameters.get("mrope_section", self.default_sections)
        return [i % 3 if i < 3 * sections[i % 3] else 0 for i in range(frequencies)]


class Qwen35VisionSpec(Qwen3VLSpec):
    """Describes Qwen3.5, which reads images as Qwen3-VL does, but turns only a quarter of each head."""

    default_sections = (11, 11, 10)
