"""Defines the base class and the constrained value types that the sections of the config are built from."""

import json
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue


class Unquoted(str):
    """A YAML scalar that was written without quotes, and so may stand for a number or a boolean."""


def _with_json_types(value: object) -> object:
    """Gives each unquoted scalar the type that it has in JSON. Python's True and False count as booleans too."""
    if isinstance(value, dict):
        return {key: _with_json_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_json_types(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    try:
        return json.loads(value.lower())
    except json.JSONDecodeError:
        return str(value)


def _split_on_commas(value: object) -> object:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


# A field annotated with `Listed` accepts the string "a,b" as well as the list [a, b].
Listed = BeforeValidator(_split_on_commas)
Count = Annotated[int, Field(ge=0)]
Size = Annotated[int, Field(ge=1)]
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Beta = Annotated[float, Field(ge=0, lt=1)]  # the decay of a moving average
Text = Annotated[str, Field(min_length=1)]
Names = Annotated[tuple[Text, ...], Listed]
# A mapping that is passed on to another program, so the schema can't say which types its values should have.
JsonMapping = Annotated[dict[str, JsonValue], BeforeValidator(_with_json_types)]


class Section(BaseModel):
    """A section of the config is immutable, and refuses unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
