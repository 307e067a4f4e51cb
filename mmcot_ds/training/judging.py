"""From a rank's whole groups and their verdicts to outcomes, and to what a privileged teacher will be shown."""

from collections.abc import Sequence
from dataclasses import replace

from mmcot_ds.config.schema import Config
from mmcot_ds.data.privileged import PrivilegedPrompts
from mmcot_ds.objectives.grpo import group_advantages
from mmcot_ds.objectives.routing import Outcome, Teaching, wants_privilege
from mmcot_ds.rewards.judge import Verdict
from mmcot_ds.trajectory import Groups, Trajectory


def route(
    groups: Groups, verdicts: list[list[Verdict]], config: Config, privileged: PrivilegedPrompts | None = None
) -> tuple[list[Outcome], list[Trajectory]]:
    """Also returns, for each trajectory with a privileged teacher, a copy that has the teacher's prompt."""
    outcomes, views = [], []
    for group, judged in zip(groups, verdicts, strict=True):
        advantages = group_advantages(_comparable_rewards(judged), config.grpo)
        for t, verdict, advantage in zip(group, judged, advantages, strict=True):
            teaching: Teaching | None = "plain"
            if privileged is not None and wants_privilege(verdict.route, config):
                ids = privileged.ids(t.prompt_index, hindsight(verdict, judged))
                teaching = None if ids is None else "privileged"
                views += [] if ids is None else [replace(t, prompt_ids=ids)]
            outcomes.append(
                Outcome(
                    t.group, t.sample, t.prompt_length, len(t.input_ids) - t.prompt_length, t.actions, t.stop_reason,
                    verdict.rewards, verdict.reward, advantage, verdict.route, teaching,
                )
            )  # fmt: skip
    return outcomes, views


def hindsight(verdict: Verdict, group: Sequence[Verdict]) -> dict[str, str | None]:
    """What judging adds to a row, for the teacher's template."""
    siblings = (other.completion for other in group if other is not verdict and other.route == "correct")
    return {"feedback": verdict.feedback, "sibling": next(siblings, None)}


def _comparable_rewards(group: Sequence[Verdict]) -> list[float | None]:
    """Beside samples with a verdict, one without would look wrong for what is missing from its sum."""
    any_verdict = any(verdict.route != "no_verdict" for verdict in group)
    return [None if any_verdict and verdict.route == "no_verdict" else verdict.reward for verdict in group]
