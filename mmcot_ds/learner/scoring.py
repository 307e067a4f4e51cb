"""Runs a policy over sampled trajectories, and reduces its logits to what the objectives read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mmcot_ds.config.schema import Config
from mmcot_ds.core.trajectory import TextBlock, Trajectory
from mmcot_ds.kernels.distribution import Distribution, softmax
from mmcot_ds.kernels.vocabulary import LogitReducer
from mmcot_ds.media.packing import Queries, TokenBatch, pack
from mmcot_ds.media.sequence_format import TokenProtocol
from mmcot_ds.models.policy import Head, Policy
from mmcot_ds.objectives.grpo import reference_kl
from mmcot_ds.objectives.opd import distillation_loss
from mmcot_ds.objectives.scores import Scores

Forward = Callable[[TokenBatch, Queries, Mapping[str, LogitReducer]], tuple[Tensor, ...]]


@dataclass(frozen=True)
class Lesson:
    """A teacher's distributions in one modality, in a form that doesn't grow with the vocabulary."""

    features: Tensor  # [actions, the teacher's width], on the CPU until its micro-batch runs
    head: Head

    @classmethod
    def set_aside(cls, features: Tensor, head: Head) -> "Lesson":
        """Only the device reads the features again, so the host doesn't wait for them."""
        return cls(features.to("cpu", non_blocking=True), head)


@dataclass(frozen=True)
class _Actions:
    lengths: list[int]
    chosen: Tensor  # [actions, factors]
    old_log_probs: Tensor
    temperature: float
    distribution: Callable[[Tensor, slice, float], Distribution]  # of these rows' logits, with a row for each factor

    def scores(self, reduced: Tensor, reference_log_probs: Tensor | None) -> Scores:
        count = sum(self.lengths)  # leaves out a row that only stood in
        log_probs, (entropies, distillation, divergences) = reduced[:count, :-3], reduced[:count, -3:].unbind(1)
        kl = None if reference_log_probs is None else reference_kl(log_probs.sum(1), reference_log_probs)
        old = self.old_log_probs[:count]
        return Scores(self.lengths, log_probs, old, entropies.detach(), distillation, divergences.detach(), kl)


class Scorer:
    def __init__(self, protocol: TokenProtocol, config: Config, device: torch.device) -> None:
        self._protocol, self._device, self._opd, self._rollout = protocol, device, config.opd, config.rollout
        if config.uses("sft"):  # the sampling settings are then only for evaluation
            self._rollout = config.rollout.model_copy(update={"temperature": 1, "image_temperature": 1, "guidance": 1})

    @torch.no_grad()
    def lessons(self, teacher: Policy, trajectories: Sequence[Trajectory]) -> dict[str, Lesson]:
        features = teacher.features(*pack(trajectories, self._protocol, self._rollout.guidance, self._device))
        return {
            modality: Lesson.set_aside(features[modality][: sum(t.actions[modality] for t in trajectories)], head)
            for modality, head in teacher.heads().items()
        }

    @torch.no_grad()
    def references(self, reference: Policy, trajectories: Sequence[Trajectory]) -> dict[str, Tensor]:
        """What `score` needs to measure the KL from this policy."""
        return {modality: scores.log_probs for modality, scores in self.score(reference, trajectories).items()}

    def score(
        self,
        student: Forward,
        trajectories: Sequence[Trajectory],
        lessons: Mapping[str, Lesson] | None = None,
        reference: Mapping[str, Tensor] | None = None,
    ) -> dict[str, Scores]:
        """By modality. The lessons are for the first trajectories, and may end before the last."""
        actions = {"text": self._text(trajectories)}
        if self._protocol.drawing is not None:
            actions["image"] = self._codes(trajectories)
        reducers = {name: self._reducer(each, (lessons or {}).get(name)) for name, each in actions.items()}
        results = student(*pack(trajectories, self._protocol, self._rollout.guidance, self._device), reducers)
        return {
            modality: each.scores(result, (reference or {}).get(modality))
            for (modality, each), result in zip(actions.items(), results, strict=True)
        }

    def _text(self, trajectories: Sequence[Trajectory]) -> _Actions:
        protocol, stand_in = self._protocol, TextBlock(torch.tensor([0]), torch.zeros(1))
        blocks = [block for t in trajectories for block, _ in t.text_blocks_after_images] or [stand_in]
        flags = [flag for t in trajectories for flag in protocol.may_draw(t, self._rollout)] or [False]
        may_draw = torch.tensor(flags, device=self._device)

        def distribution(logits: Tensor, rows: slice, temperature: float) -> Distribution:
            return softmax(protocol.mask(logits, may_draw[rows][: len(logits)]), protocol.vocabulary, temperature)

        return _Actions(
            [t.actions["text"] for t in trajectories],
            torch.cat([block.token_ids for block in blocks])[:, None].to(self._device),
            torch.cat([block.old_log_probs for block in blocks])[:, None].to(self._device),
            self._rollout.temperature,
            distribution,
        )

    def _codes(self, trajectories: Sequence[Trajectory]) -> _Actions:
        images, factors = [image for t in trajectories for image in t.images], self._protocol.factors
        stand_in = torch.zeros(1, factors)

        def distribution(logits: Tensor, rows: slice, temperature: float) -> Distribution:
            return softmax(logits.reshape(len(logits) * factors, -1), logits.shape[1] // factors, temperature)

        return _Actions(
            [t.actions["image"] for t in trajectories],
            torch.cat([image.codes for image in images] or [stand_in.long()]).to(self._device),
            torch.cat([image.old_factor_log_probs for image in images] or [stand_in]).to(self._device),
            self._rollout.image_temperature,
            distribution,
        )

    def _reducer(self, actions: _Actions, lesson: Lesson | None) -> LogitReducer:
        """Its columns are each factor's log-prob, the entropy, the distillation loss and the divergence."""
        taught, factors = 0 if lesson is None else len(lesson.features), actions.chosen.shape[1]
        features = None if lesson is None else lesson.features.to(self._device)

        def reduce(logits: Tensor, rows: slice) -> Tensor:
            student, chosen = actions.distribution(logits, rows, actions.temperature), actions.chosen[rows].flatten()
            entropies = student.entropies().view(-1, factors).sum(1, keepdim=True)
            own = torch.cat([student.pick(chosen).view(-1, factors), entropies], dim=1)
            if (count := min(len(logits), taught - rows.start)) <= 0:
                return F.pad(own, (0, 2))
            assert lesson is not None and features is not None
            if actions.temperature != 1:
                student = actions.distribution(logits, rows, 1)
            target = actions.distribution(lesson.head(features[rows]), rows, self._opd.teacher_temperature)
            each = distillation_loss(student, target, chosen, self._opd)
            distilled = torch.stack([values.view(count, factors).sum(1) for values in each], dim=1)
            return torch.cat([own, F.pad(distilled, (0, 0, 0, len(logits) - count))], dim=1)

        return reduce
