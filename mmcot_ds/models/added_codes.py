"""The embeddings and the head of visual codes, and the ones that we attach to a model that has none."""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from mmcot_ds.config.schema import CodecConfig
from mmcot_ds.core.errors import InputError
from mmcot_ds.core.randomness import generator_for
from mmcot_ds.layers import decoder
from mmcot_ds.media.codes.codec import Codec

ATTACHED = "image_codes"  # the module's name, and that of its two files in a model's folder
TOKENS = ("<|draw|>", "<|code|>", "<|drawn|>")  # begin, placeholder and end
FORMAT = 1


class Codes(ABC):
    """A view of some of a policy's modules."""

    size: int  # values of each code
    head: nn.Linear  # to [factors x size] logits
    inputs: list[nn.Module]  # what `embed` uses
    outputs: list[nn.Module]  # what `features` uses, and the head

    @abstractmethod
    def embed(self, codes: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
        """[tokens, factors] and each token's place in its image -> [tokens, hidden]."""

    def features(self, hidden: Tensor) -> Tensor:
        return hidden


class CodeWeights(nn.Module):
    def __init__(self, codec: Codec, width: int) -> None:
        super().__init__()
        self.factors, self.size = codec.factors, codec.size
        self.embeddings = nn.Embedding(codec.factors * codec.size, width)
        self.places = nn.Embedding(codec.positions, width)
        self.head = nn.Linear(width, codec.factors * codec.size, bias=False)


class AttachedCodes(Codes):
    """A position's embedding is the sum of its factors' and its place's. Given the past, factors are independent."""

    def __init__(self, weights: CodeWeights) -> None:
        self._weights, self.size, self.head = weights, weights.size, weights.head
        self.inputs, self.outputs = [weights.embeddings, weights.places], [weights.head]
        for module in self.inputs:
            decoder.install(module, decoder.embed)

    def embed(self, codes: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
        offsets = torch.arange(codes.shape[1], device=codes.device) * self.size
        total = self._weights.places(places, dtype).float()
        for factor in self._weights.embeddings(codes + offsets, dtype).unbind(1):  # not sum(), whose order may vary
            total = total + factor
        return total.to(dtype)


@torch.no_grad()
def attach_new(network: Any, codec: Codec, token_ids: list[int], seed: int) -> CodeWeights:
    """Gives the new tokens rows among the model's embeddings, and returns code weights on the same scale."""
    if max(token_ids) >= len(network.get_input_embeddings().weight):
        network.resize_token_embeddings(max(token_ids) + 1, mean_resizing=False)

    def noise(name: str, like: Tensor, rows: int) -> Tensor:
        # In integers, because the bits of a floating-point sum depend on the number of threads.
        sample = like[: min(*token_ids, 4096)].float().abs().mul(2**24).long()
        scale = int(sample.sum()) / sample.numel() / 2**24
        return torch.randn(rows, like.shape[1], generator=generator_for(seed, ATTACHED, name)) * scale

    embeddings, head = network.get_input_embeddings().weight, network.lm_head.weight
    for name, weight in (("head rows", head), ("embedding rows", embeddings)):
        weight[token_ids] = noise(name, weight, len(token_ids)).to(weight.dtype)
    weights = CodeWeights(codec, embeddings.shape[1])
    for name, weight in weights.named_parameters():
        weight.copy_(noise(name, embeddings, len(weight)) / (codec.factors + 1) ** 0.5)
    weights.head.weight.mul_(0.1)  # codes start out about equally likely
    return weights


def load_attached(file: Path, codec: Codec, width: int, setting: str) -> CodeWeights:
    weights = CodeWeights(codec, width)
    try:
        weights.load_state_dict(load_file(file))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(f"{setting}: '{file}' is damaged, or was made for another codec: {error}") from None
    return weights


def save_attached(weights: CodeWeights, codec: CodecConfig, folder: Path) -> None:
    save_file(weights.state_dict(), folder / f"{ATTACHED}.safetensors")
    (folder / f"{ATTACHED}.json").write_text(json.dumps({"format": FORMAT, "codec": codec.model_dump()}, indent=2))


def saved_codec(file: Path, setting: str) -> CodecConfig:
    try:
        record = json.loads(file.read_text())
        version, config = record["format"], CodecConfig(**record["codec"]) if record["format"] == FORMAT else None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{setting}: '{file}' is damaged: {error}") from None
    if config is None:
        raise InputError(
            f"{setting}: '{file}' has format {version}, and this version reads {FORMAT}. Upgrade mmcot-ds."
        )
    return config
