"""On-policy distillation."""

from torch import Tensor


def reverse_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """KL(student || teacher) for each row of log-probs [rows, vocabulary]."""
    return (student.exp() * (student - teacher)).sum(-1)
