"""Tests the log-softmax, the distributions over logits, and the reduction of logits in chunks."""

import pytest
import torch
import torch.nn.functional as F
from helpers import relative_error, same_bytes

from mmcot_ds.kernels import ops, vocabulary
from mmcot_ds.kernels.distribution import Table, softmax
from mmcot_ds.media.sequence_format import MASKED
from tests.kernels.checks import check_against

TEMPERATURE = 0.7


def plain_log_softmax(logits, vocabulary_size):
    return (logits[:, :vocabulary_size] / TEMPERATURE).log_softmax(-1)


@pytest.mark.parametrize(("width", "vocabulary_size"), [(35, 27), (9000, 8999)])
def test_log_softmax(noise, width, vocabulary_size):
    check_against(
        lambda logits: ops.log_softmax(logits, vocabulary_size, TEMPERATURE),
        lambda logits: plain_log_softmax(logits, vocabulary_size),
        noise(4, width),
    )


@pytest.mark.parametrize(("width", "vocabulary_size"), [(35, 27), (17008, 17001)])
def test_a_distribution_agrees_with_its_table_of_log_probs(noise, width, vocabulary_size):
    p_logits = noise(4, width) * 2
    q_logits = noise(3, width + 5)
    p_logits[:, 3] = MASKED
    q_logits[:, 3] = MASKED
    chosen = torch.tensor([0, 5, vocabulary_size - 1, 5], device=p_logits.device)
    log_q = plain_log_softmax(q_logits.double(), vocabulary_size)

    def distribution(logits):
        return softmax(logits, vocabulary_size, TEMPERATURE)

    def table(logits):
        return plain_log_softmax(logits, vocabulary_size)

    check_against(
        lambda logits: distribution(logits).pick(chosen),
        lambda logits: table(logits)[range(4), chosen],
        p_logits,
    )
    check_against(
        lambda logits: distribution(logits).kl(distribution(q_logits)),
        lambda logits: F.kl_div(log_q, table(logits)[:3], reduction="none", log_target=True).sum(1),
        p_logits,
    )
    p = distribution(p_logits)
    expected_entropies = torch.special.entr(table(p_logits.double()).exp()).sum(1)
    assert relative_error(p.entropies(), expected_entropies) < 3e-6
    assert same_bytes(p.pick(chosen), Table(p.log_probs).pick(chosen))


@pytest.mark.parametrize("lowest", [MASKED, -torch.inf])
def test_thousands_of_impossible_tokens_in_a_row_change_nothing(noise, lowest):
    """A GPU normalises a row in blocks, and the first block here has no possible token."""
    logits = noise(2, 5000)
    logits[:, :4200] = lowest
    chosen = torch.tensor([4200, 4999], device=logits.device)
    expected = plain_log_softmax(logits.double(), 5000)[range(2), chosen]
    assert relative_error(softmax(logits, 5000, TEMPERATURE).pick(chosen), expected) < 3e-6


def test_a_draw_is_where_the_distribution_function_passes_the_noise(noise):
    logits = noise(12, 4200)
    for masked in (slice(0, 2), slice(2040, 2050), slice(4094, 4096)):
        logits[:, masked] = MASKED
    cumulative = logits[:, :4096].double().softmax(-1).cumsum(1)
    expected = torch.tensor([2, 4093, 2, 3, 700, 2039, 2050, 2051, 3000, 4092, 4093, 77], device=logits.device)
    # The noise lies in the middle of each expected token's interval. The first two rows get the extremes instead.
    uniforms = (cumulative[range(12), expected] + cumulative[range(12), expected - 1]) / 2
    uniforms[:2] = torch.tensor([0, 1])
    assert softmax(logits, 4096).draw(uniforms).tolist() == expected.tolist()

    drawn_from_nan = softmax(logits[:2] * torch.nan, 4096).draw(uniforms[:2])
    assert all(0 <= token < 4096 for token in drawn_from_nan.tolist())


def test_logits_are_reduced_in_chunks(noise, monkeypatch):
    monkeypatch.setattr(vocabulary, "CHUNK_ROWS", {"cpu": 8, "cuda": 8})
    chunk_sizes = set()

    def reducer(logits, rows):
        chunk_sizes.add(len(logits))
        return ops.log_softmax(logits, 30)[:, :2]

    def kernel(hidden, weight, bias):
        return vocabulary.reduce_logits(hidden, weight, bias, reducer)

    def formula(hidden, weight, bias):
        return (hidden @ weight.T + bias)[:, :30].log_softmax(-1)[:, :2]

    check_against(kernel, formula, noise(21, 16) / 2, noise(33, 16) / 2, noise(33))
    assert chunk_sizes == {8, 5}
