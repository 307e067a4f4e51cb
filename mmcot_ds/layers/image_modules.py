"""The interface to the modules with which a language model embeds and predicts the positions of a generated image."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn


class ImageModules(ABC):
    """A view of a policy's image embeddings and image head. The policy owns the modules themselves."""

    code_size: int  # how many values each code can take, or 0 if the head's output is not sampled as codes
    head: nn.Linear  # for codes, its output is [factors x code_size] logits
    inputs: list[nn.Module]  # the modules that `embed` uses
    outputs: list[nn.Module]  # the modules that `features` uses, and the head

    @abstractmethod
    def embed(self, codes: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns embeddings [tokens, hidden], given codes [tokens, factors] and each token's place in its image."""

    def features(self, hidden: Tensor) -> Tensor:
        """Returns the input of the image head, given the decoder's hidden states."""
        return hidden
