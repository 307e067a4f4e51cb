"""Turns the names in `reward.functions` into functions, and checks that the data lets them be called."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from mmcot_ds.config.schema import RewardConfig
from mmcot_ds.data.rows import Row
from mmcot_ds.errors import InputError, suggest
from mmcot_ds.rewards import builtin

STANDARD_ARGUMENTS = ("prompts", "completions", "completion_ids")


@dataclass(frozen=True)
class RewardFunction:
    name: str
    weight: float
    function: Callable[..., Any]

    @property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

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
        if self.function in (builtin.exact_match, builtin.final_number):
            for row in rows:
                self._check_answer(row)

    def _check_answer(self, row: Row) -> None:
        answer = row.columns.get("answer")
        if not isinstance(answer, str | int | float) or not builtin.final_answer(answer):
            raise InputError(f"{row.origin}: reward '{self.name}' needs text or a number as 'answer', not {answer!r}.")
        if self.function is builtin.final_number and builtin.last_number(builtin.final_answer(answer)) is None:
            raise InputError(f"{row.origin}: reward '{self.name}' finds no number in the answer {answer!r}.")


def load_rewards(config: RewardConfig) -> list[RewardFunction]:
    builtins: dict[str, Callable[..., Any]] = {
        "exact_match": builtin.exact_match,
        "final_number": builtin.final_number,
        "format": partial(builtin.follows_format, pattern=config.format_pattern),
    }
    modules: dict[Path, ModuleType] = {}
    rewards: list[RewardFunction] = []
    for spec, weight in zip(config.functions, config.weights or [1.0] * len(config.functions), strict=True):
        file, _, name = spec.rpartition(":")
        if file:
            path = Path(file).expanduser().resolve()
            if path not in modules:
                modules[path] = _import(path)
            function = _function(modules[path], file, name)
        elif name in builtins:
            function = builtins[name]
        else:
            hint = f"{suggest(spec, builtins)} Name your own as file.py:function."
            raise InputError(f"reward.functions: unknown reward '{spec}'. {hint}")
        if any(reward.name == name for reward in rewards):
            raise InputError(f"reward.functions: two rewards are called '{name}', so their metrics would mix.")
        rewards.append(RewardFunction(name, weight, function))
    return rewards


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"mmcot_ds_reward_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"reward.functions: there is no Python file '{path}'.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import its neighbours
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f" at line {lines[-1]}" if lines else ""
        raise InputError(
            f"reward.functions: importing '{path}' fails{where}: {type(error).__name__}: {error}"
        ) from error
    return module


def _function(module: ModuleType, file: str, name: str) -> Callable[..., Any]:
    if not callable(getattr(module, name, None)):
        defined = [key for key, value in vars(module).items() if callable(value)]
        hint = suggest(name, defined) if defined else ""
        raise InputError(f"reward.functions: '{file}' has no function '{name}'. {hint}".strip())
    return getattr(module, name)
