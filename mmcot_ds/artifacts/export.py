"""Writes a run's latest float32 weights as a transformers model, a PEFT adapter, or in BAGEL's layout."""

from pathlib import Path

from mmcot_ds.artifacts import checkpoints
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.core.errors import InputError
from mmcot_ds.models import added_codes as codes
from mmcot_ds.models.bagel.sequence_format import FlowProtocol
from mmcot_ds.models.bagel.spec import save_published
from mmcot_ds.models.info import open_model
from mmcot_ds.models.loading import trainable_network

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def export(run_dir: Path, target: Path) -> int:
    """Returns the update whose weights were written. The run's `model.path` supplies everything but those."""
    run = RunDirectory(run_dir)
    config, checkpoint = run.config(), checkpoints.require_latest(run)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"--to: '{target}' exists and is not an empty folder.")
    source = open_model(config.model.path, "model.path", config.model, config.rollout)
    network, saver = trainable_network(source, config.model, config.run.seed)
    trained = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    checkpoint.check_fits({name: list(parameter.shape) for name, parameter in trained.items()})
    for name, parameter in trained.items():
        parameter.data = checkpoint.master(name)
    target.mkdir(parents=True, exist_ok=True)
    if source.attached is not None:  # in files of their own, so that transformers finds nothing unexpected
        codes.save_attached(getattr(network, codes.ATTACHED), source.attached, target)
        delattr(network, codes.ATTACHED)
    if isinstance(source.protocol, FlowProtocol):  # no other program could load an adapter for it
        for weight in (module.base_layer.weight for module in network.modules() if hasattr(module, "lora_A")):
            weight.data = weight.data.float()
        save_published(network if saver is network else saver.merge_and_unload(), source.files, target)
    elif saver is network:
        network.float().save_pretrained(target)  # frozen weights are widened too, since a folder has one dtype
    else:
        saver.save_pretrained(target, save_embedding_layers=source.attached is not None)
    source.tokenizer.save_pretrained(target)
    if source.family.tower:
        source.files.copy(_PROCESSOR_FILES, target)
    return checkpoint.update
