"""Defines the two sections of the config that only BAGEL reads: `model.bagel` and `rollout.flow`."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from mmcot_ds.config.base import Listed, NonNegative, Positive, Scale, Section, Size, Text

LATENT_PIXELS = 16  # pixels along the side of one VAE latent token
LATENT_GRID = 64  # latent tokens along the side of their position-embedding table
PATCH_PIXELS = 14  # pixels along the side of one ViT patch
PATCH_GRID = 70  # patches along the side of their position-embedding table

Fraction = Annotated[float, Field(ge=0, le=1)]
Expert = Literal["understanding", "generation"]


def _check_sides(sides: tuple[int, ...], token_pixels: int, grid: int) -> None:
    """Checks that each image side is a whole number of tokens, and fits the position-embedding table."""
    longest = token_pixels * grid
    if any(side % token_pixels or side > longest for side in sides):
        raise ValueError(f"an image side must be a multiple of {token_pixels}, and at most {longest}")


class BagelConfig(Section):
    """`model.bagel` configures which of BAGEL's two experts are trained, and how input images are encoded."""

    experts: Annotated[tuple[Expert, ...], Listed, Field(min_length=1)] = ("understanding", "generation")
    vae_sides: Annotated[tuple[Size, Size], Listed] = (512, 1024)
    vit_sides: Annotated[tuple[Size, Size], Listed] = (224, 980)
    sample_latents: bool = True

    @model_validator(mode="after")
    def _check_side_ranges(self) -> Self:
        _check_sides(self.vae_sides, LATENT_PIXELS, LATENT_GRID)
        _check_sides(self.vit_sides, PATCH_PIXELS, PATCH_GRID)
        if self.vae_sides[0] > self.vae_sides[1] or self.vit_sides[0] > self.vit_sides[1]:
            raise ValueError("give vae_sides and vit_sides as [minimum, maximum]")
        return self


class FlowConfig(Section):
    """`rollout.flow` configures image generation by flow matching, and which flow steps are trained on."""

    ask: Literal["token", "marker", "always"] = "token"
    marker: Text = "<image_start>"
    end_on_image: bool = False
    height: Size | None = None
    width: Size | None = None
    timesteps: Annotated[int, Field(ge=2, le=10_000)] = 50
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
        """The number of flow steps. The timesteps include both ends, so there is one step fewer."""
        return self.timesteps - 1

    @property
    def contexts(self) -> int:
        """The number of contexts in which a guided flow step computes a velocity.

        The first is the full context. Text guidance adds one without the text, and image guidance one without the
        images. Turning text guidance off turns all guidance off.
        """
        if self.text_guidance == 1:
            return 1
        if self.image_guidance == 1:
            return 2
        return 3

    @field_validator("height", "width")
    @classmethod
    def _check_side(cls, side: int | None) -> int | None:
        if side is not None:
            _check_sides((side,), LATENT_PIXELS, LATENT_GRID)
        return side

    @model_validator(mode="after")
    def _check_settings_agree(self) -> Self:
        if (self.height is None) != (self.width is None):
            raise ValueError("set both rollout.flow.height and rollout.flow.width, or neither")
        if not self.window <= (self.window_within or self.steps) <= self.steps:
            raise ValueError(
                "rollout.flow.window must fit in rollout.flow.window_within, and both must fit in the "
                f"{self.steps} flow step(s) that rollout.flow.timesteps gives"
            )
        if self.guidance_interval[0] >= self.guidance_interval[1]:
            raise ValueError("give rollout.flow.guidance_interval as [low, high]")
        if self.marker != "<image_start>" and self.ask != "marker":
            raise ValueError("rollout.flow.marker needs rollout.flow.ask=marker")
        return self
