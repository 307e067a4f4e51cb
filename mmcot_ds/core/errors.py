"""Defines the error for faults that the user can fix, and a helper that suggests the name they meant."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Reports a fault in the config, data, rewards or launch. The command line shows it without a traceback."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that names the choice nearest to `word`, or lists every choice if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(word.lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    return f"Choose from: {', '.join(sorted(by_lower_case.values()))}."
