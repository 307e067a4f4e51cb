"""Properties of the sampler, against an inversion of the distribution function in Python's exact numbers."""

import math
from fractions import Fraction
from itertools import accumulate

import torch
from helpers import DEVICE
from hypothesis import given
from hypothesis import strategies as st

from mmcot_ds.kernels.sampling import sample

vocabularies = st.sampled_from([1, 2, 7, 255, 256, 257, 700])  # on both sides of the search's block of 256 tokens
top_ks = st.sampled_from([0, 0, 1, 2, 5, 256, 1000])
top_ps = st.sampled_from([1.0, 1.0, 0.9375, 0.75, 0.5, 0.0625])  # few bits, so that products with them are exact
uniforms = st.floats(0, 1, exclude_max=True)


@st.composite
def distributions(draw, vocabulary):
    """One row of log-probs. It may be flat or steep, and may have ties and masked tokens."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    logits = torch.randn(vocabulary, generator=generator) * draw(st.sampled_from([1, 0, 4, 20]))
    if draw(st.booleans()):
        logits = logits.round()
    masked = torch.rand(vocabulary, generator=generator) < draw(st.sampled_from([0, 0.3, 0.99]))
    masked[draw(st.integers(0, vocabulary - 1))] = False
    return logits.masked_fill(masked, -math.inf).log_softmax(0).to(DEVICE)


def kept_masses(log_probs, top_k, top_p):
    """Returns each token's probability in whole units of 2^-48, or 0 if top-k and then top-p cut the token off."""
    values = log_probs.tolist()
    masses = [math.floor(Fraction(probability) * 2**48) for probability in log_probs.exp().tolist()]
    ranked = sorted(range(len(values)), key=values.__getitem__, reverse=True)
    least_kept = values[ranked[:top_k][-1]] if top_k else -math.inf
    if top_p < 1:
        ranked = [token for token in ranked if values[token] >= least_kept]
        missing = math.floor(sum(masses[token] for token in ranked) * Fraction(top_p))
        for token in ranked:
            least_kept = values[token]
            missing -= masses[token]
            if missing <= 0:
                break
    return [mass if value >= least_kept else 0 for mass, value in zip(masses, values, strict=True)]


def draw_tokens(log_probs, noise, top_k, top_p):
    return sample(log_probs, torch.tensor(noise, dtype=torch.float64, device=DEVICE), top_k, top_p).tolist()


@given(vocabularies.flatmap(distributions), top_ks, top_ps)
def test_each_token_is_drawn_at_both_ends_of_its_interval(log_probs, top_k, top_p):
    """The intervals tile [0, 1), so a single unit of mass that goes to the wrong token fails this."""
    masses = kept_masses(log_probs, top_k, top_p)
    total = sum(masses)
    noise = []
    expected = []
    for token, end in enumerate(accumulate(masses)):
        if masses[token]:
            first_and_last_unit = (end - masses[token], end - 1)
            noise += [(unit + 0.5) / total for unit in first_and_last_unit]
            expected += [token, token]
    assert draw_tokens(log_probs.expand(len(noise), -1), noise, top_k, top_p) == expected


@given(vocabularies.flatmap(distributions), top_ks, top_ps, st.lists(uniforms, max_size=10))
def test_no_noise_draws_a_token_that_is_masked_or_cut_off(log_probs, top_k, top_p, noise):
    noise = [0.0, *sorted(noise), math.nextafter(1, 0)]
    tokens = draw_tokens(log_probs.expand(len(noise), -1), noise, top_k, top_p)
    kept = [token for token, mass in enumerate(kept_masses(log_probs, top_k, top_p)) if mass]
    assert set(tokens) <= set(kept)
    assert tokens == sorted(tokens)
    assert (tokens[0], tokens[-1]) == (kept[0], kept[-1])


@given(st.data(), vocabularies, top_ks, top_ps, st.lists(uniforms, min_size=2, max_size=6))
def test_a_row_draws_the_same_token_alone_as_in_a_batch(data, vocabulary, top_k, top_p, noise):
    rows = [data.draw(distributions(vocabulary)) for _ in noise]
    alone = [draw_tokens(row[None], [uniform], top_k, top_p)[0] for row, uniform in zip(rows, noise, strict=True)]
    assert draw_tokens(torch.stack(rows), noise, top_k, top_p) == alone
