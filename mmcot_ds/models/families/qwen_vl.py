"""Qwen2.5-VL and Qwen3-VL. An image keeps its shape, and its tokens have rotary positions by row and column."""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from mmcot_ds.config.schema import VisionConfig
from mmcot_ds.media.image_processor import Grid, Patches, TowerSight
from mmcot_ds.models.files import ModelFiles
from mmcot_ds.models.spec import Family


class _Sight(TowerSight):
    def __init__(self, processor: Any, start: str, marker: str, end: str) -> None:
        super().__init__(processor, marker)
        self._bare = start + marker + end

    @property
    def bare(self) -> str:
        return self._bare

    def expand(self, image: Image.Image) -> tuple[str, Grid]:
        (patches,) = self.patches(image)
        assert patches.grid is not None
        _, rows, columns = (patches.grid[0] // self.processor.merge_size).tolist()
        return self.marker * (rows * columns), (rows, columns)

    def patches(self, image: Image.Image) -> list[Patches]:
        found = self.processor([image], return_tensors="pt", input_data_format="channels_last")
        return [Patches(found["pixel_values"], found["image_grid_thw"])]


def _visual(forward: Callable[..., Any], patches: Tensor, grid: Tensor | None) -> Tensor:
    output = forward(patches, grid_thw=grid, return_dict=True)
    return torch.stack([output.pooler_output, *(getattr(output, "deepstack_features", None) or ())], dim=1)


class Qwen25VL(Family):
    auto_class = "AutoModelForImageTextToText"
    decoder = "model.language_model"
    tower = {"model.visual": _visual}  # noqa: RUF012
    vision_settings = ("train", "max_pixels")
    grid_positions = True

    def rotary_axes(self, text_config: Any, frequencies: int) -> list[int]:
        sections = text_config.rope_parameters.get("mrope_section", [16, 24, 24])
        return [axis for axis, count in enumerate(sections) for _ in range(count)]

    def placeholders(self, config: Any) -> list[int]:
        return [config.image_token_id, config.video_token_id]

    def sight(self, files: ModelFiles, config: Any, tokenizer: Any, vision: VisionConfig) -> TowerSight:
        processor = files.image_processor("Qwen2VLImageProcessorPil")
        if vision.max_pixels is not None:
            processor.size["longest_edge"] = vision.max_pixels
            processor.size["shortest_edge"] = min(processor.size["shortest_edge"], vision.max_pixels)
        tokens = [config.vision_start_token_id, config.image_token_id, config.vision_end_token_id]
        return _Sight(processor, *tokenizer.convert_ids_to_tokens(tokens))

    def dummy_patches(self, config: Any) -> Patches:
        vision = config.vision_config
        side, width = vision.spatial_merge_size, 3 * vision.temporal_patch_size * vision.patch_size**2
        return Patches(torch.zeros(side**2, width), torch.tensor([[1, side, side]]))


class Qwen3VL(Qwen25VL):
    def rotary_axes(self, text_config: Any, frequencies: int) -> list[int]:
        """The axes take turns, until rows and columns have had their shares."""
        sections = text_config.rope_parameters.get("mrope_section", [24, 20, 20])
        return [i % 3 if i < 3 * sections[i % 3] else 0 for i in range(frequencies)]
