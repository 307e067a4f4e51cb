"""Turns the names in `reward.functions` into functions, and checks that the data lets them be called."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from mmcot_ds.config.schema import RewardConfig
from mmcot_ds.core.errors import InputError, suggest
from mmcot_ds.core.user_code import UserCode, file_hash
from mmcot_ds.data.rows import Row
from mmcot_ds.rewards import builtin, verl
from mmcot_ds.rewards.llm_judge import LlmJudge

STANDARD_ARGUMENTS = ("prompts", "completions", "completion_ids", "prompt_images", "completion_images")


@dataclass(frozen=True)
class RewardFunction:
    name: str
    weight: float
    function: Callable[..., Any]
    fingerprint: str  # its name and, for the user's own, a hash of its file
    is_users: bool

    @property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    def wants(self, name: str, unasked: bool) -> bool:
        """Whether the function names this argument or, where it is given `unasked`, takes any."""
        return any(p.name == name or (unasked and p.kind is p.VAR_KEYWORD) for p in self._parameters)

    def __call__(self, arguments: dict[str, list[Any]]) -> Any:
        """Passes by keyword, as TRL does, leaving out what a function without **kwargs doesn't name."""
        parameters = self._parameters
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            arguments = {p.name: arguments[p.name] for p in parameters if p.name in arguments}
        return self.function(**arguments)

    def check(self, rows: list[Row]) -> None:
        columns = {name for row in rows for name in row.columns}
        if clash := columns.intersection(STANDARD_ARGUMENTS):
            raise InputError(f"The data has a column '{clash.pop()}', a name that rewards use otherwise. Rename it.")
        for p in self._parameters:
            if p.default is not p.empty or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL):
                continue
            if p.kind is p.POSITIONAL_ONLY or p.name not in columns.union(STANDARD_ARGUMENTS):
                raise InputError(
                    f"Reward '{self.name}' needs '{p.name}', but {rows[0].origin} has no such column. Rewards get, by "
                    f"keyword: {', '.join([*STANDARD_ARGUMENTS, *sorted(columns)])}."
                )
        if self.function in (builtin.exact_match, builtin.final_number, builtin.math_equal, builtin.multiple_choice):
            for row in rows:
                self._check_answer(row)

    def _check_answer(self, row: Row) -> None:
        answer = row.columns.get("answer")
        if not isinstance(answer, str | int | float) or not builtin.final_answer(answer):
            raise InputError(f"{row.origin}: reward '{self.name}' needs text or a number as 'answer', not {answer!r}.")
        if self.function is builtin.final_number and builtin.last_number(builtin.final_answer(answer)) is None:
            raise InputError(f"{row.origin}: reward '{self.name}' finds no number in the answer {answer!r}.")
        if self.function is builtin.final_number and builtin.ends_in_part_of_a_number(builtin.final_answer(answer)):
            raise InputError(
                f"{row.origin}: reward '{self.name}' finds the number in {answer!r} ambiguous. Write it like 1234.5."
            )
        if self.function is builtin.multiple_choice and builtin.chosen_letter(builtin.final_answer(answer)) is None:
            raise InputError(
                f"{row.origin}: reward '{self.name}' needs a letter from A to J as the answer, not {answer!r}."
            )


def load_rewards(config: RewardConfig) -> list[RewardFunction]:
    builtins: dict[str, Callable[..., Any]] = {
        "exact_match": builtin.exact_match,
        "final_number": builtin.final_number,
        "math": builtin.math_equal,
        "multiple_choice": builtin.multiple_choice,
        "format": partial(builtin.follows_format, pattern=config.format_pattern),
    }
    users = UserCode("reward.functions")
    rewards: list[RewardFunction] = []
    for spec, weight in zip(config.functions, config.weights or [1.0] * len(config.functions), strict=True):
        file, _, name = spec.rpartition(":")
        if file:
            function, fingerprint = users.function(file, name), f"{name} {file_hash(file)}"
            function = verl.adapt(function, name) if verl.is_verl(function) else function
        elif name == "judge":
            function, fingerprint = LlmJudge(config.judge), name
        elif name in builtins:
            function, fingerprint = builtins[name], name
        else:
            hint = f"{suggest(spec, [*builtins, 'judge'])} Name your own as file.py:function."
            raise InputError(f"reward.functions: unknown reward '{spec}'. {hint}")
        if any(reward.name == name for reward in rewards):
            raise InputError(f"reward.functions: two rewards are called '{name}', so their metrics would mix.")
        rewards.append(RewardFunction(name, weight, function, fingerprint, bool(file)))
    return rewards
