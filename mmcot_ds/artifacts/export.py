"""Writes a run's latest float32 weights as a transformers model, or as a PEFT adapter for a LoRA run."""

from pathlib import Path

import torch

from mmcot_ds.artifacts import checkpoints
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.errors import InputError
from mmcot_ds.models.loading import attach_lora, load_network
from mmcot_ds.models.source import open_model


def export(run_dir: Path, target: Path) -> int:
    """Returns the update whose weights were written. The run's `model.path` supplies everything but those."""
    run = RunDirectory(run_dir)
    config, checkpoint = run.config(), checkpoints.require_latest(run)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"--to: '{target}' exists and is not an empty folder.")
    source = open_model(config.model.path, "model.path")
    network = load_network(source)
    saved = attach_lora(network, config.model.lora, config.run.seed) if config.model.lora.rank else network
    trained = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    if {n: list(p.shape) for n, p in trained.items()} != {n: p["shape"] for n, p in checkpoint.parameters.items()}:
        raise InputError(f"'{config.model.path}' is no longer the model that '{run_dir}' trained.")
    for name, parameter in trained.items():
        parameter.data = checkpoint.master(name)
    network.config.dtype = torch.float32
    saved.save_pretrained(target)
    source.tokenizer.save_pretrained(target)
    return checkpoint.update
