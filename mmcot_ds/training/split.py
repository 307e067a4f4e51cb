"""Rows that are ready to be used: packed, checked against the models, and with a judge."""

from collections.abc import Mapping

import torch

from mmcot_ds.config.schema import Config
from mmcot_ds.data.cache import Contents, open_split
from mmcot_ds.data.privileged import judged_names, privileged_turns
from mmcot_ds.data.prompts import Draft, Encoder
from mmcot_ds.data.rows import Row
from mmcot_ds.errors import InputError
from mmcot_ds.models.source import ModelSource, check_teacher_sees
from mmcot_ds.rewards.functions import RewardFunction
from mmcot_ds.rewards.judge import Judge
from mmcot_ds.rollout.script import longest_response
from mmcot_ds.trajectory import Prompt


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
        self.judge = Judge(rewards, student.tokenizer, rows, config.routing.threshold, student.codec)
        self._template, self._encoder = config.teacher.template, Encoder(student, config.data)
        response = 0 if contents.responses else longest_response(config.rollout, student.protocol)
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
        self._check_lengths("prompts", "", context - response)
        self._check_lengths("privileged", ", with the teacher's context", self._teachers_room)
        if contents.responses:
            self._check_demonstrations(context, config.rollout.max_images)

    def prompts(self) -> dict[int, Prompt]:
        return {row: self.packed.prompt(row) for row in range(len(self.rows))}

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

    def _check_lengths(self, column: str, remark: str, room: int) -> None:
        for row, length in zip(self.rows, self.packed.lengths(column), strict=False):
            if not 0 < length <= room:
                raise InputError(
                    f"{row.origin}{remark}: the prompt has {length} tokens, and the model's context has room for 1 to "
                    f"{room} beside the response. Shorten the prompt or lower rollout.max_text_tokens."
                )

    def _check_demonstrations(self, context: int, max_images: int) -> None:
        for number, (row, length) in enumerate(zip(self.rows, self.packed.lengths("prompts"), strict=True)):
            response = self.packed.prompt(number, "responses")
            if (total := length + len(response.ids)) > context:
                raise InputError(f"{row.origin}: prompt and completion have {total} tokens, in a context of {context}.")
            if (count := len(response.images)) > max_images:
                raise InputError(f"{row.origin}: the completion has {count} image(s). Raise rollout.max_images.")
