"""The softmax of a model's logits, with the operations that sampling and the objectives need from it."""

from abc import ABC, abstractmethod
from functools import cached_property

from torch import Tensor

from mmcot_ds.kernels import ops
from mmcot_ds.kernels.sampling import sample


class Distribution(ABC):
    """A categorical distribution for each row of a tensor of logits. Every method sees the same log-prob bits."""

    rows: int

    @property
    @abstractmethod
    def log_probs(self) -> Tensor:
        """Returns every log-prob, as [rows, choices]."""

    @abstractmethod
    def pick(self, chosen: Tensor) -> Tensor:
        """Returns the log-prob of the choice `chosen[row]` in each row."""

    @abstractmethod
    def entropies(self) -> Tensor:
        """Returns the entropy of each row, without a gradient."""

    @abstractmethod
    def kl(self, other: "Distribution") -> Tensor:
        """Returns KL(self || other) for each row, treating `other` as a constant.

        If `other` has fewer rows, it is compared with the first rows of this distribution.
        """

    def draw(self, uniforms: Tensor, top_k: int = 0, top_p: float = 1.0) -> Tensor:
        """Samples one choice in each row, using `uniforms` [rows] as the noise."""
        return sample(self.log_probs, uniforms, top_k, top_p)


class Table(Distribution):
    """A distribution that stores every log-prob in a tensor of [rows, choices]."""

    def __init__(self, log_probs: Tensor) -> None:
        self._log_probs = log_probs
        self.rows = len(log_probs)

    @property
    def log_probs(self) -> Tensor:
        return self._log_probs

    def pick(self, chosen: Tensor) -> Tensor:
        return self._log_probs.gather(1, chosen[:, None])[:, 0]

    def entropies(self) -> Tensor:
        detached = self._log_probs.detach()
        return -detached.exp().mul_(detached).sum(1)

    def kl(self, other: Distribution) -> Tensor:
        return kl(self._log_probs[: other.rows], other.log_probs)


class _Streamed(Distribution):
    """A distribution that reads the logits again in each method, which on a GPU is much faster than writing a table."""

    def __init__(self, logits: Tensor, vocabulary: int, temperature: float) -> None:
        self._logits = logits
        self._vocabulary = vocabulary
        self._temperature = temperature
        self._softmax = ops.kernels_for(logits).Softmax(logits, vocabulary, temperature)
        self.rows = len(logits)

    @cached_property
    def log_probs(self) -> Tensor:
        return ops.log_softmax(self._logits, self._vocabulary, self._temperature)

    def pick(self, chosen: Tensor) -> Tensor:
        return self._softmax.pick(chosen)

    def entropies(self) -> Tensor:
        return self._softmax.entropies()

    def kl(self, other: Distribution) -> Tensor:
        assert isinstance(other, _Streamed)
        return self._softmax.kl(other._softmax)

    def draw(self, uniforms: Tensor, top_k: int = 0, top_p: float = 1.0) -> Tensor:
        if top_k or top_p < 1:  # Truncation ranks the choices, so it needs the whole table.
            return super().draw(uniforms, top_k, top_p)
        return self._softmax.draw(uniforms)


def softmax(logits: Tensor, vocabulary: int, temperature: float = 1.0) -> Distribution:
    """Returns the distribution over the first `vocabulary` logits of each row.

    A model's head may have more rows than its vocabulary has tokens. Those extra logits get no probability.
    """
    if ops.fuses(logits):
        return _Streamed(logits, vocabulary, temperature)
    return Table(ops.log_softmax(logits, vocabulary, temperature))


def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Returns KL(p || q) for each row of two tables of log-probs."""
    return (log_p.exp() * (log_p - log_q)).sum(-1)
