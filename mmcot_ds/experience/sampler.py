"""The source of GRPO and OPD, which samples the current policy with the rollout engine."""

from collections import Counter

from mmcot_ds.artifacts.phases import Phases
from mmcot_ds.config.rollout import RolloutConfig
from mmcot_ds.core.trajectory import Groups, Trajectory
from mmcot_ds.experience.source import Fetched, Source, home_groups
from mmcot_ds.media.medium import Medium
from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.parallel.exchange import send
from mmcot_ds.parallel.gather import RolloutWeights
from mmcot_ds.parallel.tensor_groups import watching
from mmcot_ds.rollout.batch import PromptBatch
from mmcot_ds.rollout.engine import RolloutEngine
from mmcot_ds.rollout.scheduling import DynamicSchedule, Schedule, StaticSchedule


class Sampler(Source):
    """Gathers the weights, samples this rank's share of the batch, and sends each trajectory to its home rank."""

    def __init__(
        self, weights: RolloutWeights, medium: Medium, config: RolloutConfig, context: ProcessContext, phases: Phases
    ) -> None:
        self._weights = weights
        self._config = config
        self._context = context
        self._phases = phases
        self._engine = RolloutEngine(weights.policy, config, medium, context.device)
        weights.on_release.append(self._engine.release)

    @property
    def times_set_aside(self) -> int:
        """How often this rank's engine set a sequence aside in the last batch, for lack of pages."""
        return self._engine.times_set_aside

    def fetch(self, update: int, prompts: PromptBatch) -> Fetched:
        with self._phases("gather"):
            self._weights.gather()
        with self._phases("rollout"):
            sampled = self.sample(prompts)
            groups = send_home(sampled, prompts, self._context)
        return Fetched(groups, [trajectory.key for trajectory in sampled])

    def sample(self, prompts: PromptBatch) -> list[Trajectory]:
        """Samples this rank's share of a batch with the current weights."""
        self._weights.gather()
        return sample_share(self._engine, self._config, self._context, prompts)


def sample_share(
    engine: RolloutEngine, config: RolloutConfig, context: ProcessContext, prompts: PromptBatch
) -> list[Trajectory]:
    """Samples the part of a batch that `rollout.scheduling` gives this rank."""
    # The ranks of a tensor-parallel group sample together, so each group counts as one.
    groups = context.world_size // engine.group.size
    schedule: Schedule
    if config.scheduling == "dynamic":
        schedule = DynamicSchedule(len(prompts), groups, context.new_counter())
    else:
        schedule = StaticSchedule(len(prompts), context.rank // engine.group.size, groups)
    with watching(engine.group, context):
        return engine.generate(prompts, schedule)


def send_home(sampled: list[Trajectory], prompts: PromptBatch, context: ProcessContext) -> Groups:
    """Sends each trajectory to its home rank, and returns the groups whose home is this one."""
    arrived = send(sampled, lambda trajectory: trajectory.group % context.world_size, context)
    return into_groups(arrived, home_groups(prompts, context), prompts.samples)


def into_groups(trajectories: list[Trajectory], groups: range, samples: int) -> Groups:
    """Sorts trajectories into these groups, and checks that each sample of each group is there exactly once."""
    present = Counter(trajectory.key for trajectory in trajectories)
    expected = Counter((group, sample) for group in groups for sample in range(samples))
    if present != expected:
        raise RuntimeError(
            "Each (group, sample) must be sampled once. "
            f"Missing: {sorted(expected - present)}. Surplus: {sorted(present - expected)}."
        )
    ordered = sorted(trajectories, key=lambda trajectory: trajectory.key)
    return [ordered[start : start + samples] for start in range(0, len(ordered), samples)]
