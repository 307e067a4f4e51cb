"""Defines the base class and the constrained value types that the sections of the config are built from."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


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


class Section(BaseModel):
    """A section of the config is immutable, and refuses unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
