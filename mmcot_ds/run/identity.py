"""Works out what identifies a job, and compares that with the run that the output folder already holds."""

import hashlib
import json
import logging
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from mmcot_ds import __version__
from mmcot_ds.artifacts import provenance
from mmcot_ds.artifacts.provenance import Provenance
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.config.schema import Config
from mmcot_ds.core.errors import InputError
from mmcot_ds.core.user_code import fingerprint
from mmcot_ds.models.info import ModelInfo
from mmcot_ds.objectives.user_functions import user_entries
from mmcot_ds.run.corrections import read_as_format_1
from mmcot_ds.run.job import Job

logger = logging.getLogger(__name__)

_LIBRARIES = ("torch", "transformers", "tokenizers", "deepspeed", "peft", "numpy", "pillow")
# These are keys of a provenance's environment. A run that was last started with a cache of format 1 has no hash of its
# token ids, and the job that resumes it records what has been corrected since.
_TOKEN_IDS = "token_ids"
_CORRECTIONS = "corrections"
# Increase this whenever the bits of a GPU's forward pass change. A resume then samples its stored rollouts again.
_GPU_KERNELS_VERSION = 4

Comparison = dict[str, Any]  # in the form in which the audit stores it


def job_provenance(job: Job, device: torch.device) -> Provenance:
    """Returns the job's provenance, except for the fingerprints of its weights, which are not loaded yet."""
    contents = {
        "model.tokenizer": _tokenizer_fingerprint(job.student),
        "model.codec": job.student.medium.identity,
        "data.train": _data_fingerprint(job),
        "reward.functions": job.train.rewards.fingerprints,
        "environment.tools": job.environment.fingerprints if job.environment else [],
    }
    contents |= {setting: fingerprint(entry) for setting, entry in user_entries(job.config).items()}
    on_gpu = device.type == "cuda"
    environment = {f"versions.{name}": version(name) for name in _LIBRARIES} | {
        "versions.mmcot-ds": __version__,
        "device": torch.cuda.get_device_name(device) if on_gpu else f"cpu {torch.backends.cpu.get_cpu_capability()}",
        "trainer.microbatch_tokens": job.config.trainer.microbatch_tokens,
        "trainer.ordered_sum": job.config.trainer.ordered_sum,
        _TOKEN_IDS: job.train.packed.token_hash,
    }
    if on_gpu:
        environment["versions.gpu-kernels"] = _GPU_KERNELS_VERSION
    stored = RunDirectory(Path(job.config.run.output_dir).expanduser()).provenance()
    if stored is not None and _TOKEN_IDS not in stored.environment:
        environment[_CORRECTIONS] = _corrections_since_format_1(job)
    return Provenance(provenance.settings(job.config) | contents, environment)


def _data_fingerprint(job: Job) -> str:
    """With weights, it also matters where one source ends and the next begins."""
    if job.config.data.weights is None:
        return job.train.packed.content
    sizes = [len(rows) for rows in job.train.rows_by_source.values()]
    return hashlib.sha256(f"{job.train.packed.content} {sizes}".encode()).hexdigest()


def _corrections_since_format_1(job: Job) -> dict[str, Any]:
    """Returns the hashes that format 1 would have stored for this job's files, and how their reading has changed."""
    before = read_as_format_1(job)
    if before is None:
        return {"identity": {}, "changes": []}
    identity = {
        "model.tokenizer": _tokenizer_fingerprint(before.student),
        "data.train": before.content,
        "data.template_date": None,
    }
    return {"identity": identity, "changes": before.changes}


def _tokenizer_fingerprint(model: ModelInfo) -> str:
    """Hashes only some parts of the tokenizer, since the others hold defaults that differ between library versions."""
    tokenizer = model.tokenizer
    algorithm = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    parts = [
        algorithm.get("vocab"),
        algorithm.get("merges"),
        tokenizer.get_added_vocab(),
        tokenizer.chat_template,
        sorted(model.medium.format.stop_tokens),
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def compare_with_run(run: RunDirectory, actual: Provenance, config: Config) -> Comparison:
    """Returns how the job differs from the one that made the folder's results, if it has any."""
    expected = run.provenance()
    difference = provenance.differences(expected.identity, actual.identity) if expected else {}
    corrections = actual.environment.get(_CORRECTIONS, {"identity": {}, "changes": []})
    for key, value in corrections["identity"].items():
        if key in difference and difference[key]["expected"] == value:  # The file is the same, and its reading isn't.
            del difference[key]
    return {
        "expected": expected and asdict(expected),
        "actual": asdict(actual),
        "difference": difference,
        "refused": [key for key in difference if key not in config.run.allow_changes],
        "corrections": corrections["changes"],
        "environment_difference": provenance.differences(expected.environment, actual.environment) if expected else {},
    }


def refuse_changes(comparison: Comparison, run: RunDirectory) -> None:
    """Refuses a resume that differs in something that `run.allow_changes` doesn't name."""
    if refused := comparison["refused"]:
        lines = provenance.describe(comparison["difference"], refused)
        advice = f"Restore these, choose another --output-dir, or add run.allow_changes={','.join(refused)}"
        raise InputError("\n".join([f"'{run.path}' holds a different run:", *lines, advice]))


def warn_of_changes(comparison: Comparison) -> None:
    if comparison["corrections"]:
        heading = (
            "This run was begun by an earlier release, whose reading of the data has since been corrected. "
            "From here on its prompts or targets change:"
        )
        logger.warning("\n  ".join([heading, *comparison["corrections"]]))
    if lines := provenance.describe(comparison["difference"]):
        logger.warning("\n".join(["Resuming with the changes that run.allow_changes permits:", *lines]))
    if lines := provenance.describe(comparison["environment_difference"]):
        logger.warning("\n".join(["These differ, so the run won't have the bits of an unbroken one:", *lines]))
