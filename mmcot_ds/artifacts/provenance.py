"""What identifies a run: the settings and inputs that change its result."""

import hashlib
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from mmcot_ds.config.loader import flatten
from mmcot_ds.config.schema import LOSS_COMPONENTS, Config
from mmcot_ds.core.errors import InputError, suggest

Identity = dict[str, Any]

# How a run is executed or observed.
_FREE = (
    "run.updates", "run.output_dir", "run.allow_changes", "model.activation_checkpointing", "teacher.shard",
    "data.eval", "data.cache_root", "data.max_image_pixels", "rollout.scheduling", "rollout.cache_autocast",
    "rollout.slots", "rollout.cuda_graphs", "rollout.release_memory", "trainer.microbatch_tokens",
    "data.train_split", "data.eval_split", "reward.timeout_seconds", "reward.concurrency", "reward.threads",
    "reward.judge.url", "reward.judge.key_variable", "reward.judge.retries", "reward.judge.request_seconds",
    "trainer.ordered_sum", "trainer.memory_profile", "eval.", "checkpoint.", "parallel.", "tracking.",
)  # fmt: skip
# These name files, which count by their content and may move.
CONTENTS = ("model.path", "model.tokenizer", "model.codec", "teacher.path", "data.train", "reward.functions")


@dataclass(frozen=True)
class Provenance:
    identity: Identity  # a resume that differs in this is refused
    environment: Identity  # and in this, warned of: it may change the last bits

    def digest(self, *prefixes: str) -> str:
        """Of the keys that begin so."""
        chosen = {key: x for key, x in (self.identity | self.environment).items() if key.startswith(prefixes)}
        return hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:32]


def settings(config: Config) -> Identity:
    weights = {f"loss.{name}": config.components.get(name, 0.0) for name in LOSS_COMPONENTS}
    return {key: value for key, value in flatten(config).items() if not key.startswith(_FREE + CONTENTS)} | weights


def check_allowed_names(config: Config) -> None:
    known = [*settings(config), *CONTENTS]
    for key in config.run.allow_changes:
        if key not in known and not key.startswith(_FREE):
            raise InputError(f"run.allow_changes: '{key}' is nothing that a resume checks. {suggest(key, known)}")


def differences(expected: Identity, actual: Identity) -> dict[str, dict[str, Any]]:
    """A key on one side only is not yet known there, or is newer than the run."""
    keys = [key for key in expected if key in actual and expected[key] != actual[key]]
    return {key: {"expected": expected[key], "actual": actual[key]} for key in keys}


def describe(found: dict[str, dict[str, Any]], keys: Collection[str] | None = None) -> list[str]:
    return [
        f"  {key}{' (content)' * (key in CONTENTS)}: expected {both['expected']!r}, actual {both['actual']!r}"
        for key, both in found.items()
        if keys is None or key in keys
    ]


def check_ranks_agree(identities: Sequence[Identity]) -> None:
    for rank, identity in enumerate(identities):
        if lines := describe(differences(identities[0], identity)):
            raise InputError("\n".join([f"Rank {rank} was given another job than rank 0:", *lines]))
