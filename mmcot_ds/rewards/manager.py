"""Judges samples by calling the reward functions. Each call gets one whole group, whatever the scheduling was."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from PIL import Image

from mmcot_ds.config.rewards import RewardConfig
from mmcot_ds.core.conversation import images_of
from mmcot_ds.core.images import decode
from mmcot_ds.core.trajectory import Groups, Trajectory, generated_images
from mmcot_ds.data.rows import Row
from mmcot_ds.data.turns import prompt_turns
from mmcot_ds.models.info import ModelInfo
from mmcot_ds.objectives.outcome import Route, is_correct, route_of
from mmcot_ds.rewards.calling import Task, call_all
from mmcot_ds.rewards.completions import completion_text, with_opened_thinking
from mmcot_ds.rewards.functions import RewardFunction
from mmcot_ds.rewards.scores import Score


@dataclass(frozen=True)
class Verdict:
    """What the reward functions say about one sample."""

    completion: str  # the text that a user's reward is shown
    rewards: dict[str, float | None]  # by the name of each function
    reward: float | None  # the weighted sum of those that are not None, or None if all are or if a call failed
    route: Route
    feedback: str | None = None
    failures: dict[str, str] = field(default_factory=dict)  # the cause, by the name of each function whose call failed


class RewardManager:
    """Gives the reward functions their arguments in TRL's form, and makes verdicts of their scores."""

    def __init__(
        self, functions: list[RewardFunction], model: ModelInfo, rows: list[Row], config: RewardConfig, threshold: float
    ) -> None:
        for function in functions:
            function.check(rows)
        self._functions = functions
        self._model = model
        self._rows = rows
        self._config = config
        self._threshold = threshold
        self._columns = sorted({name for row in rows for name in row.columns})
        self._prompts_have_images = bool(functions) and any(images_of(prompt_turns(row)) for row in rows)

    @property
    def fingerprints(self) -> list[str]:
        return [function.fingerprint for function in self._functions]

    def check_available(self) -> None:
        """Checks that the LLM judge answers, if it is one of the rewards."""
        for function in self._functions:
            function.caller.check_available()

    def close(self) -> None:
        """Ends the rewards' worker processes and closes their connections."""
        for function in self._functions:
            function.caller.close()

    def judge(
        self, groups: Groups, on_judged: Callable[[list[Trajectory], list[Verdict]], None] = lambda *_: None
    ) -> list[list[Verdict]]:
        """Returns the verdicts of each group. `on_judged` gets a group as soon as all of its rewards are in."""
        verdicts: list[list[Verdict]] = [[] for _ in groups]

        def finish(number: int, completions: list[str], scores: list[list[Score]]) -> None:
            verdicts[number] = self._verdicts(groups[number], completions, scores)
            on_judged(groups[number], verdicts[number])

        def tasks() -> Iterator[Task]:
            for number, group in enumerate(groups):
                completions = self._completions(group, keep_special_tokens=self._config.special_tokens == "keep")
                tagged_completions = self._completions(group, keep_special_tokens=True)
                images = self._image_arguments(group)
                calls = []
                for function in self._functions:
                    texts = completions if function.is_user_defined else tagged_completions
                    if function.finds_answer:
                        samples = zip(texts, group, strict=True)
                        texts = [with_opened_thinking(text, trajectory, self._model) for text, trajectory in samples]
                    calls.append((function, self._arguments(group, texts, images)))
                yield calls, partial(finish, number, completions)

        call_all(tasks(), self._config.concurrency)
        return verdicts

    def images(self, trajectory: Trajectory) -> list[Image.Image]:
        """Returns the images of the prompt, and then those that the model generated."""
        return [*self._prompt_images(trajectory), *self._completion_images(trajectory)]

    def _prompt_images(self, trajectory: Trajectory) -> list[Image.Image]:
        return [decode(file.read(), file) for file in images_of(prompt_turns(self._rows[trajectory.prompt_index]))]

    def _completion_images(self, trajectory: Trajectory) -> list[Image.Image]:
        return [self._model.medium.to_image(block) for block in generated_images(trajectory)]

    def _completions(self, group: Sequence[Trajectory], keep_special_tokens: bool) -> list[str]:
        return [completion_text(trajectory, self._model, keep_special_tokens) for trajectory in group]

    def _image_arguments(self, group: Sequence[Trajectory]) -> dict[str, list[list[Image.Image]]]:
        """Decodes the group's images, but only those that some function takes."""
        images = {}
        if any(function.takes_argument("prompt_images", self._prompts_have_images) for function in self._functions):
            images["prompt_images"] = [self._prompt_images(group[0])] * len(group)
        if any(
            function.takes_argument("completion_images", self._model.generates_images) for function in self._functions
        ):
            images["completion_images"] = [self._completion_images(trajectory) for trajectory in group]
        return images

    def _arguments(
        self, group: Sequence[Trajectory], completions: list[str], images: dict[str, list[list[Image.Image]]]
    ) -> dict[str, list[Any]]:
        """Returns one function's arguments. Each sample has a copy of the row, which the function may change."""
        row = self._rows[group[0].prompt_index]
        row_values = {"prompts": row.prompt} | {name: row.columns.get(name) for name in self._columns}
        arguments: dict[str, list[Any]] = {
            name: [copy.deepcopy(value) for _ in group] for name, value in row_values.items()
        }
        if isinstance(row.prompt, str):
            arguments["completions"] = list(completions)
        else:
            arguments["completions"] = [[{"role": "assistant", "content": text}] for text in completions]
        arguments["completion_ids"] = [trajectory.text_ids.tolist() for trajectory in group]
        return arguments | images

    def _verdicts(
        self, group: Sequence[Trajectory], completions: list[str], by_function: list[list[Score]]
    ) -> list[Verdict]:
        return [
            self._verdict(trajectory, completions[number], [scores[number] for scores in by_function])
            for number, trajectory in enumerate(group)
        ]

    def _verdict(self, trajectory: Trajectory, completion: str, scores: list[Score]) -> Verdict:
        pairs = list(zip(self._functions, scores, strict=True))
        rewards = {function.name: score.value for function, score in pairs}
        terms = [function.weight * score.value for function, score in pairs if score.value is not None]
        feedback = "\n".join(score.feedback for score in scores if score.feedback and score.feedback.strip())
        failures = {function.name: score.failure for function, score in pairs if score.failure is not None}
        return Verdict(
            completion=completion,
            rewards=rewards,
            # A sum that lacks a term because a call failed would rank the sample below its siblings.
            reward=math.fsum(terms) if terms and not failures else None,
            route=route_of(trajectory.valid, is_correct(rewards, self._threshold)),
            feedback=feedback or None,
            failures=failures,
        )
