"""Tests attention against its formula in float64, and that decoding gives the bits of a packed forward pass."""

from importlib.util import find_spec

import pytest
import torch
from helpers import relative_error, same_bytes

from mmcot_ds.kernels import ops
from mmcot_ds.kernels.layout import AttentionLayout
from tests.kernels.checks import check_against


@pytest.fixture(params=[None, 64, 128])
def segments(request, monkeypatch):
    """Sets the length of the segments into which the Triton kernels cut a table.

    The longest table below has 140 entries. It is one segment by default, three segments of one tile each at 64, and a
    segment of two tiles followed by a short one at 128.
    """
    if request.param and find_spec("triton"):
        monkeypatch.setattr("mmcot_ds.kernels.cuda.flash.forward.SEGMENT_KEYS", request.param)


def shared_prefix_layout(device, bidirectional=False):
    """Returns a layout and its dense mask: a prefix of 70 tokens, which ends within a tile, and two continuations."""
    prefix = torch.arange(70)
    tables = [prefix, torch.cat([prefix, torch.arange(70, 140)]), torch.cat([prefix, torch.arange(140, 143)])]
    query_counts = [70, 70, 3]
    layout = AttentionLayout.causal(tables, query_counts, device)
    if bidirectional:
        layout.last_visible[80:135] = 134
    sequence_of_query = torch.repeat_interleave(torch.tensor(query_counts)).tolist()
    visible = torch.zeros(143, 143, dtype=torch.bool)
    for query, last_entry in enumerate(layout.last_visible.tolist()):
        table = tables[sequence_of_query[query]]
        visible[query, table[: last_entry + 1]] = True
    return layout, visible.to(device)


@pytest.mark.parametrize(("heads", "key_heads", "dim", "bidirectional"), [(6, 2, 10, False), (2, 2, 128, True)])
@pytest.mark.slow
def test_attention(noise, heads, key_heads, dim, bidirectional, segments):
    q = noise(143, heads, dim)
    k = noise(143, key_heads, dim)
    v = noise(143, key_heads, dim)
    layout, visible = shared_prefix_layout(q.device, bidirectional)

    def formula(q, k, v):
        k, v = (x.repeat_interleave(heads // key_heads, 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k).masked_fill(~visible, -torch.inf) / dim**0.5
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)

    check_against(lambda q, k, v: ops.attention(q, k, v, layout), formula, q, k, v)


def test_decoding_from_a_scattered_cache_gives_the_bits_of_the_packed_pass(noise, segments):
    q = noise(143, 6, 16)
    k = noise(143, 2, 16)
    v = noise(143, 2, 16)
    packed_layout, _ = shared_prefix_layout(q.device)
    packed = ops.attention(q, k, v, packed_layout)

    pool_rows = torch.randperm(200, generator=torch.Generator().manual_seed(0))[:143]
    pools = [torch.full((200, 2, 16), torch.nan).to(x).index_copy(0, pool_rows.to(x.device), x) for x in (k, v)]
    positions = [0, 63, 64, 69, 70, 127, 128, 139]
    tables = [pool_rows[: position + 1] for position in positions]
    decode_layout = AttentionLayout.causal(tables, [1] * len(positions), q.device)
    decoded = ops.attention(q[positions], *pools, decode_layout)

    if ops.fuses(q) and not q.is_cuda:  # Triton's interpreter multiplies with numpy, which is not batch-invariant.
        assert relative_error(decoded, packed[positions]) < 1e-6
    else:
        assert same_bytes(decoded, packed[positions])
