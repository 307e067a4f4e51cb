"""Calls the reward functions, once for each whole group, so that what they see never depends on the scheduling."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from PIL import Image

from mmcot_ds.config.schema import RewardConfig
from mmcot_ds.core.errors import InputError
from mmcot_ds.core.images import decode
from mmcot_ds.core.trajectory import Groups, TextBlock, Trajectory
from mmcot_ds.data.rows import Row
from mmcot_ds.data.schemas import IMAGE_MARK
from mmcot_ds.data.turns import images_of, prompt_turns
from mmcot_ds.media.codes.codec import Codec
from mmcot_ds.models.bagel.sequence_format import image_of
from mmcot_ds.objectives.outcome import Route, is_correct, route_of
from mmcot_ds.rewards.calling import Task, call_all
from mmcot_ds.rewards.functions import RewardFunction


@dataclass(frozen=True)
class Verdict:
    completion: str
    rewards: dict[str, float | None]
    reward: float | None  # the weighted sum of those that are not None, or None if all are
    route: Route
    feedback: str | None = None


class _Score(NamedTuple):
    value: float | None
    feedback: str | None


class RewardManager:
    def __init__(
        self,
        functions: list[RewardFunction],
        tokenizer: Any,
        rows: list[Row],
        threshold: float = 1.0,
        codec: Codec | None = None,
        config: RewardConfig | None = None,
        draws: bool = False,
    ) -> None:
        for function in functions:
            function.check(rows)
        self._functions, self._tokenizer, self._rows = functions, tokenizer, rows
        self._threshold, self._codec, self._config = threshold, codec, config or RewardConfig()
        self._sees = bool(functions) and any(images_of(prompt_turns(row)) for row in rows)
        self._draws = draws
        self._columns = sorted({name for row in rows for name in row.columns})

    @property
    def fingerprints(self) -> list[str]:
        return [function.fingerprint for function in self._functions]

    def judge(
        self, groups: Groups, on_judged: Callable[[list[Trajectory], list[Verdict]], None] = lambda *_: None
    ) -> list[list[Verdict]]:
        """`on_judged` gets each group as soon as all of its rewards are in."""
        verdicts: list[list[Verdict]] = [[] for _ in groups]

        def finish(number: int, texts: list[str], results: list[Any]) -> None:
            group = groups[number]
            scores = [_scores(f.name, result, len(group)) for f, result in zip(self._functions, results, strict=True)]
            verdicts[number] = [self._verdict(t, texts[i], [s[i] for s in scores]) for i, t in enumerate(group)]
            on_judged(group, verdicts[number])

        def tasks() -> Iterator[Task]:
            for number, group in enumerate(groups):
                texts, images, calls = [self._text(t) for t in group], self._images(group), []
                for function in self._functions:
                    copies = {
                        name: [[image.copy() for image in each] for each in lists] for name, lists in images.items()
                    }
                    calls.append((function, self._arguments(group, texts) | copies))
                yield calls, partial(finish, number, texts)

        call_all(tasks(), self._config)
        return verdicts

    def pictures(self, trajectory: Trajectory) -> list[Image.Image]:
        """Those that it was shown, then those that it drew."""
        return [*self._shown(trajectory), *self._drawn(trajectory)]

    def _shown(self, trajectory: Trajectory) -> list[Image.Image]:
        return [decode(file.read(), file) for file in images_of(prompt_turns(self._rows[trajectory.prompt_index]))]

    def _drawn(self, trajectory: Trajectory) -> list[Image.Image]:
        if self._codec is None:
            return [image_of(block) for block in trajectory.flows]
        return [self._codec.decode(image.codes) for image in trajectory.images]

    def _text(self, trajectory: Trajectory) -> str:
        return "".join(
            self._tokenizer.decode(b.token_ids, skip_special_tokens=True) if isinstance(b, TextBlock) else IMAGE_MARK
            for b in trajectory.blocks
        )

    def _images(self, group: Sequence[Trajectory]) -> dict[str, list[list[Any]]]:
        """Decoded only if a function will take them."""
        images = {}
        if any(function.wants("prompt_images", self._sees) for function in self._functions):
            images["prompt_images"] = [self._shown(group[0])] * len(group)
        if any(function.wants("completion_images", self._draws) for function in self._functions):
            images["completion_images"] = [self._drawn(trajectory) for trajectory in group]
        return images

    def _arguments(self, group: Sequence[Trajectory], texts: list[str]) -> dict[str, list[Any]]:
        row = self._rows[group[0].prompt_index]
        values = {"prompts": row.prompt} | {name: row.columns.get(name) for name in self._columns}
        plain = isinstance(row.prompt, str)
        # Copies, since a function may change what it is given.
        return {name: [copy.deepcopy(value) for _ in group] for name, value in values.items()} | {
            "completions": [text if plain else [{"role": "assistant", "content": text}] for text in texts],
            "completion_ids": [trajectory.text_ids.tolist() for trajectory in group],
        }

    def _verdict(self, trajectory: Trajectory, completion: str, scores: list[_Score]) -> Verdict:
        rewards = {f.name: score.value for f, score in zip(self._functions, scores, strict=True)}
        terms = [f.weight * value for f in self._functions if (value := rewards[f.name]) is not None]
        route = route_of(trajectory.valid, is_correct(rewards, self._threshold))
        feedback = "\n".join(score.feedback for score in scores if score.feedback and score.feedback.strip())
        return Verdict(completion, rewards, math.fsum(terms) if terms else None, route, feedback or None)


def _scores(name: str, result: Any, count: int) -> list[_Score]:
    """NaN means no score, like None, as it does in TRL."""
    entries = result.tolist() if hasattr(result, "tolist") else result
    if not (isinstance(entries, list | tuple) and len(entries) == count and all(map(_is_entry, entries))):
        raise InputError(
            f"Reward '{name}' must return a list of {count} finite numbers or None, or of dicts with such a 'score' "
            f"and text as 'feedback', not {result!r:.200}."
        )
    pairs = [(entry["score"], entry.get("feedback")) if isinstance(entry, dict) else (entry, None) for entry in entries]
    return [_Score(None if value is None or math.isnan(value) else float(value), text) for value, text in pairs]


def _is_entry(entry: Any) -> bool:
    if isinstance(entry, dict):
        return "score" in entry and _is_score(entry["score"]) and isinstance(entry.get("feedback"), str | None)
    return _is_score(entry)


def _is_score(value: Any) -> bool:
    return value is None or (hasattr(value, "__float__") and not math.isinf(value))
