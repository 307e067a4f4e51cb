"""Loads the functions that a user names in the config as file.py:function."""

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
    """Returns a hash of a source file. The style of line ends and the files that it imports don't affect the hash."""
    source = Path(file).expanduser().read_bytes().replace(b"\r\n", b"\n")
    return hashlib.sha256(source).hexdigest()[:16]


class UserCode:
    """Imports the user's Python files, each only once, and looks up functions in them.

    `setting` is the config key that names the files. Error messages begin with it.
    """

    def __init__(self, setting: str) -> None:
        self._setting = setting
        self._modules: dict[Path, ModuleType] = {}

    def function(self, file: str, name: str) -> Callable[..., Any]:
        """Returns the callable `name` from `file`. Raises InputError if the import fails or the name is missing."""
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
        module = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = module
        # The user's file may import other files from its own folder.
        sys.path.append(str(path.parent))
        try:
            spec.loader.exec_module(module)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            line_numbers = [frame.lineno for frame in frames if frame.filename == str(path)]
            where = f" at line {line_numbers[-1]}" if line_numbers else ""
            raise InputError(
                f"{self._setting}: importing '{path}' fails{where}: {type(error).__name__}: {error}"
            ) from error
        return module
