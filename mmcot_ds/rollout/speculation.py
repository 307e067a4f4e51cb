"""Guesses a sample's next tokens without a second model, by finding its last tokens in a text that it may be repeating.

The texts are its prompt, its own response, and the responses of the other samples of its group. A guess is kept only if
the sampler draws that very token, so the guesses decide the speed and nothing else.
"""

from collections.abc import Sequence

_TOKEN_BITS = 20
_KEY_TOKENS = 3  # Texts are searched by their runs of this many tokens.
_KEY_MASK = 2 ** (_TOKEN_BITS * _KEY_TOKENS) - 1
_PLACE_BITS = 32
# A wrong guess can cost a sample one decode step, so its first guess waits until this many tokens match a text.
_LEAST_MATCH = 4
_MOST_TOKENS = 256  # From about this size on, a decode step takes time in proportion to its tokens.


class Texts:
    """The texts of one group, with the first place at which each run of tokens ends.

    Keys and places are packed into integers, because a tuple for each token would keep the garbage collector busy.
    """

    def __init__(self, prompt: list[int]) -> None:
        self.texts = [prompt]
        self.places: dict[int, int] = {}
        self.last_key = 0  # the key of the prompt's last tokens, which a response's first keys also cover
        for length, token in enumerate(prompt, 1):
            self.last_key = (self.last_key << _TOKEN_BITS | token) & _KEY_MASK
            self.places.setdefault(self.last_key, length)


class Guesser:
    """Follows one response, and the text that its last tokens match."""

    def __init__(self, group: Texts) -> None:
        self._group = group
        self._text: list[int] = []
        self._text_bits = len(group.texts) << _PLACE_BITS
        group.texts.append(self._text)
        self._key = group.last_key
        self._source: Sequence[int] = ()  # the text that is being repeated
        self._source_index = 0  # of the token that would come next
        self._matched = 0
        self._least_match = _LEAST_MATCH
        self._steps_saved = 0

    def observe(self, token: int) -> None:
        """Adds a token to the response."""
        self._text.append(token)
        self._key = (self._key << _TOKEN_BITS | token) & _KEY_MASK
        # On reaching the end of its source, a sample looks for another. That source may be a sample that is writing
        # the same tokens in the same steps, which would never have a next token to offer.
        if self._source_index + 1 < len(self._source) and self._source[self._source_index] == token:
            self._source_index += 1
            self._matched += 1
            return
        own_place = self._text_bits | len(self._text)
        place = self._group.places.setdefault(self._key, own_place)
        if place == own_place:
            self._source = ()
            self._matched = 0
        else:
            text_number, self._source_index = divmod(place, 1 << _PLACE_BITS)
            self._source = self._group.texts[text_number]
            self._matched = _KEY_TOKENS

    def guess(self, skip: int, most: int) -> Sequence[int]:
        """Returns guesses for the tokens after the next `skip`. The longer the match is, the more of them there are."""
        if self._matched < self._least_match:
            return ()
        start = self._source_index + skip
        return self._source[start : start + min(most, self._matched)]

    def record(self, guessed: int, right: int) -> None:
        """Notes how many of a run's guesses were right.

        While its guesses have saved more decode steps than they have wasted, a sample guesses after the shortest match.
        Otherwise, each run doubles the length of the match that it waits for.
        """
        self._steps_saved += right - (right < guessed)  # A wrong guess wastes the step that is already on its way.
        self._least_match = _KEY_TOKENS if self._steps_saved > 0 else 2 * self._least_match


def share_out_guesses(wanted: Sequence[Sequence[int]], step_size: int) -> list[Sequence[int]]:
    """Shortens the guesses of a step's samples evenly, so that they fit in a step that is worth its time.

    `step_size` is the number of tokens that the step would be padded to anyway. A larger step takes longer, so it is
    chosen only if the guesses fill it.
    """
    lengths = [len(guesses) for guesses in wanted]
    while step_size < _MOST_TOKENS and len(wanted) + sum(lengths) >= 2 * step_size:
        step_size *= 2
    room = step_size - len(wanted)
    counts = [0] * len(wanted)
    for depth in range(max(lengths)):
        takers = [number for number, length in enumerate(lengths) if length > depth][:room]
        room -= len(takers)
        for number in takers:
            counts[number] += 1
    return [guesses[:count] for guesses, count in zip(wanted, counts, strict=True)]
