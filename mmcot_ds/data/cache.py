"""Builds the packed cache. A split is tokenised once, into a folder whose name is a hash of all that went into it."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from rich.console import Console
from rich.progress import track

from mmcot_ds.config.schema import Config
from mmcot_ds.core.conversation import Conversation, Turn, images_of
from mmcot_ds.core.errors import InputError
from mmcot_ds.core.images import ImageFile, decode, digest_of
from mmcot_ds.core.text_files import user_cache
from mmcot_ds.data.packed import COLUMNS, FORMAT, PackedSplit
from mmcot_ds.data.privileged import privileged_turns
from mmcot_ds.data.records import RecordWriter
from mmcot_ds.data.rows import Row, fingerprint
from mmcot_ds.data.turns import completion_parts, prompt_turns
from mmcot_ds.media.image_processor import ImageProcessor
from mmcot_ds.models.info import ModelInfo

logger = logging.getLogger(__name__)

_PROMPTS_AT_ONCE = 256  # in one call of the tokenizer


@dataclass(frozen=True)
class Contents:
    """What the cache keeps of each row besides its prompt."""

    privileged: bool = False  # the privileged teacher's prompt
    responses: bool = False  # the SFT target


def open_split(rows: list[Row], contents: Contents, model: ModelInfo, config: Config) -> PackedSplit:
    """Opens the cache of these rows. If there is none, the first process to ask builds it while the others wait."""
    root = Path(config.data.cache_root).expanduser() if config.data.cache_root else user_cache() / "data"
    folder = root / _folder_name(rows, contents, model, config)
    if (packed := _open_if_whole(folder, model)) is not None:
        return packed
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if (packed := _open_if_whole(folder, model)) is not None:
                return packed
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


def _open_if_whole(folder: Path, model: ModelInfo) -> PackedSplit | None:
    try:
        return PackedSplit(folder, model)
    except (OSError, ValueError, KeyError, EOFError):
        return None


def _columns(row: Row, contents: Contents, config: Config) -> Iterator[tuple[str, list[Turn]]]:
    """Yields each column of the cache that this row has, with its turns."""
    yield "prompts", prompt_turns(row)
    if contents.privileged:  # Feedback and siblings don't exist yet, so they are left blank.
        yield "privileged", privileged_turns(config.teacher.template, row, {})
    if contents.responses:
        yield "responses", [Turn("assistant", completion_parts(row))]


def _folder_name(rows: list[Row], contents: Contents, model: ModelInfo, config: Config) -> str:
    target_processor = model.medium.demonstration_processor
    inputs = [
        FORMAT,
        fingerprint(rows),
        config.data.chat_template,
        config.data.system_prompt,
        config.data.max_image_pixels,
        contents.privileged and [config.teacher.template],
        contents.responses and sorted(model.medium.format.stop_tokens),
        model.tokenizer.backend_tokenizer.to_str(),
        model.tokenizer.chat_template,
        model.tokenizer.special_tokens_map,
        model.image_processor and model.image_processor.identity,
        target_processor and target_processor.codec_identity,
    ]
    sha = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode())
    for row in rows:
        for _, turns in _columns(row, contents, config):
            for file in images_of(turns):
                sha.update(str(file.stamp()).encode())
    return sha.hexdigest()[:32]


class _QueuedPrompt(NamedTuple):
    column: str
    image_numbers: list[int]
    conversation: Conversation


class _Builder:
    def __init__(self, folder: Path, contents: Contents, model: ModelInfo, config: Config) -> None:
        self._folder = folder
        self._contents = contents
        self._model = model
        self._config = config
        self._encoder = model.spec.encoder(model, config.data)
        self._writers = {name: RecordWriter(folder, name) for name in (*COLUMNS, "images")}
        self._queue: list[_QueuedPrompt] = []
        self._images: list[dict[str, Any]] = []
        self._image_numbers: dict[str, int] = {}
        self._content = hashlib.sha256()

    def build(self, rows: list[Row]) -> None:
        console = Console(stderr=True)
        try:
            for row in track(rows, "preparing data", console=console, transient=True, disable=not console.is_terminal):
                self._add_row(row)
                if len(self._queue) >= _PROMPTS_AT_ONCE or row is rows[-1]:
                    self._tokenise_queue()
        finally:
            for writer in self._writers.values():
                writer.close()
        self._content.update(fingerprint(rows).encode())
        with (self._folder / "manifest.json").open("w") as manifest:
            json.dump({"format": FORMAT, "content": self._content.hexdigest(), "images": self._images}, manifest)
            manifest.flush()
            os.fsync(manifest.fileno())

    def _add_row(self, row: Row) -> None:
        for column, turns in _columns(row, self._contents, self._config):
            numbers = [self._add_image(file, self._processor_for(file, column)) for file in images_of(turns)]
            image_texts = [self._images[number]["text"] for number in numbers]
            if column == "responses":
                self._write(column, numbers, self._encoder.response(turns[0].parts, row.origin, image_texts))
            else:
                origin = row.origin if column == "prompts" else f"{row.origin}, for the teacher"
                conversation = Conversation(origin, turns, isinstance(row.prompt, str), image_texts)
                self._queue.append(_QueuedPrompt(column, numbers, conversation))

    def _tokenise_queue(self) -> None:
        all_ids = self._encoder.prompts([queued.conversation for queued in self._queue])
        for queued, ids in zip(self._queue, all_ids, strict=True):
            self._write(queued.column, queued.image_numbers, ids)
        self._queue.clear()

    def _write(self, column: str, image_numbers: Sequence[int], ids: Sequence[int]) -> None:
        self._writers[column].append(np.array([len(image_numbers), *image_numbers, *ids], dtype="<i4").tobytes())

    def _processor_for(self, file: ImageFile, column: str) -> ImageProcessor:
        if column == "responses":
            processor = self._model.medium.demonstration_processor
            problem = "is in a completion, and the model can't generate images. Set model.codec.name."
        else:
            processor = self._model.image_processor
            problem = "is in a prompt, and the model can't read images: it has no vision tower and no codec."
        if processor is None:
            raise InputError(f"{file} {problem}")
        return processor

    def _add_image(self, file: ImageFile, processor: ImageProcessor) -> int:
        """Stores an image unless the same is stored already, and returns its number."""
        data = file.read()
        digest = digest_of(data)
        self._content.update(digest.encode())
        key = f"{processor.stored_as}-{digest}"
        if key not in self._image_numbers:
            image = decode(data, file, self._config.data.max_image_pixels)
            try:
                text, grid = processor.expand(image)
            except ValueError as error:
                raise InputError(f"{file} is refused by the model's image processor: {error}") from None
            self._writers["images"].append(processor.to_cache(image, data))
            self._image_numbers[key] = len(self._images)
            self._images.append({"key": key, "kind": processor.stored_as, "text": text, "grid": grid})
        return self._image_numbers[key]
