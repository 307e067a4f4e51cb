"""What a rollout produces, and what every other part reads."""

import hashlib
import json
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

StopReason = Literal["eos", "length"]


class Prompt(NamedTuple):
    ids: Tensor  # [tokens] int64
    images: tuple[str, ...] = ()  # their keys in the packed cache

    @property
    def key(self) -> tuple[bytes, tuple[str, ...]]:
        """Equal for equal prompts."""
        return self.ids.numpy().tobytes(), self.images


@dataclass(frozen=True, eq=False)
class TextBlock:
    """A run of sampled text tokens."""

    token_ids: Tensor  # [tokens] int64
    old_log_probs: Tensor  # [tokens] float32


@dataclass(frozen=True, eq=False)
class ImageBlock:
    """A generated image. The tokens that hold its place in the sequence are forced, and carry no loss."""

    token_ids: Tensor  # [tokens] int64: a placeholder for each position, before the last
    codes: Tensor  # [positions, factors] int64
    old_factor_log_probs: Tensor  # [positions, factors] float32


@dataclass(frozen=True, eq=False)
class FlowBlock:
    """An image made by flow matching. Its actions are the steps of a window; its tokens are forced."""

    token_ids: Tensor  # [tokens] int64: the places in which it is fed back, if it is
    times: Tensor  # [steps + 1] float32
    states: Tensor  # [steps + 1, latent tokens, 64] float32: the latent at each of those times
    old_log_probs: Tensor  # [steps] float32
    latent: Tensor  # [latent tokens, 64] float32: at time 0
    pixels: Tensor  # [height, width, 3] uint8
    context_latent: Tensor  # [tokens, 64] float32: the pixels encoded again, as fed back; empty if they were not


Block = TextBlock | ImageBlock | FlowBlock
_BLOCK_KINDS: dict[str, type[Block]] = {"text": TextBlock, "image": ImageBlock, "flow": FlowBlock}


@dataclass(frozen=True, eq=False)
class Trajectory:
    """One sample for one prompt. Its tensors are on the CPU."""

    prompt_index: int  # the data row
    group: int  # the prompt's place in the batch
    sample: int  # this trajectory's place in the group
    prompt_ids: Tensor  # [prompt_length] int64
    blocks: tuple[Block, ...]  # the response
    stop_reason: StopReason
    prompt_images: tuple[str, ...] = ()  # a hash of each image's file

    @property
    def prompt(self) -> Prompt:
        return Prompt(self.prompt_ids, self.prompt_images)

    def after(self, prompt: Prompt) -> "Trajectory":
        """The same response to another prompt."""
        return replace(self, prompt_ids=prompt.ids, prompt_images=prompt.images)

    @property
    def images(self) -> list[ImageBlock]:
        return [block for block in self.blocks if isinstance(block, ImageBlock)]

    @property
    def flows(self) -> list[FlowBlock]:
        return [block for block in self.blocks if isinstance(block, FlowBlock)]

    @property
    def drawn(self) -> int:
        """How many images, of either kind."""
        return sum(not isinstance(block, TextBlock) for block in self.blocks)

    @property
    def text_blocks_after_images(self) -> list[tuple[TextBlock, int]]:
        """Each text block, and how many images were drawn before it."""
        drawn = accumulate(not isinstance(block, TextBlock) for block in self.blocks)
        return [(block, int(n)) for block, n in zip(self.blocks, drawn, strict=True) if isinstance(block, TextBlock)]

    @property
    def key(self) -> tuple[int, int]:
        """Its place in the batch."""
        return self.group, self.sample

    @property
    def actions(self) -> dict[str, int]:
        """How many were sampled, in each modality."""
        image = sum(len(image.codes) for image in self.images) + sum(len(flow.old_log_probs) for flow in self.flows)
        return {"text": len(self.text_positions), "image": image}

    @property
    def valid(self) -> bool:
        """Whether the model ended the response by itself."""
        return self.stop_reason == "eos"

    @property
    def prompt_length(self) -> int:
        return len(self.prompt_ids)

    @cached_property
    def input_ids(self) -> Tensor:
        """Prompt and response."""
        return torch.cat([self.prompt_ids, *(block.token_ids for block in self.blocks)])

    @cached_property
    def text_positions(self) -> Tensor:
        """Where the sampled text tokens are in `input_ids`."""
        spans = [range(end - len(b.token_ids), end) for b, end in self._ends() if isinstance(b, TextBlock)]
        return torch.tensor([position for span in spans for position in span], dtype=torch.int64)

    @cached_property
    def code_positions(self) -> Tensor:
        """Where the placeholders of the sampled codes are in `input_ids`."""
        spans = [range(end - 1 - len(b.codes), end - 1) for b, end in self._ends() if isinstance(b, ImageBlock)]
        return torch.tensor([position for span in spans for position in span], dtype=torch.int64)

    def _ends(self) -> list[tuple[Block, int]]:
        ends = accumulate(len(block.token_ids) for block in self.blocks)
        return [(block, self.prompt_length + end) for block, end in zip(self.blocks, ends, strict=True)]

    @property
    def text_ids(self) -> Tensor:
        """The sampled text tokens."""
        return self.input_ids[self.text_positions]

    @property
    def text_old_log_probs(self) -> Tensor:
        """One for each sampled text token."""
        parts = [block.old_log_probs for block in self.blocks if isinstance(block, TextBlock)]
        return torch.cat(parts) if parts else torch.empty(0)

    @property
    def sampled_visual_codes(self) -> Tensor:
        """[positions, factors], over all images."""
        parts = [image.codes for image in self.images]
        return torch.cat(parts) if parts else torch.empty(0, 0, dtype=torch.int64)

    @property
    def visual_old_factor_log_probs(self) -> Tensor:
        """[positions, factors], over all images."""
        parts = [image.old_factor_log_probs for image in self.images]
        return torch.cat(parts) if parts else torch.empty(0, 0)


