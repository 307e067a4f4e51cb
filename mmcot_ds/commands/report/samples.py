"""Stored trajectories as text and pictures, with the teacher's disagreement on each token."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from mmcot_ds.artifacts import rollouts
from mmcot_ds.config.schema import Config
from mmcot_ds.core.errors import InputError
from mmcot_ds.core.images import data_url, decode, digest_of
from mmcot_ds.core.trajectory import FlowBlock, TextBlock, Trajectory
from mmcot_ds.data.rows import Row, read_rows
from mmcot_ds.data.turns import prompt_turns
from mmcot_ds.models.bagel.sequence_format import image_of
from mmcot_ds.models.info import ModelSource, open_model

GROUPS, SAMPLES = 4, 4  # shown of each update
_LONGEST_SIDE = 384


@dataclass(frozen=True)
class Piece:
    text: str = ""
    image: str = ""  # a data: URL
    divergence: float | None = None


@dataclass(frozen=True)
class Group:
    row: int
    prompt: list[Piece]
    samples: list[tuple[dict[str, Any], list[Piece]]]  # each with its verdict, which is empty if it had none yet


class Samples:
    """Token ids and codes need the run's model to be read, and a prompt's images its data. Either may be gone."""

    def __init__(self, config: Config, held_out: bool) -> None:
        self.notes: list[str] = []
        self._model: ModelSource | None = None
        self._rows: list[Row] = []
        self._limit = config.data.max_image_pixels
        try:
            self._model = open_model(config.model.path, "model.path", config.model, config.rollout)
        except InputError as error:
            self.notes.append(f"Responses are shown as stored text, without images or shading. {error}")
        try:
            source, setting = (config.data.eval, "data.eval") if held_out else (config.data.train, "data.train")
            self._rows = read_rows(str(source), setting, config.data)
        except InputError as error:
            self.notes.append(f"Prompts are shown without their images. {error}")

    def groups(self, folder: Path) -> list[Group]:
        verdicts = {(row["group"], row["sample"]): row for row in rollouts.read_verdicts(folder)}
        divergences, groups = rollouts.read_divergences(folder), {}
        for t in rollouts.read_folder(folder):
            if t.group < GROUPS and t.sample < SAMPLES:
                if t.group not in groups:
                    groups[t.group] = Group(t.prompt_index, self._prompt(t), [])
                verdict = verdicts.get(t.key, {})
                groups[t.group].samples.append((verdict, self._response(t, verdict, divergences.get(t.key, {}))))
        return list(groups.values())

    def _prompt(self, t: Trajectory) -> list[Piece]:
        """The text is what the model saw. The images come from the data, and only if it still has the same."""
        pieces = []
        try:
            for turn in prompt_turns(self._rows[t.prompt_index]) if t.prompt_index < len(self._rows) else ():
                for data in (part.read() for part in turn.parts if not isinstance(part, str)):
                    if any(key.endswith(digest_of(data)) for key in t.prompt_images):
                        pieces.append(Piece(image=_embedded(decode(data, max_pixels=self._limit))))
        except InputError as error:
            self.notes.append(str(error))
        if self._model is None:
            return pieces
        held = self._model.protocol.placeholders
        return [*pieces, Piece(self._model.tokenizer.decode([i for i in t.prompt_ids.tolist() if i not in held]))]

    def _response(self, t: Trajectory, verdict: dict[str, Any], divergences: dict[str, list[float]]) -> list[Piece]:
        if self._model is None:
            return [Piece(verdict.get("completion", ""))]
        codec, pieces = self._model.codec, []
        remaining = {modality: iter(divergences.get(modality, ())) for modality in ("text", "image")}
        for block in t.blocks:
            if isinstance(block, TextBlock):
                texts = self._spell(block.token_ids.tolist())
                pieces += [Piece(text, "", next(remaining["text"], None)) for text in texts]
                continue
            if isinstance(block, FlowBlock):
                image, actions = image_of(block), len(block.old_log_probs)
            else:
                assert codec is not None
                image, actions = codec.decode(block.codes), len(block.codes)
            values = list(islice(remaining["image"], actions))
            pieces.append(Piece("", _embedded(image), sum(values) / len(values) if values else None))
        return pieces

    def _spell(self, ids: list[int]) -> list[str]:
        """The text of each token. One that ends inside a character leaves it to the token that completes it."""
        assert self._model is not None
        decode_ids, texts, start, shown = self._model.tokenizer.decode, [], 0, 0
        for end in range(1, len(ids) + 1):
            before, after = decode_ids(ids[start:shown]), decode_ids(ids[start:end])
            if after.endswith("\ufffd") and end - shown < 4 and end < len(ids):
                texts.append("")
            else:
                texts.append(after[len(before) :])
                start, shown = shown, end
        return texts


def _embedded(image: Image.Image) -> str:
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return data_url(image)
