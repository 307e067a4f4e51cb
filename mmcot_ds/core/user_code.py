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
        self._sources: dict[str, tuple[Path, bytes]] = {}
        self._modules: dict[Path, ModuleType] = {}

    def read(self, file: str) -> tuple[Path, bytes]:
        """Returns the file's absolute path and its content, as they were when this was first called.

        A copy of this object in a new worker therefore imports the same code, even if the file has been edited since.
        """
        if file not in self._sources:
            path = Path(file).expanduser().resolve()
            if not path.is_file() or importlib.util.spec_from_file_location(path.stem, path) is None:
                raise InputError(f"{self._setting}: there is no Python file '{path}'.")
            try:
                self._sources[file] = (path, path.read_bytes())
            except OSError as error:
                raise InputError(f"{self._setting}: can't read '{path}': {error.strerror}.") from None
        return self._sources[file]

    def function(self, file: str, name: str) -> Callable[..., Any]:
        """Returns the callable `name` from `file`. Raises InputError if the import fails or the name is missing."""
        path, source = self.read(file)
        if path not in self._modules:
            self._modules[path] = self._import(path, source)
        module = self._modules[path]
        if not callable(getattr(module, name, None)):
            defined = [key for key, value in vars(module).items() if callable(value)]
            hint = suggest(name, defined) if defined else ""
            raise InputError(f"{self._setting}: '{file}' has no function '{name}'. {hint}".strip())
        return getattr(module, name)

    def _import(self, path: Path, source: bytes) -> ModuleType:
        spec = importlib.util.spec_from_file_location(f"mmcot_ds_user_{path.stem}", path)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = module
        # The user's file may import other files from its own folder.
        sys.path.append(str(path.parent))
        try:
            if path.suffix == ".py":
                exec(compile(source, path, "exec", dont_inherit=True), vars(module))
            else:  # The file is already compiled.
                spec.loader.exec_module(module)
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            line_numbers = [frame.lineno for frame in frames if frame.filename == str(path)]
            where = f" at line {line_numbers[-1]}" if line_numbers else ""
            raise InputError(
                f"{self._setting}: importing '{path}' fails{where}: {type(error).__name__}: {error}"
            ) from error
        return module
