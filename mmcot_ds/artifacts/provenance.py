"""What identifies a run: the settings and inputs that change its result."""

from collections.abc import Sequence
from typing import Any

from mmcot_ds.config.loader import flatten
from mmcot_ds.config.schema import Config
from mmcot_ds.errors import InputError

Identity = dict[str, Any]

# How a run is executed or observed. Files count by their content, so their paths are here too.
_FREE = (
    "run.updates", "run.output_dir", "model.path", "model.activation_checkpointing", "teacher.path", "data.train",
    "data.eval", "rollout.scheduling", "rollout.cache_autocast", "rollout.slots", "rollout.cuda_graphs",
    "rollout.release_memory", "teacher.shard", "trainer.microbatch_tokens", "eval.", "checkpoint.", "parallel.",
    "tracking.", "data.cache_root", "data.max_image_pixels", "model.codec.",
)  # fmt: skip


def settings(config: Config) -> Identity:
    identity = {key: value for key, value in flatten(config).items() if not key.startswith(_FREE)}
    return identity | {"reward.functions": [spec.rpartition(":")[2] for spec in config.reward.functions]}


def differences(expected: Identity, actual: Identity) -> list[str]:
    """A key on one side only is not yet known there, or is newer than the run. Loss components are the exception."""
    keys = [key for key in expected | actual if (key in expected and key in actual) or key.startswith("loss.")]
    return [
        f"  {key}: expected {expected.get(key, 0)!r}, actual {actual.get(key, 0)!r}"
        for key in keys
        if expected.get(key, 0) != actual.get(key, 0)
    ]


def check_ranks_agree(identities: Sequence[Identity]) -> None:
    for rank, identity in enumerate(identities):
        if lines := differences(identities[0], identity):
            raise InputError("\n".join([f"Rank {rank} was given another job than rank 0:", *lines]))
