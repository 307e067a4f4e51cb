"""The built-in rewards that check an answer or a format.

They run on whatever a model writes, and a call that runs out of time fails for its whole group. So every regular
expression in this package either consumes what it scans or looks at a bounded window, which keeps the time linear in
the completion's length.
"""

from mmcot_ds.rewards.builtin.completion import text_of
from mmcot_ds.rewards.builtin.references import check_references
from mmcot_ds.rewards.builtin.scores import (
    builtin_rewards,
    exact_match,
    final_number,
    follows_format,
    math_equal,
    multiple_choice,
)

__all__ = [
    "builtin_rewards",
    "check_references",
    "exact_match",
    "final_number",
    "follows_format",
    "math_equal",
    "multiple_choice",
    "text_of",
]
