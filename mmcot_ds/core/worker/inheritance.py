"""Gives a worker the settings of its rank that a new process doesn't inherit, such as torch's current GPU."""

import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, Self


@dataclass(frozen=True, kw_only=True)
class RankSettings:
    """What a user's code would have found if it ran in the rank itself."""

    argv: list[str]
    log_level: int
    torch_threads: int | None  # None if the rank has not imported torch
    gpu_index: int | None  # None if the rank has not started CUDA

    @classmethod
    def of_this_thread(cls) -> Self:
        torch = sys.modules.get("torch")
        return cls(
            argv=list(sys.argv),
            log_level=logging.root.level,
            torch_threads=torch.get_num_threads() if torch else None,
            gpu_index=torch.cuda.current_device() if torch and torch.cuda.is_initialized() else None,
        )

    def apply(self) -> None:
        """Applies the settings in a worker. Those of torch take effect only if the user's code imports torch."""
        sys.argv = self.argv
        logging.root.setLevel(self.log_level)
        sys.meta_path.insert(0, _AfterImport("torch", self._configure_torch))

    def select_gpu(self) -> None:
        """Selects the rank's GPU for the calling thread if CUDA has started. Each thread has its own current GPU."""
        cuda: Any = sys.modules.get("torch.cuda")
        # Another thread may be in the middle of importing torch, so the module may not have its functions yet.
        if self.gpu_index is not None and hasattr(cuda, "set_device") and cuda.is_initialized():
            cuda.set_device(self.gpu_index)

    def _configure_torch(self, torch: ModuleType) -> None:
        if self.torch_threads is not None:
            torch.set_num_threads(self.torch_threads)
        if self.gpu_index is not None:
            # Calling `set_device` now would start CUDA, and take GPU memory, for code that never uses the GPU.
            torch.cuda._lazy_call(lambda: torch.cuda.set_device(self.gpu_index))


class _AfterImport:
    """An import hook that calls a function with a package as soon as that package has been imported."""

    def __init__(self, package: str, on_import: Callable[[ModuleType], None]) -> None:
        self._package = package
        self._on_import = on_import

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self._package else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_report(module: ModuleType) -> None:
            execute(module)
            self._on_import(module)

        spec.loader.exec_module = execute_and_report  # type: ignore[method-assign]
        return spec
