"""Rows that are ready to be used: packed, checked against the models, and with a judge."""

from collections.abc import Iterator, Mapping

import torch

from mmcot_ds.config.schema import Config
from mmcot_ds.core.errors import InputError
from mmcot_ds.core.trajectory import Prompt
from mmcot_ds.data.cache import Contents, encoder_for, open_split
from mmcot_ds.data.privileged import judged_names, privileged_turns
from mmcot_ds.data.rows import Row
from mmcot_ds.models.encoder import Draft
from mmcot_ds.models.info import ModelSource, check_teacher_sees
from mmcot_ds.rewards.functions import RewardFunction
from mmcot_ds.rewards.manager import RewardManager


class Split:
    def __init__(
        self,
        rows: list[Row],
        contents: Contents,
        rewards: list[RewardFunction],
        config: Config,
        student: ModelSource,
        teacher: ModelSource | None,
    ) -> None:
        self.rows, self.is_privileged = rows, contents.privileged
        draws, threshold = student.drawing_identity is not None, config.routing.threshold
        self.judge = RewardManager(rewards, student.tokenizer, rows, threshold, student.codec, config.reward, draws)
        self._template, self._encoder = config.teacher.template, encoder_for(student, config.data)
        response = 0 if contents.responses else student.protocol.longest_response(config.rollout)
        context = min(student.context, (teacher or student).context)
        if response >= context:
            raise InputError(
                f"rollout.max_text_tokens leaves no room for a prompt: a response may take {response} of the "
                f"context's {context} tokens."
            )
        self._teachers_room = (teacher or student).context - response
        self.packed = open_split(rows, contents, student, config)
        if self.packed.images and teacher is not None:
            check_teacher_sees(student, teacher)
        lengths = self.packed.lengths("prompts")
        too_long = dict(self._too_long(lengths, context, response, config.data.max_prompt_tokens))
        if too_long and (config.data.long_prompts == "refuse" or len(too_long) == len(rows)):
            advice = "Shorten it, lower rollout.max_text_tokens, or set data.long_prompts=skip."
            raise InputError(
                f"{too_long[min(too_long)]} {advice if config.data.long_prompts == 'refuse' else 'So is every row.'}"
            )
        self.skipped = [too_long[number] for number in sorted(too_long)]
        self.usable = [number for number in range(len(rows)) if number not in too_long]
        self.prompt_lengths = [lengths[number] for number in self.usable]
        for number in self.usable if contents.responses else ():
            if (count := len(self.packed.prompt(number, "responses").images)) > config.rollout.max_images:
                raise InputError(
                    f"{rows[number].origin}: the completion has {count} image(s). Raise rollout.max_images."
                )

    def prompts(self) -> dict[int, Prompt]:
        return {row: self.packed.prompt(row) for row in self.usable}

    def privileged_prompt(self, row: int, judged: Mapping[str, str | None]) -> Prompt | None:
        """None if the template names feedback or a sibling that there isn't, or that the teacher can't take."""
        blank, names = self.packed.prompt(row, "privileged"), judged_names(self._template)
        if not names:
            return blank
        if not all(judged[name] for name in names):
            return None
        turns = privileged_turns(self._template, self.rows[row], judged)
        try:
            (ids,) = self._encoder.prompts([Draft(self.rows[row], turns, [*map(self.packed.expansion, blank.images)])])
        except InputError:  # the blank one was fine, so the new text holds an image's token
            return None
        return Prompt(torch.tensor(ids), blank.images) if len(ids) <= self._teachers_room else None

    def _too_long(
        self, lengths: list[int], context: int, response: int, limit: int | None
    ) -> Iterator[tuple[int, str]]:
        """Rows by number, each with what is wrong. Nothing is ever cut."""
        for number, length in enumerate(self.packed.lengths("privileged")):
            if length > self._teachers_room:
                origin = f"{self.rows[number].origin}, with the teacher's context"
                yield number, f"{origin}: the prompt has {length} tokens, and there is room for {self._teachers_room}."
        for number, length in enumerate(self.packed.lengths("responses")):
            if (total := lengths[number] + length) > context:
                origin = self.rows[number].origin
                yield number, f"{origin}: prompt and completion have {total} tokens, in a context of {context}."
        for number, (row, length) in enumerate(zip(self.rows, lengths, strict=True)):
            if not length:
                raise InputError(f"{row.origin}: the tokenizer finds no token in the prompt.")
            if length > min(context - response, limit or context):
                bound = f"the context has room for {context - response}"
                bound = f"data.max_prompt_tokens is {limit}" if limit and length > limit else bound
                yield number, f"{row.origin}: the prompt has {length} tokens, and {bound}."
