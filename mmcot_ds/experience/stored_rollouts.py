"""Stores an update's rollouts and verdicts as they arise, and takes back those that an earlier attempt left."""

import hashlib
import json
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from mmcot_ds.artifacts import rollouts
from mmcot_ds.artifacts.provenance import Provenance
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.core.trajectory import Groups
from mmcot_ds.parallel.backend import Shard
from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.rewards.manager import RewardManager, Verdict
from mmcot_ds.rollout.engine import RolloutBatch

_DECIDE_DRAWS = ("run.seed", "model.", "data.", "rollout.", "versions.", "device")
_DECIDE_VERDICTS = ("reward.", "routing.threshold")


class Ledger:
    """Keeps nothing. The trainer calls these on every rank, in this order."""

    def recall(self, batch: RolloutBatch, shards: list[Shard]) -> Groups | None:
        """This rank's groups, if every rank has its own from these very weights."""
        return None

    def store(self, groups: Groups) -> None:
        pass

    def judge(self, judge: RewardManager, groups: Groups) -> list[list[Verdict]]:
        return judge.judge(groups)

    def store_divergences(self, divergences: Mapping[tuple[int, int, str], Tensor]) -> None:
        pass


class RunLedger(Ledger):
    def __init__(
        self,
        run: RunDirectory,
        update: int,
        provenance: Provenance,
        context: ProcessContext,
        safe_point: Callable[[], None],
    ) -> None:
        """`safe_point` is called once rollouts are stored, and once verdicts are: the weights have not moved yet."""
        self._run, self._update, self._provenance, self._context = run, update, provenance, context
        self._part, self._safe_point = run.rollouts(update) / f"rank-{context.rank:05d}", safe_point
        self._source: dict[str, str | int] = {}
        self._known: dict[int, list[Verdict]] = {}

    def recall(self, batch: RolloutBatch, shards: list[Shard]) -> Groups | None:
        context, drawn = self._context, self._provenance.digest(*_DECIDE_DRAWS)
        self._source = {
            "samples": len(batch),
            "draws": hashlib.sha256(f"{_checksums(shards, context)}{drawn}".encode()).hexdigest()[:32],
            "verdicts": self._provenance.digest(*_DECIDE_VERDICTS),
        }
        own = range(context.rank, len(batch.prompts), context.world_size)
        groups, self._known = rollouts.salvage(self._run.superseded(self._update), self._source, own, batch.samples)
        return [groups[group] for group in own] if all(context.share(len(groups) == len(own))) else None

    def store(self, groups: Groups) -> None:
        rollouts.store(self._part, groups, self._source)
        self._safe_point()

    def judge(self, judge: RewardManager, groups: Groups) -> list[list[Verdict]]:
        known, new = self._known, [group for group in groups if group[0].group not in self._known]
        found = judge.judge(new, lambda group, verdicts: rollouts.append_verdicts(self._part, group, verdicts))
        known |= {group[0].group: verdicts for group, verdicts in zip(new, found, strict=True)}
        verdicts = [known[group[0].group] for group in groups]
        rollouts.store_verdicts(self._part, groups, verdicts)
        self._safe_point()
        return verdicts

    def store_divergences(self, divergences: Mapping[tuple[int, int, str], Tensor]) -> None:
        rollouts.store_divergences(self._part.with_name(f"teacher-{self._context.rank:05d}"), divergences)


def _checksums(shards: list[Shard], context: ProcessContext) -> str:
    """Each parameter's bits added up as integers, which doesn't depend on where the shards are cut."""
    own = torch.stack([shard.master.view(torch.int32).sum(dtype=torch.int32) for shard in shards]).tolist()
    return json.dumps([sum(parts) % 2**32 for parts in zip(*context.share(own), strict=True)])
