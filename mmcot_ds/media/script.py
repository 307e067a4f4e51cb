"""What a medium and the rollout engine say to each other while a response is sampled.

A script is a generator that describes one response, or one turn of it. It yields a request, the engine sends back the
result, and at the end the script returns its blocks. The engine batches the requests of many scripts together.
"""

from collections.abc import Callable, Container, Generator, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmcot_ds.config.rollout import RolloutConfig
from mmcot_ds.core.randomness import Address
from mmcot_ds.core.trajectory import Block, ObservationBlock, Prompt, StopReason, Trajectory
from mmcot_ds.layers.visual_inputs import InputImage, VisualInput

# As a token or a code, this stands for what the decode step before drew. That value need not have left the device.
PREVIOUS = -1
NO_TOKEN = -1


class ResponseRequest(NamedTuple):
    """What a script needs to know about the turn that it is to sample."""

    prompt: Prompt
    config: RolloutConfig
    address: Address  # of the response's noise; it ends with the group and the sample
    device: torch.device
    imposed_codes: Sequence[Tensor] = ()  # images that replace the sampled ones, for the swapped-images ablation
    earlier: Sequence[Block] = ()  # the turns before this one, each followed by its observation
    observed_images: Sequence[str] = ()  # the keys of the images in those observations

    @property
    def last_token(self) -> int:
        """The token before this turn. It is the input of the turn's first decode step."""
        return int(self.earlier[-1].token_ids[-1] if self.earlier else self.prompt.ids[-1])

    @property
    def images_before(self) -> int:
        """How many images the earlier turns generated. Images are numbered, and limited, over the whole response."""
        return sum(block.modality == "image" for block in self.earlier)

    @property
    def text_address(self) -> Address:
        """The address of the noise of this turn's text."""
        turn = sum(isinstance(block, ObservationBlock) for block in self.earlier)
        return (*self.address, "turn", turn, "text") if turn else (*self.address, "text")


class StepInput(NamedTuple):
    """The input of one decode step of one response."""

    token: int
    noise: Sequence[float] = ()  # for the draw that follows: one number for a token, or one for each factor of a code
    may_open_image: bool = False
    place: int = -1  # the place within an image, if the token is a placeholder that carries codes
    codes: Sequence[int] = ()
    forced_token: int = NO_TOKEN  # taken in place of the drawn token, as under `rollout.force_caps`


class Draws(NamedTuple):
    """The results of a `Decode`, with a row for each decode step.

    Every step draws from both heads, so that responses in text and responses within an image can share a batch.
    """

    tokens: Tensor
    log_probs: Tensor
    codes: Tensor  # [steps, factors]
    code_log_probs: Tensor


class Branch(NamedTuple):
    """Input rows that attend to the first `start` tokens of a sequence, and to themselves."""

    start: int
    rows: Tensor
    visual_inputs: Sequence[VisualInput]


class Decode(NamedTuple):
    """Asks for a decode step for each input, until a step draws one of `stop_tokens`. The reply is their `Draws`."""

    inputs: Iterator[StepInput]
    stop_tokens: Container[int] = ()
    # This is called once with each drawn token that is no stop token, in order. If it returns True, decoding stops too.
    stops_at: Callable[[int], bool] | None = None


class Extend(NamedTuple):
    """Asks for a branch to be added to the sequence in one forward pass. The reply is None."""

    branch: Branch


class Denoise(NamedTuple):
    """Asks for the image head's output at the image positions of each branch. The sequence stays as it is."""

    branches: list[Branch]


class Wait(NamedTuple):
    """Asks the engine to start some work, and to go on with other responses meanwhile. The reply is its result.

    Under tensor parallelism several ranks run the same script. Only one of them starts the work, and it pickles the
    result for the others.
    """

    start: Callable[[], Future[Any]]


class Start(NamedTuple):
    """Starts the sequence with this prompt. Only a `Wait` may come before it. The reply is None."""

    prompt: Prompt
    images: Sequence[InputImage] = ()  # those of the prompt that an environment added, which are not in the data


Request = Start | Decode | Extend | Denoise | Wait
Script = Generator[Request, Any, tuple[list[Block], StopReason]]  # of a response, after its `Start`
SampleScript = Generator[Request, Any, Trajectory]


def text_inputs(
    first_token: int, noise: Sequence[float], may_open_image: bool, forced_last: int
) -> Iterator[StepInput]:
    """Yields the inputs for a run of text, with one decode step for each number in `noise`."""
    for number, uniform in enumerate(noise, 1):
        token = first_token if number == 1 else PREVIOUS
        yield StepInput(
            token, [uniform], may_open_image, forced_token=forced_last if number == len(noise) else NO_TOKEN
        )
