"""Sorts judged trajectories into routes, which decide the loss components and the teacher that each gets."""

from dataclasses import dataclass
from typing import Literal

from mmcot_ds.config.schema import Config
from mmcot_ds.core.trajectory import StopReason

Route = Literal["correct", "wrong", "invalid", "no_verdict"]
Teaching = Literal["plain", "privileged"]


@dataclass(frozen=True)
class Outcome:
    """What every rank knows of a judged trajectory. Counts and plans are made from this alone."""

    group: int
    sample: int
    prompt_length: int
    response_length: int
    actions: dict[str, int]  # how many were sampled, in each modality
    prompt_images: int
    drawn_images: int
    stop_reason: StopReason
    rewards: dict[str, float | None]
    reward: float | None
    advantage: float | None
    route: Route
    teaching: Teaching | None  # None where the teacher should be privileged, but there is nothing to show it
    noised_tokens: int = 0  # that training computes beside the response, for its flow steps

    @property
    def cost(self) -> int:
        """In rows of a micro-batch, without the prompt."""
        return self.response_length + self.noised_tokens

    @property
    def key(self) -> tuple[int, int]:
        return self.group, self.sample


def is_correct(rewards: dict[str, float | None], threshold: float) -> bool | None:
    """The first reward gives the verdict, if it gives anything."""
    first = next(iter(rewards.values()), None)
    return None if first is None else first >= threshold


def route_of(valid: bool, correct: bool | None) -> Route:
    if correct is None:
        return "no_verdict"
    return "invalid" if not valid else "correct" if correct else "wrong"


def wants_privilege(route: Route, config: Config) -> bool:
    return config.teacher.always_privileged or (config.routing.mode == "privileged_wrong" and route == "wrong")
