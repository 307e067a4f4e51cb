"""What sampling and the objectives ask of a softmax over logits."""

from abc import ABC, abstractmethod
from functools import cached_property

from torch import Tensor

from mmcot_ds.kernels import ops
from mmcot_ds.kernels.sampling import sample


class Distribution(ABC):
    """One for each row. Every way of reading a log-prob gives the same bits."""

    rows: int

    @property
    @abstractmethod
    def log_probs(self) -> Tensor:
        """[rows, choices]."""

    @abstractmethod
    def pick(self, chosen: Tensor) -> Tensor:
        """The log-prob of one choice in each row."""

    @abstractmethod
    def entropies(self) -> Tensor:
        """Without a gradient."""

    @abstractmethod
    def kl(self, other: "Distribution") -> Tensor:
        """KL(self || other), for the first rows if `other` has fewer. `other` is a constant."""

    def draw(self, uniforms: Tensor, top_k: int = 0, top_p: float = 1.0) -> Tensor:
        return sample(self.log_probs, uniforms, top_k, top_p)


class Table(Distribution):
    """Holds every log-prob."""

    def __init__(self, log_probs: Tensor) -> None:
        self._log_probs, self.rows = log_probs, len(log_probs)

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
    """Reads the logits again for each question, which on a GPU is much faster than writing a table."""

    def __init__(self, logits: Tensor, vocabulary: int, temperature: float) -> None:
        self._inputs, self.rows = (logits, vocabulary, temperature), len(logits)
        self._softmax = ops.kernels_for(logits).Softmax(*self._inputs)

    @cached_property
    def log_probs(self) -> Tensor:
        return ops.log_softmax(*self._inputs)

    def pick(self, chosen: Tensor) -> Tensor:
        return self._softmax.pick(chosen)

    def entropies(self) -> Tensor:
        return self._softmax.sums[:, 2]

    def kl(self, other: Distribution) -> Tensor:
        assert isinstance(other, _Streamed)
        return self._softmax.kl(other._softmax)

    def draw(self, uniforms: Tensor, top_k: int = 0, top_p: float = 1.0) -> Tensor:
        return super().draw(uniforms, top_k, top_p) if top_k or top_p < 1 else self._softmax.draw(uniforms)


def softmax(logits: Tensor, vocabulary: int, temperature: float = 1.0) -> Distribution:
    """Head rows beyond the vocabulary get no probability."""
    if ops.fuses(logits):
        return _Streamed(logits, vocabulary, temperature)
    return Table(ops.log_softmax(logits, vocabulary, temperature))


def kl(left: Tensor, right: Tensor) -> Tensor:
    """Between two tables of log-probs."""
    return (left.exp() * (left - right)).sum(-1)
