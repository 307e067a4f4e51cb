"""Loads weights, attaches LoRA adapters and visual codes, and makes a Policy of the result."""

import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mmcot_ds.config.schema import ModelConfig
from mmcot_ds.core.randomness import generator_for
from mmcot_ds.models import added_codes as codes
from mmcot_ds.models.bagel.policy import Bagel
from mmcot_ds.models.bagel.sequence_format import FlowProtocol
from mmcot_ds.models.causal_lm import CausalLM
from mmcot_ds.models.info import ModelSource
from mmcot_ds.models.policy import Policy


@dataclass(frozen=True)
class LoadedModel:
    policy: Policy  # its parameters are on the CPU, as they were stored; its buffers are on the device
    fingerprint: str


def load_student(source: ModelSource, config: ModelConfig, seed: int, device: torch.device) -> LoadedModel:
    network, _ = trainable_network(source, config, seed)
    return _as_policy(network, source, source.protocol.vocabulary, config, device)


def load_teacher(
    source: ModelSource, vocabulary: int, config: ModelConfig, seed: int, device: torch.device
) -> LoadedModel:
    network = source.family.load_network(source.files, source.config)
    if (weights := _code_weights(network, source, seed)) is not None:
        network.add_module(codes.ATTACHED, weights)
    return _as_policy(network.requires_grad_(False), source, vocabulary, config, device)


def trainable_network(source: ModelSource, config: ModelConfig, seed: int) -> tuple[Any, Any]:
    """The model, in which only what trains requires a gradient, and the object that saves it."""
    network = saver = source.family.load_network(source.files, source.config)
    weights = _code_weights(network, source, seed)
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(source.family.trains(name, config))
    if config.lora.rank:
        saver = _attach_lora(network, source, config, seed)
    if weights is not None:
        network.add_module(codes.ATTACHED, weights)
    return network, saver


def _code_weights(network: Any, source: ModelSource, seed: int) -> codes.CodeWeights | None:
    if source.attached is None or source.codec is None:
        return None
    if source.files.find(f"{codes.ATTACHED}.json") is None:
        return codes.attach_new(network, source.codec, source.tokenizer.convert_tokens_to_ids(list(codes.TOKENS)), seed)
    file = source.files.require(f"{codes.ATTACHED}.safetensors")
    return codes.load_attached(file, source.codec, source.width, source.files.setting)


def _attach_lora(network: Any, source: ModelSource, config: ModelConfig, seed: int) -> Any:
    """Adds float32 adapters to the language model in place, and returns PEFT's wrapper."""
    import peft

    lora = config.lora
    settings = peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha or lora.rank, **source.family.lora_settings(network, config)
    )
    wrapper = peft.get_peft_model(network, settings)
    for name, parameter in network.named_parameters():
        if ".lora_A." in name and not parameter.is_meta:
            bound = parameter.shape[1] ** -0.5  # PEFT's distribution, but from an address
            parameter.data = torch.empty(parameter.shape).uniform_(-bound, bound, generator=generator_for(seed, name))
    return wrapper


def _as_policy(
    network: Any, source: ModelSource, vocabulary: int, config: ModelConfig, device: torch.device
) -> LoadedModel:
    fingerprint = _fingerprint(network, source.config.get_text_config())
    for path in source.family.detached:
        parent, _, name = path.rpartition(".")
        delattr(network.get_submodule(parent), name)
    dtype, recompute = getattr(torch, config.dtype), config.activation_checkpointing
    policy: Policy
    if isinstance(source.protocol, FlowProtocol):
        policy = Bagel(network, source.family, source.config, source.protocol, dtype, recompute)
    else:
        policy = CausalLM(network, source.family, vocabulary, dtype, recompute)
    _place_frozen(policy, device)
    return LoadedModel(policy, fingerprint)


def _fingerprint(network: nn.Module, config: Any) -> str:
    """Of the weights, and of the settings that our layer reads and no shape reveals."""

    def describe(name: str, parameter: Tensor) -> str:
        data = parameter.detach().contiguous().view(torch.uint8).numpy().data
        return f"{name}{list(parameter.shape)}{zlib.crc32(data)}"

    rotary = {key: value for key, value in sorted(config.rope_parameters.items()) if value is not None}
    with ThreadPoolExecutor(8) as threads:  # this is where the files are first read
        parts = "".join(threads.map(describe, *zip(*network.named_parameters(), strict=True)))
    return f"{zlib.crc32(f'{rotary}{config.rms_norm_eps}{config.num_attention_heads}{parts}'.encode()):08x}"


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


def count_parameters(source: ModelSource, config: ModelConfig) -> tuple[int, int]:
    """How many train and how many are frozen, from the shapes alone."""
    family, network = source.family, source.family.empty_network(source.config)
    with torch.device("meta"):
        added = codes.CodeWeights(source.codec, source.width) if source.attached and source.codec else nn.Module()
    total, extra = (sum(parameter.numel() for parameter in module.parameters()) for module in (network, added))
    if config.lora.rank:
        _attach_lora(network, source, config, 0)
        return sum(p.numel() for p in network.parameters() if p.requires_grad) + extra, total
    trained = sum(p.numel() for name, p in network.named_parameters() if family.trains(name, config))
    return trained + extra, total - trained
