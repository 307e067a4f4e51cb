"""From a config to a trainer that holds the last checkpoint. It changes nothing that a later resume reads."""

import gc
import hashlib
import json
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from mmcot_ds import __version__
from mmcot_ds.artifacts import checkpoints, provenance
from mmcot_ds.artifacts.phases import Phases
from mmcot_ds.artifacts.provenance import Provenance
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.artifacts.tracking import wandb_mode
from mmcot_ds.config.schema import Config
from mmcot_ds.core.errors import InputError
from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.run.job import Job, prepare_job
from mmcot_ds.run.job_models import load_models
from mmcot_ds.run.trainer import Trainer

logger = logging.getLogger(__name__)

_LIBRARIES = ("torch", "transformers", "tokenizers", "deepspeed", "peft", "numpy", "pillow")
Observer = Callable[[dict[str, Any]], None]


@dataclass(frozen=True)
class Started:
    job: Job
    run: RunDirectory
    provenance: Provenance
    done: int  # updates
    damaged: list[Path]  # checkpoints after that
    trainer: Trainer | None  # None if there is nothing left to do
    wandb_mode: str  # on the main rank


def start(
    config: Config, context: ProcessContext, cleanup: ExitStack, phases: Phases, observer: Observer | None = None
) -> Started:
    """`cleanup` gets the run's lock. On each rank, `observer` sees the whole comparison before it is judged."""
    run = RunDirectory(Path(config.run.output_dir).expanduser())
    provenance.check_allowed_names(config)
    # A second writer is refused at once, but a new folder is made only for a job that is sound.
    if claimed := context.is_main and run.path.exists():
        cleanup.enter_context(run.claim())
    context.barrier()
    job = prepare_job(config, context.device, context.world_size, context.shares_gpu)
    config, found, mode = job.config, _provenance(job, context), "disabled"
    if context.is_main:
        mode = wandb_mode(config.tracking)
        if not claimed:
            cleanup.enter_context(run.claim())
        for split in filter(None, (job.train, job.eval)):
            if skipped := split.skipped:
                logger.warning(
                    "Skipping %d of %d rows as too long. The first: %s", len(skipped), len(split.rows), skipped[0]
                )
    context.barrier()
    if observer is None:
        _refuse_changes(_compare(run, found, config), run)
    if config.trainer.memory_profile:
        phases.profile_into(run.memory, job.student.codec.positions if job.student.codec else None)
    with phases("load"):
        models = load_models(job, context.device)
    found = Provenance(found.identity | models.fingerprints, found.environment)
    comparison = _compare(run, found, config)
    if observer is not None:
        observer(comparison)
    provenance.check_ranks_agree(context.share(found.identity))
    _refuse_changes(comparison, run)
    checkpoint, damaged = checkpoints.latest_sound(run, context)
    if (done := checkpoint.update if checkpoint else 0) > config.run.updates:
        raise InputError(f"run.updates is {config.run.updates}, but '{run.path}' has already done {done}.")
    if context.is_main and done < config.run.updates:
        _warn_of_changes(comparison)
    trainer = None
    if done < config.run.updates or observer is not None:
        if checkpoint is not None:
            checkpoint.check_fits({name: list(p.shape) for name, p in models.student.named_parameters()})
        with phases("shard"):
            trainer = Trainer(job, models, context, checkpoint, phases)
    if context.device.type == "cuda":
        # A full collection visits every object of torch and transformers, and so idles the GPU for about 0.4 s.
        gc.collect()
        gc.freeze()
        cleanup.callback(gc.unfreeze)
    return Started(job, run, found, done, damaged, trainer, mode)


def _provenance(job: Job, context: ProcessContext) -> Provenance:
    """All but the weights, which are not loaded yet."""
    student, device = job.student, context.device
    tokenizer = json.loads(student.tokenizer.backend_tokenizer.to_str())
    # Its other parts are defaults that differ between versions of the library.
    parts = [tokenizer["model"].get("vocab"), tokenizer["model"].get("merges"), student.tokenizer.get_added_vocab()]
    parts += [student.tokenizer.chat_template, sorted(student.protocol.stop_tokens)]
    contents = {
        "model.tokenizer": hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest(),
        "model.codec": student.drawing_identity,
        "data.train": job.train.packed.content,
        "reward.functions": job.train.judge.fingerprints,
    }
    environment = {f"versions.{name}": version(name) for name in _LIBRARIES} | {
        "versions.mmcot-ds": __version__,
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"cpu {torch.backends.cpu.get_cpu_capability()}",
        "trainer.microbatch_tokens": job.config.trainer.microbatch_tokens,
        "trainer.ordered_sum": job.config.trainer.ordered_sum,
    }
    return Provenance(provenance.settings(job.config) | contents, environment)


def _compare(run: RunDirectory, found: Provenance, config: Config) -> dict[str, Any]:
    expected = run.provenance()
    difference = provenance.differences(expected.identity, found.identity) if expected else {}
    return {
        "expected": expected and asdict(expected),
        "actual": asdict(found),
        "difference": difference,
        "refused": [key for key in difference if key not in config.run.allow_changes],
        "environment_difference": provenance.differences(expected.environment, found.environment) if expected else {},
    }


def _refuse_changes(comparison: dict[str, Any], run: RunDirectory) -> None:
    if refused := comparison["refused"]:
        lines = provenance.describe(comparison["difference"], refused)
        advice = f"Restore these, choose another --output-dir, or add run.allow_changes={','.join(refused)}"
        raise InputError("\n".join([f"'{run.path}' holds a different run:", *lines, advice]))


def _warn_of_changes(comparison: dict[str, Any]) -> None:
    if lines := provenance.describe(comparison["difference"]):
        logger.warning("\n".join(["Resuming with the changes that run.allow_changes permits:", *lines]))
    if lines := provenance.describe(comparison["environment_difference"]):
        logger.warning("\n".join(["These differ, so the run won't have the bits of an unbroken one:", *lines]))
