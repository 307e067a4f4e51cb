"""Turns trajectories into bytes, to store them, send them between ranks and compare them by hash."""

import hashlib
import json
from dataclasses import fields

import safetensors.torch
import torch
from torch import Tensor

from mmcot_ds.core.trajectory import BLOCK_KINDS, Block, ImageBlock, Trajectory, generated_images


def _tensors_of(block: Block) -> dict[str, Tensor]:
    return {field.name: getattr(block, field.name) for field in fields(block)}


def serialize(trajectories: list[Trajectory]) -> bytes:
    """Returns a safetensors file, laid out as docs/run-directory.md describes. Equal prompts are stored once."""
    tensors = {}
    index = []
    prompt_numbers: dict[bytes, int] = {}
    for number, trajectory in enumerate(trajectories):
        prompt_number = prompt_numbers.setdefault(trajectory.prompt_ids.numpy().tobytes(), len(prompt_numbers))
        tensors[f"prompt.{prompt_number}"] = trajectory.prompt_ids
        for block_number, block in enumerate(trajectory.blocks):
            tensors |= {f"{number}.{block_number}.{name}": tensor for name, tensor in _tensors_of(block).items()}
        index.append(
            {
                "prompt_index": trajectory.prompt_index,
                "group": trajectory.group,
                "sample": trajectory.sample,
                "stop_reason": trajectory.stop_reason,
                "prompt": prompt_number,
                "images": trajectory.prompt_images,
                "blocks": [block.kind for block in trajectory.blocks],
            }
        )
    tensors["index"] = torch.frombuffer(bytearray(json.dumps(index).encode()), dtype=torch.uint8)
    return safetensors.torch.save({name: tensor.clone() for name, tensor in tensors.items()})


def deserialize(data: bytes) -> list[Trajectory]:
    """Reads what `serialize` wrote."""
    tensors = safetensors.torch.load(data)

    def read_block(prefix: str, kind: str) -> Block:
        block_class = BLOCK_KINDS[kind]
        return block_class(**{field.name: tensors[f"{prefix}.{field.name}"] for field in fields(block_class)})

    return [
        Trajectory(
            prompt_index=entry["prompt_index"],
            group=entry["group"],
            sample=entry["sample"],
            prompt_ids=tensors[f"prompt.{entry['prompt']}"],
            blocks=tuple(read_block(f"{number}.{place}", kind) for place, kind in enumerate(entry["blocks"])),
            stop_reason=entry["stop_reason"],
            prompt_images=tuple(entry["images"]),
        )
        for number, entry in enumerate(json.loads(tensors["index"].numpy().tobytes()))
    ]


def draws(trajectory: Trajectory) -> dict[str, Tensor]:
    """Returns every tensor of the trajectory that is promised to be bit-identical, by a name that a report can show."""
    names = ("input_ids", "text_old_log_probs", "sampled_visual_codes", "visual_old_factor_log_probs")
    tensors = {name: getattr(trajectory, name) for name in names}
    for number, block in enumerate(generated_images(trajectory)):
        if not isinstance(block, ImageBlock):  # The names above already cover codes.
            tensors |= {f"{block.kind}s[{number}].{name}": tensor for name, tensor in _tensors_of(block).items()}
    return tensors


def digest(trajectory: Trajectory) -> str:
    """Returns the SHA-256 of the trajectory's ids, codes, latents, pixels and old log-probs."""
    sha = hashlib.sha256()
    for name, tensor in draws(trajectory).items():
        sha.update(f"{name}{list(tensor.shape)}".encode())
        sha.update(tensor.numpy().tobytes())
    return sha.hexdigest()
