"""BAGEL's prompts and demonstrations. It has no chat template: each text and each image is a block."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch

from mmcot_ds.config.schema import DataConfig
from mmcot_ds.core.errors import InputError
from mmcot_ds.core.randomness import Address, normals
from mmcot_ds.core.trajectory import Block, FlowBlock, TextBlock
from mmcot_ds.data.turns import Part, with_system
from mmcot_ds.media.flow import steps as flow
from mmcot_ds.media.image_processor import Picture
from mmcot_ds.models.bagel.pixels import Size, planes_of, resize
from mmcot_ds.models.bagel.sequence_format import FlowProtocol
from mmcot_ds.models.encoder import Draft


def _blocks(parts: Sequence[Part], sizes: Iterator[str]) -> Iterator[str | Size]:
    """Texts that adjoin are one block."""
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        if is_text:
            yield "".join(map(str, run))
        else:
            for _ in run:
                height, width = next(sizes).split("x")
                yield int(height), int(width)


class BlockEncoder:
    def __init__(self, tokenizer: Any, protocol: FlowProtocol, config: DataConfig) -> None:
        self._tokenizer, self._protocol, self._system_prompt = tokenizer, protocol, config.system_prompt

    def prompts(self, drafts: Sequence[Draft]) -> list[list[int]]:
        return [self._prompt(draft) for draft in drafts]

    def response(self, parts: Sequence[Part], origin: str, expansions: Sequence[str]) -> list[int]:
        """As the model would have written it."""
        protocol, tokens, config = self._protocol, self._protocol.tokens, self._protocol.rollout
        if len(expansions) > config.max_images:
            raise InputError(f"{origin}: the completion has {len(expansions)} image(s). Raise rollout.max_images.")
        ids, text, drawn = [], "", 0
        for block in _blocks(parts, iter(expansions)):
            if isinstance(block, str):
                text = block
                continue
            if config.image_first and not drawn:
                if text:
                    break
            else:
                marker = config.flow.marker * (config.flow.ask == "marker" and config.flow.marker not in text)
                ids += [*self._text(text + marker, origin), *[tokens.vision_start] * protocol.decides(drawn)]
            ids += protocol.forced_ids(protocol.resizer.input_size(block), drawn)
            text, drawn = "", drawn + 1
        if config.image_first and not drawn:
            raise InputError(f"{origin}: with rollout.image_first, a completion must begin with an image.")
        if protocol.feeds_back(drawn - 1) or not drawn:
            return [*ids, *self._text(text, origin), *[tokens.im_end] * protocol.decides(drawn)]
        if text:
            raise InputError(f"{origin}: with rollout.flow.end_on_image, no text may follow the last image.")
        return ids

    def _prompt(self, draft: Draft) -> list[int]:
        protocol, sizes, ids = self._protocol, iter(draft.expansions), []
        turns = with_system(draft.turns, self._system_prompt)
        if turns[-1].role == "assistant":
            raise InputError(f"{draft.row.origin}: the prompt ends with an assistant turn, which BAGEL can't continue.")
        for block in (block for turn in turns for block in _blocks(turn.parts, sizes)):
            if isinstance(block, str):
                ids += [protocol.tokens.im_start, *self._text(block, draft.row.origin)]
            else:
                ids += protocol.image_ids(block)
        return [*ids, protocol.tokens.vision_start if protocol.rollout.image_first else protocol.tokens.im_start]

    def _text(self, text: str, origin: str) -> list[int]:
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if found := set(self._protocol.tokens).intersection(ids):
            token = self._tokenizer.convert_ids_to_tokens(found.pop())
            raise InputError(f"{origin}: the text holds {token}, which only the trainer may put there.")
        return [*ids, self._protocol.tokens.im_end]


def demonstrated_blocks(
    ids: torch.Tensor, pictures: Sequence[Picture], protocol: FlowProtocol, address: Address, device: torch.device
) -> list[Block]:
    """Each image is one step, from a noised latent at a random time straight to the clean one."""
    blocks: list[Block] = []
    for number, picture in enumerate(pictures):
        if number or not protocol.rollout.image_first:
            length = int((ids == protocol.tokens.im_end).nonzero()[0]) + 1 + protocol.decides(number)
            blocks.append(TextBlock(ids[:length], torch.zeros(length)))
            ids = ids[length:]
        size, own = protocol.resizer.input_size(picture.grid), (*address, number)
        image, length = resize(picture.image(), size), len(protocol.forced_ids(size, number))
        clean = protocol.encode(planes_of(image), own, device)
        time = flow.shifted(normals((1,), *own, "time").sigmoid().item(), protocol.rollout.flow.sft_shift)
        noised = clean * (1 - time) + normals(clean.shape, *own, "start") * time
        is_context = protocol.feeds_back(number) and protocol.resizer.vae_size(size) == size
        blocks.append(
            FlowBlock(
                ids[:length], torch.tensor([time, 0.0]), torch.stack([noised, clean]), torch.zeros(1), clean,
                torch.from_numpy(np.array(image)),
                clean if is_context else protocol.context_latent(image, number, own, device),
            )
        )  # fmt: skip
        ids = ids[length:]
    return [*blocks, TextBlock(ids, torch.zeros(len(ids)))] if len(ids) else blocks
