"""The settings that only BAGEL reads: `model.bagel` and `rollout.flow`."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from mmcot_ds.config.base import Listed, NonNegative, Positive, Section, Size, Text

LATENT_PIXELS, LATENT_GRID = 16, 64  # the side of a latent token, and of the table of their places
PATCH_PIXELS, PATCH_GRID = 14, 70  # the same for the ViT

Fraction = Annotated[float, Field(ge=0, le=1)]
Scale = Annotated[float, Field(ge=1)]
Expert = Literal["understanding", "generation"]


def _check_sides(sides: tuple[int, ...], pixels: int, grid: int) -> None:
    if any(side % pixels or side > pixels * grid for side in sides):
        raise ValueError(f"a side must be a multiple of {pixels}, and at most {pixels * grid}")


class BagelConfig(Section):
    experts: Annotated[tuple[Expert, ...], Listed, Field(min_length=1)] = ("understanding", "generation")
    vae_sides: Annotated[tuple[Size, Size], Listed] = (512, 1024)
    vit_sides: Annotated[tuple[Size, Size], Listed] = (224, 980)
    sample_latents: bool = True

    @model_validator(mode="after")
    def _sides_fit_the_tables(self) -> Self:
        _check_sides(self.vae_sides, LATENT_PIXELS, LATENT_GRID)
        _check_sides(self.vit_sides, PATCH_PIXELS, PATCH_GRID)
        if self.vae_sides[0] > self.vae_sides[1] or self.vit_sides[0] > self.vit_sides[1]:
            raise ValueError("give vae_sides and vit_sides as [least, most]")
        return self


class FlowConfig(Section):
    ask: Literal["token", "marker", "always"] = "token"
    marker: Text = "<image_start>"
    end_on_image: bool = False
    height: Size | None = None
    width: Size | None = None
    timesteps: Annotated[int, Field(ge=2)] = 50
    shift: Positive = 3.0
    text_guidance: Scale = 4.0
    image_guidance: Scale = 1.5
    guidance_interval: Annotated[tuple[Fraction, Fraction], Listed] = (0.4, 1.0)
    renorm: Literal["global", "channel", "text_channel"] = "global"
    renorm_min: Fraction = 0.0
    noise: NonNegative = 0.7
    window: Size = 2
    window_within: Size | None = None
    sft_shift: Positive = 1.0

    @property
    def steps(self) -> int:
        return self.timesteps - 1

    @property
    def contexts(self) -> int:
        """How many a guided step is computed in."""
        return 1 if self.text_guidance == 1 else 2 if self.image_guidance == 1 else 3

    @field_validator("height", "width")
    @classmethod
    def _can_be_drawn(cls, side: int | None) -> int | None:
        _check_sides(() if side is None else (side,), LATENT_PIXELS, LATENT_GRID)
        return side

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.height is None) != (self.width is None):
            raise ValueError("set both rollout.flow.height and rollout.flow.width, or neither")
        if not self.window <= (self.window_within or self.steps) <= self.steps:
            raise ValueError(
                f"rollout.flow.window must fit in rollout.flow.window_within, and both in the {self.steps} step(s) "
                "between the timesteps"
            )
        if self.guidance_interval[0] >= self.guidance_interval[1]:
            raise ValueError("give rollout.flow.guidance_interval as [low, high]")
        if self.marker != "<image_start>" and self.ask != "marker":
            raise ValueError("rollout.flow.marker needs rollout.flow.ask=marker")
        return self
