"""Exports a run's latest float32 weights in the layout of the model that it started from."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmcot_ds.artifacts import checkpoints
from mmcot_ds.artifacts.files import flush, give_usual_permissions, out_of_space_code
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.core.errors import InputError
from mmcot_ds.models.loading import load_trainable_network
from mmcot_ds.models.opening import open_student


def export(run_dir: Path, target: Path) -> int:
    """Writes the last checkpoint's weights and returns its update. The run's `model.path` supplies everything else."""
    run = RunDirectory(run_dir.expanduser())
    config = run.config()
    checkpoint = checkpoints.require_latest(run)
    with _staging_folder(target.expanduser()) as staging:
        model = load_trainable_network(open_student(config), config.model, config.run.seed)
        trained = {name: parameter for name, parameter in model.network.named_parameters() if parameter.requires_grad}
        checkpoint.check_fits({name: list(parameter.shape) for name, parameter in trained.items()})
        for name, parameter in trained.items():
            parameter.data = checkpoint.master(name)
        model.save(staging)
    return checkpoint.update


@contextmanager
def _staging_folder(target: Path) -> Iterator[Path]:
    """Yields a hidden folder whose files become `target`'s when the block ends. After an error, nothing is left."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"--to: '{target}' exists and is not an empty folder.")
    # A folder that already exists may be a mount point or the working directory, so it is filled and not replaced.
    fills_target = target.exists()
    staging = (target if fills_target else target.parent) / f".incomplete-export-{os.getpid()}"
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"--to: can't write to '{target}': {error.strerror}.") from None
    try:
        yield staging
        for file in filter(Path.is_file, staging.iterdir()):
            give_usual_permissions(file)
            flush(file)
        if fills_target:
            for path in list(staging.iterdir()):
                path.rename(target / path.name)
        else:
            staging.rename(target)
    except Exception as error:
        code = out_of_space_code(error)
        if code is None:
            raise
        raise InputError(f"--to: there is no room for '{target}': {os.strerror(code)}. Nothing was written.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
