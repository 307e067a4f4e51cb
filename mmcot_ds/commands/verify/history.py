"""Several updates under the ordered sum: hashes everything that each leaves behind, and finds where two runs part."""

import hashlib
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from mmcot_ds.artifacts.files import write_atomically
from mmcot_ds.artifacts.phases import peak_memory_gib
from mmcot_ds.commands.verify.plain import PlainBackend
from mmcot_ds.commands.verify.workers import RESULT, wake_adapters
from mmcot_ds.config.schema import Config
from mmcot_ds.core.trajectory import digest
from mmcot_ds.parallel.backend import Shard
from mmcot_ds.parallel.context import ProcessContext, join_ranks
from mmcot_ds.run.job import prepare_job
from mmcot_ds.run.job_models import load_models
from mmcot_ds.run.trainer import Trainer

_FIGURES = ("loss", "grad_norm")


def run_history(config: Config, folder: Path, plain: bool = False) -> None:
    with join_ranks(config.parallel) as context:
        job = prepare_job(config, context.device, context.world_size, context.shares_gpu)
        models = load_models(job, context.device)
        wake_adapters(models.student)
        trainer, updates, seconds = Trainer(job, models, context, shard=PlainBackend if plain else None), [], 0.0
        for update in range(1, config.run.updates + 1):
            start = time.perf_counter()
            result = trainer.update(update)
            seconds += time.perf_counter() - start
            draws = context.share([[*t.key, digest(t)] for group in result.groups for t in group])
            updates.append(
                {
                    "rollouts": [sha for *_, sha in sorted(entry for rank in draws for entry in rank)],
                    "state": _hash_state(trainer.backend.shards(), trainer.averages, context),
                    **{name: result.metrics[name] for name in (*_FIGURES, "logprob_gap", "skipped_steps")},
                }
            )
        memory = max(context.share(peak_memory_gib(context.device)))
        if context.is_main:
            overall = hashlib.sha256(json.dumps(updates, sort_keys=True).encode()).hexdigest()
            record = {"updates": updates, "sha256": overall, "seconds": seconds, "peak_memory_gib": memory}
            write_atomically(folder / RESULT, json.dumps(record))


def _hash_state(shards: list[Shard], averages: Mapping[str, Tensor], context: ProcessContext) -> dict[str, str]:
    """SHA-256 of each whole tensor, by kind/name. Ranks take turns, so none holds more than one tensor at a time."""
    runs = [
        (f"{kind}/{shard.name}", shard.start, values)
        for kind in ("exp_avg", "exp_avg_sq", "master", "average")
        for shard in shards
        if (values := averages.get(shard.name) if kind == "average" else getattr(shard, kind)) is not None
    ]
    size, hashes = context.world_size, {}
    for first in range(0, len(runs), size):
        turn = runs[first : first + size]
        parts = [start.to_bytes(8) + values.cpu().numpy().tobytes() for _, start, values in turn]
        received = parts if size == 1 else context.exchange(parts + [bytes(8)] * (size - len(turn)))
        if context.rank < len(turn):
            sha = hashlib.sha256()
            for part in sorted(received, key=lambda part: part[:8]):
                sha.update(memoryview(part)[8:])
            hashes[turn[context.rank][0]] = sha.hexdigest()
    everyone = {key: sha for rank in context.share(hashes) for key, sha in rank.items()}
    return {key: everyone[key] for key, *_ in runs}


def first_difference(expected: list[dict[str, Any]], actual: list[dict[str, Any]]) -> str | None:
    for number, (wanted, found) in enumerate(zip(expected, actual, strict=True), 1):
        pairs = enumerate(zip(wanted["rollouts"], found["rollouts"], strict=True))
        faults = [f"trajectory {index} differs" for index, (left, right) in pairs if left != right][:1]
        if differing := [key for key, sha in wanted["state"].items() if found["state"].get(key) != sha]:
            kind, _, name = differing[0].partition("/")
            faults.append(f"the {kind} of {name} differs ({len(differing)} of {len(wanted['state'])} tensors do)")
        faults += [
            f"{name} is {found[name]!r}, and {wanted[name]!r} in the plain process"
            for name in _FIGURES
            if repr(found[name]) != repr(wanted[name])
        ]
        if found["logprob_gap"] != 0:
            faults.append(f"logprob_gap is {found['logprob_gap']:.3g}")
        if faults:
            return f"in update {number}, {'; '.join(faults)}"
    return None
