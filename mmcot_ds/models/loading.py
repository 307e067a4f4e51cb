"""Loads weights, attaches LoRA adapters and visual codes, and makes a Policy of the result."""

import re
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from mmcot_ds.config.schema import LoraConfig, ModelConfig
from mmcot_ds.errors import InputError
from mmcot_ds.models import codes
from mmcot_ds.models.causal_lm import CausalLM
from mmcot_ds.models.policy import Policy
from mmcot_ds.models.source import ModelSource
from mmcot_ds.randomness import generator_for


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
    network = load_network(source)
    if (weights := _code_weights(network, source, seed)) is not None:
        network.add_module(codes.ATTACHED, weights)
    return _as_policy(network.requires_grad_(False), source, vocabulary, config, device)


def trainable_network(source: ModelSource, config: ModelConfig, seed: int) -> tuple[Any, Any]:
    """The transformers model, in which only what trains requires a gradient, and the object that saves it."""
    network = saver = load_network(source)
    weights = _code_weights(network, source, seed)
    for path in (*source.family.detached, *(() if config.vision.train else source.family.tower)):
        network.get_submodule(path).requires_grad_(False)
    if config.lora.rank:
        saver = _attach_lora(network, source, config.lora, seed)
    if weights is not None:
        network.add_module(codes.ATTACHED, weights)
    return network, saver


def load_network(source: ModelSource) -> Any:
    """The unmodified transformers model, in the dtype of its files: nothing is rounded, and nothing widened yet."""
    import transformers

    network, report = getattr(transformers, source.family.auto_class).from_pretrained(
        source.files.location, dtype=_stored_dtype(source), use_safetensors=True,
        output_loading_info=True, ignore_mismatched_sizes=True,
    )  # fmt: skip
    # transformers would fill these with random numbers, and different ones on each rank.
    lacking = sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])])
    if lacking:
        raise InputError(f"{source.files.setting}: weights are missing or misshapen: {', '.join(lacking[:5])}.")
    return network


def _code_weights(network: Any, source: ModelSource, seed: int) -> codes.CodeWeights | None:
    if source.attached is None or source.codec is None:
        return None
    if source.files.find(f"{codes.ATTACHED}.json") is None:
        return codes.attach_new(network, source.codec, source.tokenizer.convert_tokens_to_ids(list(codes.TOKENS)), seed)
    file = source.files.require(f"{codes.ATTACHED}.safetensors")
    return codes.load_attached(file, source.codec, source.width, source.files.setting)


def _stored_dtype(source: ModelSource) -> torch.dtype:
    """Read from the files, since config.json may name a narrower dtype than they hold."""
    found = set()
    for path in source.files.weights():
        try:
            with safe_open(path, "pt") as file:
                found |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise InputError(f"{source.files.setting}: '{path}' is damaged: {error}") from None
    return torch.bfloat16 if found == {"BF16"} else torch.float16 if found == {"F16"} else torch.float32


def _attach_lora(network: Any, source: ModelSource, config: LoraConfig, seed: int) -> Any:
    """Adds float32 adapters to the language model in place, and returns PEFT's wrapper."""
    import peft

    # A vision tower has layers of the same names.
    within_decoder = rf"{re.escape(source.family.decoder)}\.layers\..*\.({'|'.join(config.targets)})"
    settings = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha or config.rank,
        target_modules=within_decoder if source.family.tower else list(config.targets),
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
    fingerprint = _fingerprint(network, source.config.get_text_config())
    for path in source.family.detached:
        parent, _, name = path.rpartition(".")
        delattr(network.get_submodule(parent), name)
    policy = CausalLM(network, source.family, vocabulary, getattr(torch, config.dtype), config.activation_checkpointing)
    _place_frozen(policy, device)
    return LoadedModel(policy, fingerprint)


def _fingerprint(network: nn.Module, config: Any) -> str:
    """Of the weights, and of the settings that our layer reads and no shape reveals."""
    rotary = {key: value for key, value in sorted(config.rope_parameters.items()) if value is not None}
    checksum = zlib.crc32(f"{rotary}{config.rms_norm_eps}{config.num_attention_heads}".encode())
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


def count_parameters(source: ModelSource, config: ModelConfig) -> tuple[int, int]:
    """How many train and how many are frozen, from the shapes alone."""
    import transformers

    with torch.device("meta"):
        loader = getattr(transformers, source.family.auto_class)
        network = loader.from_config(source.config) if hasattr(loader, "from_config") else loader(source.config)
        added = codes.CodeWeights(source.codec, source.width) if source.attached and source.codec else nn.Module()

    def size(module: nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters())

    family = source.family
    if config.lora.rank:
        modules = network.get_submodule(family.decoder).named_modules()
        sides = sum(m.in_features + m.out_features for name, m in modules if name.endswith(config.lora.targets))
        return config.lora.rank * sides + size(added), size(network)
    paths = (*family.detached, *(() if config.vision.train else family.tower))
    frozen = sum(size(network.get_submodule(path)) for path in paths)
    return size(network) - frozen + size(added), frozen
