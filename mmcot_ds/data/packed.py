"""Reads one split of the packed cache, laid out as docs/data-and-rewards.md describes."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from mmcot_ds.core.images import decode
from mmcot_ds.core.randomness import Address
from mmcot_ds.core.trajectory import Block, Prompt, TextBlock, Trajectory
from mmcot_ds.data.records import Records
from mmcot_ds.media.image_processor import Patches, Picture, TowerSight
from mmcot_ds.models.bagel.encoder import demonstrated_blocks
from mmcot_ds.models.bagel.sequence_format import FlowProtocol
from mmcot_ds.models.info import ModelSource

FORMAT = 1
COLUMNS = ("prompts", "privileged", "responses")


class PackedSplit:
    def __init__(self, folder: Path, model: ModelSource) -> None:
        manifest = json.loads((folder / "manifest.json").read_text())
        self.folder, self._model = folder, model
        self.content: str = manifest["content"]  # a fingerprint of the rows and their images' bytes
        self.images: list[dict[str, Any]] = manifest["images"]
        self._numbers = {entry["key"]: number for number, entry in enumerate(self.images)}
        self._records = {name: Records(folder, name) for name in (*COLUMNS, "images")}

    def __len__(self) -> int:
        return len(self._records["prompts"])

    def __contains__(self, key: str) -> bool:
        return key in self._numbers

    def lengths(self, column: str) -> list[int]:
        records = self._records[column]
        return [len(values) - 1 - int(values[0]) for i in range(len(records)) for values in [records[i].view("<i4")]]

    def prompt(self, row: int, column: str = "prompts") -> Prompt:
        values = self._records[column][row].view("<i4").astype(np.int64)
        count = int(values[0])
        keys = tuple(self.images[number]["key"] for number in values[1 : 1 + count])
        return Prompt(torch.from_numpy(values[1 + count :].copy()), keys)

    def expansion(self, key: str) -> str:
        return self.images[self._numbers[key]]["text"]

    def picture(self, key: str) -> Picture:
        number, codec = self._numbers[key], self._model.codec
        codes = None
        if self.images[number]["kind"] == "codes":
            assert codec is not None
            codes = torch.from_numpy(self._records["images"][number].view("<i4").astype(np.int64))
            codes = codes.view(codec.positions, codec.factors)
        grid = tuple(self.images[number]["grid"])
        return Picture(key, grid, codes, partial(self._patches, number), partial(self._image, number))

    def demonstration(self, row: int, group: int, address: Address, device: torch.device) -> Trajectory:
        """The row's completion as if it had been sampled, with log-probs of zero. `address` is of any noise."""
        prompt, response, drawing = self.prompt(row), self.prompt(row, "responses"), self._model.protocol.drawing
        if isinstance(protocol := self._model.protocol, FlowProtocol):
            pictures = [self.picture(key) for key in response.images]
            flows = demonstrated_blocks(response.ids, pictures, protocol, (*address, group), device)
            return Trajectory(row, group, 0, prompt.ids, tuple(flows), "eos", prompt.images)
        blocks: list[Block] = []
        rest = response.ids
        for key in response.images:
            codes = self.picture(key).codes
            assert drawing is not None and codes is not None
            length = int((rest == drawing.begin).nonzero()[0]) + 1
            blocks += [TextBlock(rest[:length], torch.zeros(length)), drawing.block(codes, torch.zeros(codes.shape))]
            rest = rest[length + drawing.positions + 1 :]
        blocks.append(TextBlock(rest, torch.zeros(len(rest))))
        return Trajectory(row, group, 0, prompt.ids, tuple(blocks), "eos", prompt.images)

    def _patches(self, number: int) -> list[Patches]:
        assert isinstance(self._model.sight, TowerSight)
        return self._model.sight.patches(self._image(number))

    def _image(self, number: int) -> Image.Image:
        return decode(self._records["images"][number].tobytes())
