"""The built-in toy task, which asks for the larger of two digits."""

from typing import Any

SPLITS = ("builtin:toy-train", "builtin:toy-eval")


def rows(split: str) -> list[dict[str, Any]]:
    """Returns the rows of one of the two splits. One pair of digits in five is held out."""
    held_out = split == SPLITS[1]
    pairs = [(a, b) for a in range(10) for b in range(10) if ((a + 2 * b) % 5 == 1) == held_out]
    return [{"prompt": f"max({a},{b})=", "answer": str(max(a, b))} for a, b in pairs]
