"""Reads a recipe or YAML file, applies overrides, and words what is wrong with the result."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from mmcot_ds.config.schema import Config
from mmcot_ds.core.errors import InputError, suggest
from mmcot_ds.core.text_files import read_text

Overrides = Iterable[str] | Mapping[str, Any]


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to convert: YAML reads 010 as eight, and 1e-6 as a word.

    It also refuses a repeated key, where PyYAML would silently keep the last.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def load_config(config: str | os.PathLike[str] | None = None, overrides: Overrides = ()) -> Config:
    """`config` is a YAML file or a built-in recipe. `overrides` are "a.b=value" strings, or a mapping from "a.b".

    Without `config`, the toy task runs, or the `grpo` recipe if the overrides name a model.
    """
    pairs = list(overrides.items()) if isinstance(overrides, Mapping) else [_parse_override(o) for o in overrides]
    if config is None:
        config = "grpo" if any(key == "model.path" for key, _ in pairs) else "default"
    tree = {"model": {}, "data": {}, "loss": dict(Config.model_fields["loss"].default)} | _read(os.fspath(config))
    if isinstance(tree.setdefault("run", {}), dict):
        tree["run"].setdefault("output_dir", f"runs/{Path(config).stem}")
    return _validate(tree, pairs)


def override(config: Config, changes: Mapping[str, Any]) -> Config:
    """A checked copy of `config` with these dotted keys changed."""
    return _validate(config.model_dump(), changes.items())


def flatten(config: Config) -> dict[str, Any]:
    """The settings by dotted key."""

    def leaves(tree: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in tree.items():
            yield from leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]

    return dict(leaves(config.model_dump(mode="json"), ""))


def known_keys(section: type[BaseModel] = Config, prefix: str = "") -> dict[str, Any]:
    """The type of each dotted key, sections included."""
    keys: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        keys[prefix + name] = field.annotation
        if _is_section(field.annotation):
            keys |= known_keys(field.annotation, f"{prefix}{name}.")  # type: ignore[arg-type]
    return keys


def _is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _read(source: str) -> dict[str, Any]:
    recipes = {f.name.removesuffix(".yaml"): f for f in (files("mmcot_ds") / "recipes").iterdir()}
    if source in recipes:
        text = recipes[source].read_text(encoding="utf-8")
    elif Path(source).suffix or Path(source).exists():
        text = read_text(Path(source), "--config")
    else:
        raise InputError(f"--config: '{source}' is neither a file nor a recipe. {suggest(source, recipes)}")
    try:
        tree = yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not valid YAML: {error}") from None
    if not isinstance(tree, dict):
        raise InputError(f"{source} must hold sections such as 'model:' and 'data:'.")
    # A section whose lines are all commented out reads as null.
    return {key: value for key, value in tree.items() if value is not None or key not in Config.model_fields}


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key:
        raise InputError(f"'{text}' is not an override: write key=value, for example trainer.lr=1e-6.")
    annotation = known_keys().get(key)
    is_text = annotation is str or any(str in get_args(option) for option in get_args(annotation))
    if is_text and get_origin(annotation) is not tuple:  # taken as typed: YAML would misread "a: b" or "#"
        return key, None if value == "null" else value
    try:
        return key, yaml.load(value, _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{key}: can't read the value '{value}': {error}") from None


def _validate(tree: dict[str, Any], changes: Iterable[tuple[str, Any]]) -> Config:
    for key, value in changes:
        *parents, leaf = key.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
            if not isinstance(node, dict):
                raise InputError(f"Can't set '{key}': '{parent}' holds the value {node!r}, not a section of keys.")
        node[leaf] = os.fspath(value) if isinstance(value, os.PathLike) else copy.deepcopy(value)
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise InputError("\n".join(dict.fromkeys(map(_explain, error.errors())))) from None


def _explain(error: ErrorDetails) -> str:
    key, value, keys = ".".join(map(str, error["loc"])), error["input"], known_keys()
    if error["type"] == "extra_forbidden":
        while isinstance(value, dict) and value:
            child, value = next(iter(value.items()))
            key = f"{key}.{child}"
        misplaced = [known for known in keys if known.endswith("." + key.rpartition(".")[2])]
        return f"Unknown key '{key}'. {suggest(misplaced[0] if len(misplaced) == 1 else key, keys)}"
    if error["type"] == "missing" and key in keys:
        return f"{key} is required: add {key}=... to the command, or set it in the config file."
    if get_origin(keys.get(key)) is Literal and isinstance(value, str):
        return f"{key}: unknown value '{value}'. {suggest(str(value), get_args(keys[key]))}"
    if error["type"] == "value_error":
        message = error["msg"].removeprefix("Value error, ")
        return f"{key}: {message}" if key else message
    if error["type"] == "model_type":
        return f"{key} is a section, with the keys {', '.join(k for k in keys if k.startswith(key + '.'))}."
    return f"{key}: {error['msg']}, not {value!r}."
