"""Fills a module from a safetensors file, which must hold exactly the module's tensors."""

from pathlib import Path
from typing import Any

from torch import nn

from mmcot_ds.core.errors import InputError
from mmcot_ds.models.files import open_weights

_FAULTS_NAMED = 5  # of each kind, in an error message


def stored_shapes(path: Path, setting: str) -> dict[str, list[int]]:
    """Returns the shape of each tensor in the file, from its header alone."""
    shapes = {}
    with open_weights(path, setting) as file:
        for name in file.keys():  # noqa: SIM118
            tensor = file.get_slice(name)
            if tensor.get_dtype() not in ("F32", "BF16", "F16"):
                raise InputError(f"{setting}: in '{path}', {name} is {tensor.get_dtype()}, which is not supported.")
            shapes[name] = tensor.get_shape()
    return shapes


def check_fits(module: nn.Module, path: Path, setting: str) -> None:
    """Checks that the file has each of the module's parameters in its shape, and nothing else."""
    stored = stored_shapes(path, setting)
    wanted = {name: list(parameter.shape) for name, parameter in module.named_parameters()}
    misshapen = [name for name, shape in wanted.items() if stored.get(name, shape) != shape]
    faults = {
        "Missing": [name for name in wanted if name not in stored],
        "Extra": [name for name in stored if name not in wanted],
        "Misshapen": [f"{name} is {stored[name]}, not {wanted[name]}" for name in misshapen],
    }
    sentences = [f"{kind}: {_first_few(items)}." for kind, items in faults.items() if items]
    if sentences:
        raise InputError(f"{setting}: '{path}' doesn't fit the model. {' '.join(sentences)}")


def _first_few(items: list[str]) -> str:
    rest = [f"and {len(items) - _FAULTS_NAMED} more"] if len(items) > _FAULTS_NAMED else []
    return "; ".join(items[:_FAULTS_NAMED] + rest)


def fill(module: nn.Module, path: Path, setting: str) -> Any:
    """Gives the module the file's tensors. They stay memory-mapped, so the ranks of a host share one copy."""
    check_fits(module, path, setting)
    with open_weights(path, setting) as file:
        module.load_state_dict({name: file.get_tensor(name) for name in module.state_dict()}, assign=True)
    return module
