"""The files of a model, in a folder or on the hub."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from mmcot_ds.core.errors import InputError


@contextmanager
def open_weights(path: Path, setting: str) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise InputError(f"{setting}: '{path}' is damaged: {error}") from None


@dataclass(frozen=True)
class ModelFiles:
    setting: str  # the key that named the model, for messages
    location: str  # a folder or a hub name

    def find(self, name: str) -> Path | None:
        from transformers.utils import cached_file

        path = cached_file(
            self.location, name,
            _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False,
        )  # fmt: skip
        return None if path is None else Path(path)

    def require(self, name: str, remark: str = "") -> Path:
        if (path := self.find(name)) is None:
            raise InputError(f"{self.setting}: '{self.location}' has no {name}. {remark}".strip())
        return path

    def copy(self, names: Iterable[str], target: Path) -> None:
        """Those of them that the model has."""
        for name in names:
            if file := self.find(name):
                shutil.copyfile(file, target / name)

    def weights(self) -> list[Path]:
        index = None if self.find("model.safetensors") else self.find("model.safetensors.index.json")
        names = sorted(set(json.loads(index.read_text())["weight_map"].values())) if index else ["model.safetensors"]
        return [self.require(name, "Only safetensors are read.") for name in names]

    def stored_dtype(self) -> torch.dtype:
        """Read from the files, since config.json may name a narrower dtype than they hold."""
        found = set()
        for path in self.weights():
            with open_weights(path, self.setting) as file:
                found |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
        return torch.bfloat16 if found == {"BF16"} else torch.float16 if found == {"F16"} else torch.float32

    def image_processor(self, name: str) -> Any:
        """Always one of the PIL kind: the others need torchvision, and resize to other values."""
        import transformers

        try:
            return getattr(transformers, name).from_pretrained(self.location)
        except (OSError, ValueError, ImportError) as error:  # SmolVLM's needs torchvision in transformers 5.17
            raise InputError(f"{self.setting}: can't load the image processor of '{self.location}': {error}") from None
