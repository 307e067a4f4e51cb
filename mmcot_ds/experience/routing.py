"""From a rank's whole groups and their verdicts to outcomes, and to what a privileged teacher will be shown."""

from collections.abc import Sequence

from mmcot_ds.config.schema import Config
from mmcot_ds.core.trajectory import Groups, Trajectory
from mmcot_ds.data.schemas import IMAGE_MARK
from mmcot_ds.experience.split import Split
from mmcot_ds.media.flow.steps import contexts_at
from mmcot_ds.objectives.grpo import group_advantages
from mmcot_ds.objectives.outcome import Outcome, Teaching, wants_privilege
from mmcot_ds.rewards.manager import Verdict


def route(
    groups: Groups, verdicts: list[list[Verdict]], config: Config, split: Split | None = None
) -> tuple[list[Outcome], list[Trajectory]]:
    """Also returns, for each trajectory with a privileged teacher, a copy that has the teacher's prompt."""
    outcomes, views = [], []
    for group, judged in zip(groups, verdicts, strict=True):
        advantages = group_advantages(_comparable_rewards(judged), config.grpo)
        for t, verdict, advantage in zip(group, judged, advantages, strict=True):
            teaching: Teaching | None = "plain"
            if split is not None and wants_privilege(verdict.route, config):
                prompt = split.privileged_prompt(t.prompt_index, hindsight(verdict, judged))
                teaching = None if prompt is None else "privileged"
                views += [] if prompt is None else [t.after(prompt)]
            outcomes.append(
                Outcome(
                    t.group, t.sample, t.prompt_length, len(t.input_ids) - t.prompt_length, t.actions,
                    len(t.prompt_images), t.drawn, t.stop_reason, verdict.rewards, verdict.reward, advantage,
                    verdict.route, teaching, _noised_tokens(t, config),
                )
            )  # fmt: skip
    return outcomes, views


def _noised_tokens(trajectory: Trajectory, config: Config) -> int:
    steps = [(time, len(block.latent) + 2) for block in trajectory.flows for time in block.times[:-1].tolist()]
    return sum(size * (1 if config.uses("sft") else contexts_at(time, config.rollout.flow)) for time, size in steps)


def hindsight(verdict: Verdict, group: Sequence[Verdict]) -> dict[str, str | None]:
    """What judging adds to a row, for the teacher's template. A sibling is shown without its images."""
    siblings = (other.completion for other in group if other is not verdict and other.route == "correct")
    return {"feedback": verdict.feedback, "sibling": next(siblings, "").replace(IMAGE_MARK, " ").strip()}


def _comparable_rewards(group: Sequence[Verdict]) -> list[float | None]:
    """Beside samples with a verdict, one without would look wrong for what is missing from its sum."""
    any_verdict = any(verdict.route != "no_verdict" for verdict in group)
    return [None if any_verdict and verdict.route == "no_verdict" else verdict.reward for verdict in group]
