"""Tests the token sampler, and the noise that it draws with."""

import numpy as np
import pytest
import torch
from helpers import DEVICE
from transformers import TopKLogitsWarper, TopPLogitsWarper

from mmcot_ds.core.randomness import uniforms
from mmcot_ds.kernels.sampling import sample

DRAWS = 20_000


def frequencies(log_probs, **truncation):
    """Returns how often each token is drawn. The noise is an even grid, so the result is exact to 1 / DRAWS."""
    grid = (torch.arange(DRAWS, dtype=torch.float64, device=DEVICE) + 0.5) / DRAWS
    tokens = sample(log_probs.to(DEVICE).expand(DRAWS, -1), grid, **truncation)
    return tokens.bincount(minlength=log_probs.shape[1]).cpu() / DRAWS


@pytest.mark.slow
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.8), (40, 0.5), (1, 1.0), (10_000, 1e-9)])
def test_draws_follow_the_distribution_that_transformers_would_sample(top_k, top_p):
    log_probs = (torch.randn(1, 700, generator=torch.Generator().manual_seed(0)) * 2).log_softmax(-1)
    truncated = log_probs
    if top_k:
        truncated = TopKLogitsWarper(top_k)(None, truncated)
    if top_p < 1:
        truncated = TopPLogitsWarper(top_p)(None, truncated)
    expected = truncated.softmax(-1)[0]
    actual = frequencies(log_probs, top_k=top_k, top_p=top_p)
    assert (actual - expected).abs().max() < 1.1 / DRAWS
    assert not actual[expected == 0].any()


def test_extreme_noise_never_draws_a_masked_token():
    logits = torch.full((4, 600), -torch.inf)
    logits[:, [3, 300, 511]] = 0
    noise = torch.tensor([0.0, 2.0**-53, 1 - 2.0**-53, 1.0], dtype=torch.float64)
    assert sample(logits.log_softmax(-1).to(DEVICE), noise.to(DEVICE)).tolist() == [3, 3, 511, 511]


@pytest.mark.parametrize("truncation", [{}, {"top_k": 5, "top_p": 0.9}])
def test_a_row_of_nan_stays_within_the_vocabulary(truncation):
    noise = torch.tensor([0.5], dtype=torch.float64, device=DEVICE)
    assert 0 <= sample(torch.full((1, 300), torch.nan, device=DEVICE), noise, **truncation).item() < 300


def test_noise_is_uniform_and_a_function_of_its_address_alone():
    values = uniforms(50_000, "train", 0, 1, 2, 3)
    assert np.abs(np.sort(values) - np.linspace(0, 1, len(values))).max() < 0.01
    assert (uniforms(7, "train", 0, 1, 2, 3) == values[:7]).all()
    for address in [("train", 1, 1, 2, 3), ("train", 0, 2, 2, 3), ("train", 0, 1, 3, 2), ("eval", 0, 1, 2, 3)]:
        assert abs(np.corrcoef(values, uniforms(50_000, *address))[0, 1]) < 0.02


def test_noise_is_the_same_in_every_version():
    assert uniforms(2, "train", 0, 1, 0, 0, "text").tolist() == [0.6529721160366321, 0.3390237235055873]
