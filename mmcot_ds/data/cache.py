"""Tokenises a split and encodes its images once, into a folder named by everything that went into it."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from rich.console import Console
from rich.progress import track

from mmcot_ds.config.schema import Config, DataConfig
from mmcot_ds.core.errors import InputError
from mmcot_ds.core.images import ImageFile, decode, digest_of
from mmcot_ds.core.text_files import user_cache
from mmcot_ds.data.packed import COLUMNS, FORMAT, PackedSplit
from mmcot_ds.data.privileged import privileged_turns
from mmcot_ds.data.records import RecordWriter
from mmcot_ds.data.rows import Row, fingerprint
from mmcot_ds.data.turns import Turn, completion_parts, images_of, prompt_turns
from mmcot_ds.media.image_processor import TowerSight
from mmcot_ds.models.bagel.encoder import BlockEncoder
from mmcot_ds.models.bagel.sequence_format import FlowProtocol
from mmcot_ds.models.encoder import Draft, Encoder
from mmcot_ds.models.info import ModelSource

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Contents:
    """What to keep of each row beside its prompt."""

    privileged: bool = False
    responses: bool = False


def encoder_for(model: ModelSource, config: DataConfig) -> Encoder | BlockEncoder:
    if isinstance(model.protocol, FlowProtocol):
        return BlockEncoder(model.tokenizer, model.protocol, config)
    return Encoder(model, config)


def open_split(rows: list[Row], contents: Contents, model: ModelSource, config: Config) -> PackedSplit:
    """The first process to ask builds it, and the others wait."""
    root = Path(config.data.cache_root).expanduser() if config.data.cache_root else user_cache() / "data"
    folder = root / _key(rows, contents, model, config)
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError):
        return PackedSplit(folder, model)
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            with contextlib.suppress(OSError, ValueError, KeyError, EOFError):
                return PackedSplit(folder, model)
            if folder.exists():
                logger.warning("The cache in '%s' is damaged, so it is made again.", folder)
                shutil.rmtree(folder)
            draft = folder.with_suffix(".incomplete")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            try:
                _Builder(draft, contents, model, config).build(rows)
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise InputError(f"Can't write the data cache in '{root}': {error.strerror}. Set data.cache_root.") from None
    return PackedSplit(folder, model)


def _columns(row: Row, contents: Contents, config: Config) -> Iterator[tuple[str, list[Turn]]]:
    yield "prompts", prompt_turns(row)
    if contents.privileged:  # without feedback or a sibling, which don't exist yet
        yield "privileged", privileged_turns(config.teacher.template, row, {})
    if contents.responses:
        yield "responses", [Turn("assistant", completion_parts(row))]


def _key(rows: list[Row], contents: Contents, model: ModelSource, config: Config) -> str:
    data, tokenizer = config.data, model.tokenizer
    settings = [
        FORMAT, fingerprint(rows), data.chat_template, data.system_prompt, data.max_image_pixels,
        contents.privileged and [config.teacher.template], contents.responses and sorted(model.protocol.stop_tokens),
        tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map,
        model.sight and model.sight.identity, model.codec and model.codec.identity,
    ]  # fmt: skip
    sha = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for row in rows:
        for _, turns in _columns(row, contents, config):
            for file in images_of(turns):
                sha.update(str(file.stamp()).encode())
    return sha.hexdigest()[:32]


class _Builder:
    def __init__(self, folder: Path, contents: Contents, model: ModelSource, config: Config) -> None:
        self._folder, self._contents, self._model, self._config = folder, contents, model, config
        self._encoder = encoder_for(model, config.data)
        self._writers = {name: RecordWriter(folder, name) for name in (*COLUMNS, "images")}
        self._images: list[dict[str, Any]] = []
        self._numbers: dict[str, int] = {}
        self._content = hashlib.sha256()

    def build(self, rows: list[Row]) -> None:
        console, waiting = Console(stderr=True), []
        try:
            for row in track(rows, "preparing data", console=console, transient=True, disable=not console.is_terminal):
                for column, turns in _columns(row, self._contents, self._config):
                    numbers = [self._add_image(file, column) for file in images_of(turns)]
                    expansions = [self._images[number]["text"] for number in numbers]
                    if column == "responses":
                        self._write(column, numbers, self._encoder.response(turns[0].parts, row.origin, expansions))
                        continue
                    shown = row if column == "prompts" else replace(row, origin=f"{row.origin}, for the teacher")
                    waiting.append((column, numbers, Draft(shown, turns, expansions)))
                if len(waiting) >= _ROWS_AT_ONCE or row is rows[-1]:
                    for (column, numbers, _), ids in zip(
                        waiting, self._encoder.prompts([draft for *_, draft in waiting]), strict=True
                    ):
                        self._write(column, numbers, ids)
                    waiting.clear()
        finally:
            for writer in self._writers.values():
                writer.close()
        self._content.update(fingerprint(rows).encode())
        with (self._folder / "manifest.json").open("w") as manifest:
            json.dump({"format": FORMAT, "content": self._content.hexdigest(), "images": self._images}, manifest)
            manifest.flush()
            os.fsync(manifest.fileno())

    def _write(self, column: str, images: Sequence[int], ids: Sequence[int]) -> None:
        self._writers[column].append(np.array([len(images), *images, *ids], dtype="<i4").tobytes())

    def _add_image(self, file: ImageFile, column: str) -> int:
        """A tower's input is kept as the file that it came from, which is far smaller."""
        sight, codec = self._model.sight, self._model.codec
        drawn = column == "responses" and not isinstance(self._model.protocol, FlowProtocol)  # as codes
        if drawn and codec is None:
            raise InputError(f"{file} is in a completion, and the model can't draw. Set model.codec.name.")
        if sight is None:
            raise InputError(f"{file} is in a prompt, and the model can't see: it has no vision tower and no codec.")
        kind, data = "file" if isinstance(sight, TowerSight) and not drawn else "codes", file.read()
        digest = digest_of(data)
        self._content.update(digest.encode())
        if (key := f"{kind}-{digest}") not in self._numbers:
            image = decode(data, file, self._config.data.max_image_pixels)
            try:
                text, grid = ("", (0, 0)) if drawn and isinstance(sight, TowerSight) else sight.expand(image)
            except ValueError as error:
                raise InputError(f"{file} is refused by the model's image processor: {error}") from None
            if kind == "codes":
                assert codec is not None
                data = codec.encode(image).numpy().astype("<i4").tobytes()
            self._writers["images"].append(data)
            self._numbers[key] = len(self._images)
            self._images.append({"key": key, "kind": kind, "text": text, "grid": grid})
        return self._numbers[key]