Groups = list[list[Trajectory]]


def draws(trajectory: Trajectory) -> dict[str, Tensor]:
    """Everything that is promised to be bit-identical."""
    names = ("input_ids", "text_old_log_probs", "sampled_visual_codes", "visual_old_factor_log_probs")
    return {name: getattr(trajectory, name) for name in names} | {
        f"flows[{number}].{field.name}": getattr(flow, field.name)
        for number, flow in enumerate(trajectory.flows)
        for field in fields(flow)
    }


def digest(trajectory: Trajectory) -> str:
    """SHA-256 of the bytes of the trajectory's ids, visual codes, latents and old log-probs."""
    sha = hashlib.sha256()
    for name, tensor in draws(trajectory).items():
        sha.update(f"{name}{list(tensor.shape)}".encode())
        sha.update(tensor.numpy().tobytes())
    return sha.hexdigest()


def serialize(trajectories: list[Trajectory]) -> bytes:
    """A safetensors file, laid out as docs/run-directory.md describes. It serves for storage and between ranks."""
    kinds = {cls: kind for kind, cls in _BLOCK_KINDS.items()}
    tensors, index = {}, []
    prompts: dict[bytes, int] = {}
    for i, trajectory in enumerate(trajectories):
        prompt = prompts.setdefault(trajectory.prompt_ids.numpy().tobytes(), len(prompts))
        tensors[f"prompt.{prompt}"] = trajectory.prompt_ids
        for j, block in enumerate(trajectory.blocks):
            tensors |= {f"{i}.{j}.{field.name}": getattr(block, field.name) for field in fields(block)}
        entry = {name: getattr(trajectory, name) for name in ("prompt_index", "group", "sample", "stop_reason")}
        index.append(
            entry
            | {
                "prompt": prompt,
                "images": trajectory.prompt_images,
                "blocks": [kinds[type(block)] for block in trajectory.blocks],
            }
        )
    tensors["index"] = torch.frombuffer(bytearray(json.dumps(index).encode()), dtype=torch.uint8)
    return safetensors.torch.save({name: tensor.clone() for name, tensor in tensors.items()})


def deserialize(data: bytes) -> list[Trajectory]:
    tensors = safetensors.torch.load(data)
    trajectories = []
    for i, entry in enumerate(json.loads(tensors["index"].numpy().tobytes())):
        classes = [_BLOCK_KINDS[kind] for kind in entry.pop("blocks")]
        blocks = tuple(cls(*(tensors[f"{i}.{j}.{f.name}"] for f in fields(cls))) for j, cls in enumerate(classes))
        ids, images = tensors[f"prompt.{entry.pop('prompt')}"], tuple(entry.pop("images"))
        trajectories.append(Trajectory(prompt_ids=ids, prompt_images=images, blocks=blocks, **entry))
    return trajectories
