"""Prepares what a workload's sides need: its models and prompts, and the choice of its peer."""

import logging
from functools import partial
from importlib.util import find_spec

from filelock import FileLock

from mmcot_ds.commands.benchmark.inputs import WorkloadSpec, write_prompts
from mmcot_ds.commands.benchmark.random_models import SHAPES, write_model
from mmcot_ds.commands.benchmark.timing import Figures, run_isolated

logger = logging.getLogger(__name__)


def prepare_inputs(spec: WorkloadSpec) -> None:
    """Writes the workload's prompts, and any of its models that are not there yet."""
    write_prompts(spec)
    _prepare_model(spec, spec.model)
    if spec.teacher is not None:
        _prepare_model(spec, spec.teacher)


def _prepare_model(spec: WorkloadSpec, name: str) -> None:
    # Two benchmarks may run at once with the same `--work-dir`. One then writes the model while the other waits.
    with FileLock(spec.models_folder / f"{name}.lock"):
        if not (spec.models_folder / name).exists():
            logger.info("Writing random weights for the %s shape", name)
            # Another process writes the model, so that this one holds no memory on the GPU while the sides are timed.
            run_isolated(partial(_write_named_model, spec, name))


def _write_named_model(spec: WorkloadSpec, name: str) -> Figures:
    write_model(spec.models_folder / name, SHAPES[name], spec.device)
    return {}


def can_use_vllm(spec: WorkloadSpec) -> bool:
    return spec.device == "cuda" and find_spec("vllm") is not None
