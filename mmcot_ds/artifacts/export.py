"""Exports a run's latest float32 weights in the layout of the model that it started from."""

from pathlib import Path

from mmcot_ds.artifacts import checkpoints
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.core.errors import InputError
from mmcot_ds.models.loading import load_trainable_network
from mmcot_ds.models.opening import open_model


def export(run_dir: Path, target: Path) -> int:
    """Writes the last checkpoint's weights and returns its update. The run's `model.path` supplies everything else."""
    run = RunDirectory(run_dir)
    config = run.config()
    checkpoint = checkpoints.require_latest(run)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"--to: '{target}' exists and is not an empty folder.")
    info = open_model(config.model.path, "model.path", config.model, config.rollout)
    model = load_trainable_network(info, config.model, config.run.seed)
    trained = {name: parameter for name, parameter in model.network.named_parameters() if parameter.requires_grad}
    checkpoint.check_fits({name: list(parameter.shape) for name, parameter in trained.items()})
    for name, parameter in trained.items():
        parameter.data = checkpoint.master(name)
    target.mkdir(parents=True, exist_ok=True)
    model.save(target)
    return checkpoint.update
