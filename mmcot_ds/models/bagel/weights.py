"""Fills a module from a safetensors file, which must hold exactly its tensors."""

from pathlib import Path
from typing import Any

from torch import nn

from mmcot_ds.core.errors import InputError
from mmcot_ds.models.files import open_weights

_NAMED = 5  # faults of each kind


def stored_shapes(path: Path, setting: str) -> dict[str, list[int]]:
    with open_weights(path, setting) as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        for name, found in slices.items():
            if found.get_dtype() not in ("F32", "BF16", "F16"):
                raise InputError(f"{setting}: in '{path}', {name} is {found.get_dtype()}, which is not supported.")
        return {name: found.get_shape() for name, found in slices.items()}


def check_fits(module: nn.Module, path: Path, setting: str) -> None:
    """Reads only the file's header."""
    found, wanted = stored_shapes(path, setting), {name: list(p.shape) for name, p in module.named_parameters()}
    faults = {
        "Missing": [name for name in wanted if name not in found],
        "Extra": [name for name in found if name not in wanted],
        "Misshapen": [f"{n} is {found[n]}, not {shape}" for n, shape in wanted.items() if found.get(n, shape) != shape],
    }
    lines = [
        f"{kind}: {'; '.join(names[:_NAMED])}{f'; and {len(names) - _NAMED} more' * (len(names) > _NAMED)}."
        for kind, names in faults.items()
        if names
    ]
    if lines:
        raise InputError(f"{setting}: '{path}' doesn't fit the model. {' '.join(lines)}")


def fill(module: nn.Module, path: Path, setting: str) -> Any:
    """The tensors stay mapped from the file, in its dtypes, so the ranks of a host share one copy."""
    check_fits(module, path, setting)
    with open_weights(path, setting) as file:
        module.load_state_dict({name: file.get_tensor(name) for name in module.state_dict()}, assign=True)
    return module
