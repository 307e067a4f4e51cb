"""Loads what the user names as file.py:function."""

import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from mmcot_ds.core.errors import InputError, suggest


def file_hash(file: str) -> str:
    """Line ends don't count. Neither do the files that it imports."""
    return hashlib.sha256(Path(file).expanduser().read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]


class UserCode:
    """Imports each file once. `setting` is the key that names them, for messages."""

    def __init__(self, setting: str) -> None:
        self._setting = setting
        self._modules: dict[Path, ModuleType] = {}

    def function(self, file: str, name: str) -> Callable[..., Any]:
        path = Path(file).expanduser().resolve()
        if path not in self._modules:
            self._modules[path] = self._import(path)
        module = self._modules[path]
        if not callable(getattr(module, name, None)):
            defined = [key for key, value in vars(module).items() if callable(value)]
            hint = suggest(name, defined) if defined else ""
            raise InputError(f"{self._setting}: '{file}' has no function '{name}'. {hint}".strip())
        return getattr(module, name)

    def _import(self, path: Path) -> ModuleType:
        spec = importlib.util.spec_from_file_location(f"mmcot_ds_user_{path.stem}", path)
        if not path.is_file() or spec is None or spec.loader is None:
            raise InputError(f"{self._setting}: there is no Python file '{path}'.")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        sys.path.append(str(path.parent))  # so that it can import its neighbours
        try:
            spec.loader.exec_module(module)
        except Exception as error:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
            where = f" at line {lines[-1]}" if lines else ""
            raise InputError(
                f"{self._setting}: importing '{path}' fails{where}: {type(error).__name__}: {error}"
            ) from error
        return module
