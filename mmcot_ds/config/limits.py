"""Limits the size and nesting of a config, so that a wrong file is refused before it exhausts memory or the stack."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import yaml

from mmcot_ds.core.errors import InputError
from mmcot_ds.core.text_files import read_text

MAX_DEPTH = 50
MAX_VALUES = 10_000  # keys, scalars, lists and mappings together
MAX_CHARACTERS = 1_000_000
_MAX_DIGITS = 100

TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
TOO_MANY_VALUES = f"has more than {MAX_VALUES:,} keys and values"


def read_config_text(path: Path, setting: str) -> str:
    """Returns the text of a config file. A file that is too large, such as a data set, is refused unread."""
    # If the file can't be examined, `read_text` says why.
    with suppress(OSError):
        if path.expanduser().stat().st_size > MAX_CHARACTERS:
            raise InputError(f"{setting}: '{path}' is larger than {MAX_CHARACTERS:,} bytes, the limit for a config.")
    return read_text(path, setting)


def check_size(tree: object, source: str) -> None:
    """Checks that nested values, or the nodes of a YAML document, stay within the limits.

    A value counts each time that it is reached. That stops a small document whose aliases multiply into billions of
    values, and one that contains itself. Error messages begin with `source`.
    """
    values = 1
    characters = 0
    unvisited = [(tree, 0)]
    while unvisited:
        value, depth = unvisited.pop()
        scalar = value.value if isinstance(value, yaml.ScalarNode) else value
        characters += len(scalar) if isinstance(scalar, str) else 0
        children = _children(value)
        values += len(children)
        if depth > MAX_DEPTH:
            raise InputError(f"{source} {TOO_DEEP}.")
        if values > MAX_VALUES:
            raise InputError(f"{source} {TOO_MANY_VALUES}, counting each use of an alias.")
        if characters > MAX_CHARACTERS:
            raise InputError(f"{source} has more than {MAX_CHARACTERS:,} characters, counting each use of an alias.")
        # Python refuses to print a very long integer, so no later message could show this one.
        if isinstance(value, int) and abs(value) >= 10**_MAX_DIGITS:
            raise InputError(f"{source} has a number of more than {_MAX_DIGITS} digits.")
        unvisited += [(child, depth + 1) for child in children]


def _children(value: object) -> list[object]:
    if isinstance(value, yaml.MappingNode):
        return [node for pair in value.value for node in pair]
    if isinstance(value, yaml.SequenceNode):
        return value.value
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    return list(value) if isinstance(value, list | tuple) else []
