"""SmolVLM, whose first checkpoints have Idefics3's architecture. An image is cut into tiles of one size."""

from typing import Any

from PIL import Image

from mmcot_ds.config.schema import VisionConfig
from mmcot_ds.media.image_processor import Grid, Patches, TowerSight
from mmcot_ds.models.files import ModelFiles
from mmcot_ds.models.spec import Family, last_hidden_state, projected

_AROUND = "<fake_token_around_image>"


class _Sight(TowerSight):
    def __init__(self, processor: Any, marker: str, tokens_in_tile: int) -> None:
        super().__init__(processor, marker)
        self._tokens = tokens_in_tile

    def expand(self, image: Image.Image) -> tuple[str, Grid]:
        found = self.processor([[image]], return_row_col_info=True, input_data_format="channels_last")
        rows, columns, tile = found["rows"][0][0], found["cols"][0][0], self.marker * self._tokens
        lines = ["".join(f"{_AROUND}<row_{r + 1}_col_{c + 1}>{tile}" for c in range(columns)) for r in range(rows)]
        tiles = "\n".join(lines) + "\n\n" if lines else ""
        return f"{tiles}{_AROUND}<global-img>{tile}{_AROUND}", (rows * columns + 1, self._tokens)

    def patches(self, image: Image.Image) -> list[Patches]:
        tiles = self.processor([[image]], return_tensors="pt", input_data_format="channels_last")["pixel_values"][0]
        return [Patches(tile) for tile in tiles.split(1)]


class Idefics3(Family):
    auto_class = "AutoModelForImageTextToText"
    decoder = "model.text_model"
    tower = {"model.vision_model": last_hidden_state, "model.connector": projected}  # noqa: RUF012
    vision_settings = ("train", "split_images")
    processor = "Idefics3ImageProcessorPil"

    def sight(self, files: ModelFiles, config: Any, tokenizer: Any, vision: VisionConfig) -> TowerSight:
        processor = files.image_processor(self.processor)
        if vision.split_images is not None:
            processor.do_image_splitting = vision.split_images
        side = config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor
        return _Sight(processor, tokenizer.convert_ids_to_tokens(config.image_token_id), side**2)


class SmolVLM(Idefics3):
    processor = "SmolVLMImageProcessorPil"
