"""Rewards for a BAGEL with random weights."""

import numpy as np
from PIL import Image


def redness(completion_images: list[list[Image.Image]]) -> list[float]:
    """How much more red than blue the last image has, from -1 to 1."""
    means = [np.asarray(images[-1]).mean((0, 1)) / 255 if images else np.zeros(3) for images in completion_images]
    return [float(red - blue) for red, _, blue in means]


def every_other(completions: list[str]) -> list[float]:
    """Sends half of each group down each route, for a memory test."""
    return [float(number % 2) for number in range(len(completions))]
