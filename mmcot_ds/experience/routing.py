"""Turns judged groups into outcomes, with their advantages, and prepares the prompts of privileged teachers."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from mmcot_ds.config.schema import Config
from mmcot_ds.core.trajectory import Groups, Prompt, TextBlock, Trajectory
from mmcot_ds.data.rows import Row
from mmcot_ds.data.schemas import IMAGE_MARK
from mmcot_ds.environments.metrics import count_tool_use
from mmcot_ds.media.actions import ScoringSettings
from mmcot_ds.media.medium import Medium
from mmcot_ds.objectives.grpo import group_advantages, length_penalty
from mmcot_ds.objectives.outcome import Outcome, TeacherPrompt, wants_privilege
from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.rewards.manager import Verdict

# Given a row's number, a `verdict_context` and the sample, this returns the privileged teacher's prompt, if it has one.
PrivilegedPrompt = Callable[[int, Mapping[str, str | None], Trajectory], Prompt | None]


class Routed(NamedTuple):
    """The result of routing one rank's groups."""

    outcomes: list[Outcome]
    privileged: list[Trajectory]  # a copy of each trajectory that has a privileged teacher, with that teacher's prompt


def route(
    groups: Groups,
    verdicts: list[list[Verdict]],
    config: Config,
    medium: Medium,
    privileged_prompt: PrivilegedPrompt | None = None,
    rows: Sequence[Row] = (),
) -> Routed:
    """Returns an outcome for each trajectory. Without `privileged_prompt`, no teacher gets privileged context.

    `rows` are those of the data. They are needed only to choose among several teachers.
    """
    settings = ScoringSettings.for_job(config)
    routed = Routed([], [])
    for group, group_verdicts in zip(groups, verdicts, strict=True):
        sources = rows[group[0].prompt_index].sources if config.teacher.by_source else ()
        penalties = [_length_penalty(trajectory, config) for trajectory in group]
        rewards = zip(_comparable_rewards(group_verdicts), penalties, strict=True)
        penalised = [None if reward is None else reward - penalty for reward, penalty in rewards]
        advantages = group_advantages(penalised, config.grpo)
        for trajectory, verdict, penalty, advantage in zip(group, group_verdicts, penalties, advantages, strict=True):
            teacher_prompt: TeacherPrompt | None = "plain"
            if privileged_prompt is not None and wants_privilege(verdict.route, config):
                context = verdict_context(verdict, group_verdicts)
                prompt = privileged_prompt(trajectory.prompt_index, context, trajectory)
                teacher_prompt = None if prompt is None else "privileged"
                if prompt is not None:
                    routed.privileged.append(trajectory.after(prompt))
            outcome = Outcome(
                group=trajectory.group,
                sample=trajectory.sample,
                prompt_length=trajectory.prompt_length,
                response_length=len(trajectory.input_ids) - trajectory.prompt_length,
                extra_tokens=medium.extra_tokens(trajectory, settings),
                actions=trajectory.actions,
                prompt_images=len(trajectory.prompt_images),
                generated_images=trajectory.drawn,
                stop_reason=trajectory.stop_reason,
                rewards=verdict.rewards,
                reward=verdict.reward,
                failures=verdict.failures,
                metrics=verdict.metrics,
                tool_use=count_tool_use(trajectory),
                length_penalty=penalty,
                advantage=advantage,
                route=verdict.route,
                teacher_prompt=teacher_prompt,
                teacher=config.teacher.number_for(sources),
            )
            routed.outcomes.append(outcome)
    return routed


def share_outcomes(outcomes: list[Outcome], context: ProcessContext) -> list[Outcome]:
    """Returns the outcomes of all ranks, by group and sample. This is a collective."""
    by_rank = context.share([vars(outcome) for outcome in outcomes])
    return sorted((Outcome(**entry) for entries in by_rank for entry in entries), key=lambda outcome: outcome.key)


def verdict_context(verdict: Verdict, group: Sequence[Verdict]) -> dict[str, str | None]:
    """Returns the values of {feedback} and {sibling} in `teacher.template`. A sibling is shown without its images."""
    siblings = (other.completion for other in group if other is not verdict and other.route == "correct")
    return {"feedback": verdict.feedback, "sibling": next(siblings, "").replace(IMAGE_MARK, " ").strip()}


def _length_penalty(trajectory: Trajectory, config: Config) -> float:
    """The limit on tokens is one on each text block, so the longest block decides the penalty."""
    longest = max((block.size for block in trajectory.blocks if isinstance(block, TextBlock)), default=0)
    return length_penalty(longest, config.rollout.max_text_tokens, config.grpo)


def _comparable_rewards(group: Sequence[Verdict]) -> list[float | None]:
    """Leaves out the samples that the first reward didn't score, unless it scored none of the group.

    Their sums lack a term that the others have, so they would be ranked below the others for no fault of theirs.
    """
    if all(verdict.route == "no_verdict" for verdict in group):
        return [verdict.reward for verdict in group]
    return [None if verdict.route == "no_verdict" else verdict.reward for verdict in group]
