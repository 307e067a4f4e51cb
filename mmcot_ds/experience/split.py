"""A split of the data that is ready for use: tokenised, checked against the models, and paired with its rewards."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from mmcot_ds.config.schema import Config
from mmcot_ds.core.errors import InputError
from mmcot_ds.core.notes import Note
from mmcot_ds.core.trajectory import Prompt
from mmcot_ds.data.cache import Contents, open_split
from mmcot_ds.data.privileged import privileged_turns, verdict_placeholders
from mmcot_ds.data.rows import Row, describe_choices
from mmcot_ds.data.turns import conversation_of
from mmcot_ds.models.info import ModelInfo
from mmcot_ds.models.opening import check_teacher_reads_images
from mmcot_ds.rewards.functions import RewardFunction
from mmcot_ds.rewards.manager import RewardManager


class Split:
    """The training rows or the held-out rows of a job. A row that is too long is refused or skipped, and never cut."""

    def __init__(
        self,
        rows: list[Row],
        contents: Contents,
        rewards: list[RewardFunction],
        config: Config,
        student: ModelInfo,
        teacher: ModelInfo | None,
    ) -> None:
        self.rows = rows
        self.is_privileged = contents.privileged
        self.medium = student.medium
        self.rewards = RewardManager(rewards, student, rows, config.reward, config.routing.threshold)
        self._template = config.teacher.template
        self._encoder = student.spec.encoder(student, config.data)

        teachers_context = (teacher or student).context_length
        context = min(student.context_length, teachers_context)
        longest_response = 0 if contents.responses else student.medium.format.longest_response(config.rollout)
        if longest_response >= context:
            raise InputError(
                f"rollout.max_text_tokens leaves no room for a prompt: a response may take {longest_response} of the "
                f"context's {context} tokens."
            )
        self._longest_privileged_prompt = teachers_context - longest_response

        self.contents = replace(contents, token_limit=max(student.context_length, teachers_context))
        self.packed = open_split(rows, self.contents, student, config)
        uses_answers = bool(rewards) or contents.privileged
        # What the user should know about how the rows were read.
        self.notes = describe_choices(rows, uses_answers, contents.responses)
        self.notes += [str(Note(rows[row].origin, count, remark)) for row, count, remark in self.packed.notes]
        if self.packed.images and teacher is not None:
            check_teacher_reads_images(student, teacher)
        lengths = self.packed.lengths("prompts")
        too_long = self._find_long_rows(lengths, context, longest_response, config.data.max_prompt_tokens)
        self.skipped = [too_long[row] for row in sorted(too_long)]  # a message for each row that is left out
        if too_long and config.data.long_prompts == "refuse":
            raise InputError(
                f"{self.skipped[0]} Shorten it, lower rollout.max_text_tokens, or set data.long_prompts=skip."
            )
        if len(too_long) == len(rows):
            raise InputError(f"{self.skipped[0]} Every other row is too long as well.")
        self.usable_rows = [row for row in range(len(rows)) if row not in too_long]
        self.prompt_lengths = [lengths[row] for row in self.usable_rows]
        if contents.responses:
            self._check_image_counts(config.rollout.max_images)

    def prompts(self) -> dict[int, Prompt]:
        """Returns the prompt of each usable row, by its number."""
        return {row: self.packed.prompt(row) for row in self.usable_rows}

    def privileged_prompt(self, row: int, verdict_context: Mapping[str, str | None]) -> Prompt | None:
        """Returns the privileged teacher's prompt for one sample of a row.

        It returns None if the template names feedback or a sibling that the sample lacks or the teacher can't take.
        """
        cached = self.packed.prompt(row, "privileged")
        names = verdict_placeholders(self._template)
        if not names:
            return cached
        if not all(verdict_context[name] for name in names):
            return None
        turns = privileged_turns(self._template, self.rows[row], verdict_context)
        image_texts = [self.packed.image_text(key) for key in cached.images]
        conversation = conversation_of(self.rows[row], turns, image_texts, self.rows[row].origin)
        try:
            (ids,) = self._encoder.prompts([conversation], self._longest_privileged_prompt)
        except (
            InputError
        ):  # The cached prompt was accepted, so the added text must hold a token that no model can read.
            return None
        if ids is None or len(ids) > self._longest_privileged_prompt:
            return None
        return Prompt(torch.tensor(ids), cached.images)

    def _find_long_rows(
        self, lengths: list[int], context: int, longest_response: int, max_prompt_tokens: int | None
    ) -> dict[int, str]:
        """Returns a message for each row that doesn't fit, by its number."""
        messages = {}
        for row, length in enumerate(self.packed.lengths("privileged")):
            if length > self._longest_privileged_prompt:
                messages[row] = (
                    f"{self.rows[row].origin}, with the teacher's context: the prompt has {length} tokens, and there "
                    f"is room for {self._longest_privileged_prompt}."
                )
        for row, length in enumerate(self.packed.lengths("responses")):
            total = lengths[row] + length
            if total > context:
                origin = self.rows[row].origin
                messages[row] = f"{origin}: prompt and completion have {total} tokens, in a context of {context}."
        subjects = {"privileged": "the teacher's prompt", "prompts": "the prompt", "responses": "the conversation"}
        overlong = {row: subject for column, subject in subjects.items() for row in self.packed.overlong[column]}
        room = context - longest_response
        for row, length in enumerate(lengths):
            origin = self.rows[row].origin
            if row in overlong:
                messages[row] = f"{origin}: {overlong[row]} is far too long for a context of {context} tokens."
                continue
            if not length:
                raise InputError(f"{origin}: the tokenizer finds no token in the prompt.")
            if max_prompt_tokens is not None and length > max_prompt_tokens:
                limit = f"data.max_prompt_tokens is {max_prompt_tokens}"
                messages[row] = f"{origin}: the prompt has {length} tokens, and {limit}."
            elif length > room:
                messages[row] = f"{origin}: the prompt has {length} tokens, and the context has room for {room}."
        return messages

    def _check_image_counts(self, max_images: int) -> None:
        for row in self.usable_rows:
            count = sum(len(turn.images) for turn in self.packed.segments(row)[::2])
            if count > max_images:
                raise InputError(
                    f"{self.rows[row].origin}: the completion has {count} image(s). Raise rollout.max_images."
                )
