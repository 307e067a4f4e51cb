"""The rollout side of the trainer: a plain copy of the policy, kept up to date with the sharded one."""

from functools import partial

import torch

from mmcot_ds.config.schema import RolloutConfig
from mmcot_ds.core.trajectory import Trajectory
from mmcot_ds.media.sequence_format import TokenProtocol
from mmcot_ds.models.policy import Policy
from mmcot_ds.parallel.backend import Backend
from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.parallel.gather import WeightGatherer, master_pieces
from mmcot_ds.rollout.engine import RolloutBatch, RolloutEngine
from mmcot_ds.rollout.scheduling import DynamicSchedule, Schedule, StaticSchedule


def sample_share(
    engine: RolloutEngine, config: RolloutConfig, context: ProcessContext, batch: RolloutBatch
) -> list[Trajectory]:
    """This rank's part of the batch."""
    schedule: Schedule = StaticSchedule(len(batch), context.rank, context.world_size)
    if config.scheduling == "dynamic":
        schedule = DynamicSchedule(len(batch), context.world_size, context.new_counter())
    return engine.generate(batch, schedule)


class Sampler:
    def __init__(
        self,
        replica: Policy,
        backend: Backend,
        config: RolloutConfig,
        protocol: TokenProtocol,
        context: ProcessContext,
    ) -> None:
        self.policy, self._config, self._context = replica, config, context
        # Cached autocast is this choice: gather in the compute dtype, or leave the kernels to cast at each use.
        dtype = replica.dtype if config.cache_autocast else torch.float32
        self._weights = WeightGatherer(partial(master_pieces, backend), replica, dtype, context)
        self._engine = RolloutEngine(replica, config, protocol, context.device)
        self._current = False

    def gather(self) -> None:
        """A collective, unless the weights have not changed since the last."""
        if not self._current:
            self._weights.gather()
            self._current = True

    def sample(self, batch: RolloutBatch) -> list[Trajectory]:
        assert self._current, "gather first"
        return sample_share(self._engine, self._config, self._context, batch)

    def invalidate(self) -> None:
        """Called before the weights change."""
        self._current = False
        if self._config.release_memory:
            self._engine.release()
            self._weights.release()
