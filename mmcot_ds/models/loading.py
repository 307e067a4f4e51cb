"""Loads weights, attaches LoRA adapters, and makes a Policy of the result."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from mmcot_ds.config.schema import LoraConfig, ModelConfig
from mmcot_ds.errors import InputError
from mmcot_ds.models.policy import Policy
from mmcot_ds.models.source import ModelSource
from mmcot_ds.randomness import generator_for


@dataclass(frozen=True)
class LoadedModel:
    policy: Policy  # its parameters are on the CPU, as they were stored; its buffers are on the device
    fingerprint: str  # of the names, shapes and bytes of all weights


def load_student(source: ModelSource, config: ModelConfig, seed: int, device: torch.device) -> LoadedModel:
    network = load_network(source)
    if config.lora.rank:
        attach_lora(network, config.lora, seed)
    return _as_policy(network, source, source.vocabulary, config, device)


def load_teacher(source: ModelSource, vocabulary: int, config: ModelConfig, device: torch.device) -> LoadedModel:
    return _as_policy(load_network(source).requires_grad_(False), source, vocabulary, config, device)


def load_network(source: ModelSource) -> Any:
    """The unmodified transformers model, in the dtype of its files: nothing is rounded, and nothing widened yet."""
    from transformers import AutoModelForCausalLM

    network, report = AutoModelForCausalLM.from_pretrained(
        source.location, dtype=_stored_dtype(source), use_safetensors=True,
        output_loading_info=True, ignore_mismatched_sizes=True,
    )  # fmt: skip
    # transformers would fill these with random numbers, and different ones on each rank.
    lacking = sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])])
    if lacking:
        raise InputError(f"{source.setting}: weights are missing or misshapen: {', '.join(lacking[:5])}.")
    return network


def weight_files(source: ModelSource) -> list[Path]:
    from transformers.utils import cached_file

    def fetch(name: str) -> Path | None:
        path = cached_file(source.location, name, _raise_exceptions_for_missing_entries=False)
        return None if path is None else Path(path)

    if single := fetch("model.safetensors"):
        return [single]
    index = fetch("model.safetensors.index.json")
    names = sorted(set(json.loads(index.read_text())["weight_map"].values())) if index else ["model.safetensors"]
    paths = []
    for name in names:
        if (path := fetch(name)) is None:
            raise InputError(f"{source.setting}: '{source.location}' has no {name}. Only safetensors are read.")
        paths.append(path)
    return paths


def _stored_dtype(source: ModelSource) -> torch.dtype:
    """Read from the files, since config.json may name a narrower dtype than they hold."""
    found = set()
    for path in weight_files(source):
        try:
            with safe_open(path, "pt") as file:
                found |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise InputError(f"{source.setting}: '{path}' is damaged: {error}") from None
    return torch.bfloat16 if found == {"BF16"} else torch.float16 if found == {"F16"} else torch.float32


def attach_lora(network: Any, config: LoraConfig, seed: int) -> Any:
    """Adds float32 adapters to `network` in place, and returns PEFT's wrapper."""
    import peft

    settings = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha or config.rank,
        target_modules=list(config.targets),
        task_type="CAUSAL_LM",
    )
    wrapper = peft.get_peft_model(network, settings)
    for name, parameter in network.named_parameters():
        if ".lora_A." in name:
            bound = parameter.shape[1] ** -0.5  # PEFT's distribution, but from an address
            parameter.data = torch.empty(parameter.shape).uniform_(-bound, bound, generator=generator_for(seed, name))
    return wrapper


def _as_policy(
    network: Any, source: ModelSource, vocabulary: int, config: ModelConfig, device: torch.device
) -> LoadedModel:
    fingerprint = _fingerprint(network)
    policy = source.family(network, vocabulary, getattr(torch, config.dtype), config.activation_checkpointing)
    _place_frozen(policy, device)
    return LoadedModel(policy, fingerprint)


def _fingerprint(network: nn.Module) -> str:
    checksum = 0
    for name, parameter in network.named_parameters():
        checksum = zlib.crc32(f"{name}{list(parameter.shape)}".encode(), checksum)
        checksum = zlib.crc32(parameter.detach().contiguous().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _place_frozen(policy: Policy, device: torch.device) -> None:
    """Moves buffers to the device, and turns frozen parameters into buffers in the compute dtype, keeping ties."""
    placed: dict[Tensor, Tensor] = {}
    for module in policy.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.requires_grad:
                if parameter not in placed:
                    placed[parameter] = parameter.detach().to(device, policy.dtype, copy=True)
                delattr(module, name)
                module.register_buffer(name, placed[parameter], persistent=False)
