"""Loads the rewards that reward.functions names, and checks that the data has the columns that they need."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mmcot_ds.config.rewards import RewardConfig
from mmcot_ds.core.errors import InputError, suggest
from mmcot_ds.core.user_code import UserCode, file_hash
from mmcot_ds.data.rows import Row
from mmcot_ds.rewards import builtin, verl
from mmcot_ds.rewards.llm_judge import LlmJudge

# A reward can take these arguments whatever columns the data has.
STANDARD_ARGUMENTS = ("prompts", "completions", "completion_ids", "prompt_images", "completion_images")


@dataclass(frozen=True)
class RewardFunction:
    """One entry of reward.functions: a function with TRL's signature, and its weight in the total reward."""

    name: str
    weight: float
    function: Callable[..., Any]
    fingerprint: str  # the name, followed for a user's reward by a hash of its file
    is_user_defined: bool  # False for a built-in reward

    def __call__(self, arguments: dict[str, list[Any]]) -> Any:
        """Calls the function with keyword arguments, as TRL does. Without **kwargs, it gets only those it names."""
        if not self._takes_any_keyword:
            arguments = {name: arguments[name] for name in self._parameters if name in arguments}
        return self.function(**arguments)

    def takes_argument(self, name: str, via_kwargs: bool) -> bool:
        """Returns whether the function should be given the argument `name`.

        A function always gets an argument that it names. If `via_kwargs` is true, a function with **kwargs gets it too.
        """
        return name in self._parameters or (via_kwargs and self._takes_any_keyword)

    def check(self, rows: list[Row]) -> None:
        """Checks that the rows supply every required argument, and that a built-in reward can use every answer."""
        columns = {name for row in rows for name in row.columns}
        for name in STANDARD_ARGUMENTS:
            if name in columns:
                raise InputError(
                    f"The data has a column '{name}', but rewards already get an argument of that name. "
                    "Rename the column."
                )
        available_arguments = [*STANDARD_ARGUMENTS, *sorted(columns)]
        for name, parameter in self._parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if is_variadic or parameter.default is not parameter.empty:
                continue
            if parameter.kind is parameter.POSITIONAL_ONLY or name not in available_arguments:
                raise InputError(
                    f"Reward '{self.name}' needs '{name}', but {rows[0].origin} has no such column. "
                    f"A reward can take these arguments, by keyword: {', '.join(available_arguments)}."
                )
        if not self.is_user_defined:
            builtin.check_references(self.name, rows)

    @property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.function).parameters)

    @property
    def _takes_any_keyword(self) -> bool:
        return any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())


def load_rewards(config: RewardConfig) -> list[RewardFunction]:
    """Returns the rewards in the order of reward.functions, whose entries are built-in names or file.py:function."""
    user_code = UserCode("reward.functions")
    weights = config.weights or [1.0] * len(config.functions)
    rewards: list[RewardFunction] = []
    for entry, weight in zip(config.functions, weights, strict=True):
        file, _, name = entry.rpartition(":")
        if file:
            function = user_code.function(file, name)
            fingerprint = f"{name} {file_hash(file)}"
            if verl.has_verl_signature(function):
                function = verl.with_trl_signature(function, name)
        else:
            function = _builtin_reward(name, config)
            fingerprint = name
        if any(reward.name == name for reward in rewards):
            raise InputError(
                f"reward.functions: two rewards are called '{name}', so their metrics would mix. Rename or remove one."
            )
        rewards.append(
            RewardFunction(
                name=name, weight=weight, function=function, fingerprint=fingerprint, is_user_defined=bool(file)
            )
        )
    return rewards


def _builtin_reward(name: str, config: RewardConfig) -> Callable[..., Any]:
    # The LLM judge is not in the table, because constructing it checks settings that other runs don't have.
    if name == "judge":
        return LlmJudge(config.judge)
    functions = builtin.builtin_rewards(config)
    if name not in functions:
        hint = suggest(name, [*functions, "judge"])
        raise InputError(f"reward.functions: unknown reward '{name}'. {hint} Name your own as file.py:function.")
    return functions[name]
