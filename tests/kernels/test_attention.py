"""Tests attention against its formula in float64, and that decoding gives the bits of a packed forward pass."""

import json
import os
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import pairwise

import pytest
import torch
from helpers import ROOT, relative_error, run_command, same_bytes

from mmcot_ds.kernels import ops
from mmcot_ds.kernels.layout import AttentionLayout, AttentionOptions
from tests.kernels.checks import check_against, skip_without_tma
from tests.kernels.test_linear_layers import H100_SHARED_BYTES


@pytest.fixture(params=[None, 64, 128])
def segments(request, monkeypatch):
    """Sets the length of the segments into which the Triton kernels cut a table.

    The longest table below has 140 entries. It is one segment by default, three segments of one tile each at 64, and a
    segment of two tiles followed by a short one at 128.
    """
    if request.param and find_spec("triton"):
        monkeypatch.setattr("mmcot_ds.kernels.cuda.flash.forward.SEGMENT_KEYS", request.param)


def shared_prefix_layout(device, bidirectional=False, window=None, causal=False):
    """Returns a layout and its dense mask: a prefix of 70 tokens, which ends within a tile, and two continuations."""
    prefix = torch.arange(70)
    tables = [prefix, torch.cat([prefix, torch.arange(70, 140)]), torch.cat([prefix, torch.arange(140, 143)])]
    query_counts = [70, 70, 3]
    layout = AttentionLayout.causal(tables, query_counts, device)
    if bidirectional:
        layout.last_visible[80:135] = 134
    sequence_of_query = torch.repeat_interleave(torch.tensor(query_counts)).tolist()
    visible = torch.zeros(143, 143, dtype=torch.bool)
    own_entries = [*range(140), 70, 71, 72]
    for query, last_entry in enumerate(layout.last_visible.tolist()):
        table = tables[sequence_of_query[query]]
        own = own_entries[query]
        first = 0 if window is None else max(own - window + 1, 0)
        visible[query, table[first : (own if causal else last_entry) + 1]] = True
    return layout, visible.to(device)


def dense_attention(visible, options, q, k, v):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (options.scale or q.shape[2] ** -0.5)
    if options.soft_cap:
        scores = options.soft_cap * torch.tanh(scores / options.soft_cap)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)


@pytest.mark.parametrize(("heads", "key_heads", "dim", "bidirectional"), [(6, 2, 10, False), (2, 2, 128, True)])
@pytest.mark.slow
def test_attention(noise, heads, key_heads, dim, bidirectional, segments):
    q = noise(143, heads, dim)
    k = noise(143, key_heads, dim)
    v = noise(143, key_heads, dim)
    layout, visible = shared_prefix_layout(q.device, bidirectional)
    formula = partial(dense_attention, visible, AttentionOptions())
    check_against(lambda q, k, v: ops.attention(q, k, v, layout), formula, q, k, v)


@pytest.mark.parametrize(
    "options",
    [
        AttentionOptions(window=2, scale=0.1),
        AttentionOptions(window=30),  # shorter than the block of tokens that attend to each other
        AttentionOptions(window=71, soft_cap=1.5, causal=True),
        AttentionOptions(causal=True),
    ],
)
@pytest.mark.parametrize("segments", [64], indirect=True)
@pytest.mark.slow
def test_attention_with_options(noise, options, segments):
    q, k, v = noise(143, 2, 10), noise(143, 1, 10), noise(143, 1, 10)
    layout, visible = shared_prefix_layout(q.device, True, options.window, options.causal)
    formula = partial(dense_attention, visible, options)
    check_against(lambda q, k, v: ops.attention(q, k, v, layout, options), formula, q, k, v)


@pytest.mark.parametrize(("dim", "window"), [(256, None), (256, 70), (512, None)])
@pytest.mark.parametrize("segments", [64], indirect=True)
@pytest.mark.slow
def test_attention_with_large_heads(noise, monkeypatch, dim, window, segments):
    q, k, v = noise(143, 2, dim), noise(143, 1, dim), noise(143, 1, dim)
    if ops.fuses(q) and not q.is_cuda:  # The interpreter gets the tiles that a Hopper GPU uses in bfloat16.
        from mmcot_ds.kernels.cuda.flash import tiling

        tilings = tiling._HOPPER_HEADS_OF_256 if dim == 256 else tiling._HOPPER_HEADS_OF_512
        for kernels in ("forward", "backward"):
            monkeypatch.setattr(f"mmcot_ds.kernels.cuda.flash.{kernels}.tilings_for", lambda *_: tilings)
    options = AttentionOptions(window=window)
    layout, visible = shared_prefix_layout(q.device, window=window)
    formula = partial(dense_attention, visible, options)
    check_against(lambda q, k, v: ops.attention(q, k, v, layout, options), formula, q, k, v)


@pytest.fixture
def gathered(noise, monkeypatch):
    """Makes these short sequences take the way of long ones on Hopper, whose keys are gathered first."""
    skip_without_tma(noise(1))
    from mmcot_ds.kernels.cuda.flash import tiling

    for kernels in ("forward", "backward"):
        monkeypatch.setattr(
            f"mmcot_ds.kernels.cuda.flash.{kernels}.tilings_for", lambda *_: tiling._HOPPER_LONG_SEQUENCES
        )


@pytest.mark.parametrize(("dim", "bidirectional", "most_splits"), [(64, True, 1), (128, False, 4)])
@pytest.mark.parametrize("segments", [128], indirect=True)
@pytest.mark.slow
def test_attention_on_gathered_keys(noise, gathered, monkeypatch, dim, bidirectional, most_splits, segments):
    monkeypatch.setattr("mmcot_ds.kernels.cuda.flash.gathered_backward._MOST_SPLITS", most_splits)
    q, k, v = noise(143, 6, dim), noise(143, 2, dim), noise(143, 2, dim)
    layout, visible = shared_prefix_layout(q.device, bidirectional)
    formula = partial(dense_attention, visible, AttentionOptions())
    check_against(lambda q, k, v: ops.attention(q, k, v, layout), formula, q, k, v)


@pytest.mark.slow
def test_gathered_keys_with_whole_tiles_of_queries_between_partial_ones(noise, gathered):
    q, k, v = noise(290, 2, 64), noise(290, 1, 64), noise(290, 1, 64)
    lengths = [20, 261, 9]
    layout = AttentionLayout.causal(torch.arange(290).split(lengths), lengths, q.device)
    visible = torch.block_diag(*(torch.ones(length, length).tril() for length in lengths)).to(q.device, torch.bool)
    formula = partial(dense_attention, visible, AttentionOptions())
    check_against(lambda q, k, v: ops.attention(q, k, v, layout), formula, q, k, v)


@pytest.mark.parametrize("segments", [64], indirect=True)
@pytest.mark.slow
def test_reading_a_shared_prompt_once_changes_no_bit(noise, segments):
    """The groups straddle the blocks of eight sequences that share a tile. One prompt ends where a segment does."""
    prompts = torch.arange(528).split([128, 200, 30, 170])
    group_of_sequence = [0] * 3 + [1] * 7 + [2] * 2 + [3]
    tables = [
        torch.cat([prompts[group], 528 + 70 * number + torch.arange(1 + 5 * number)])
        for number, group in enumerate(group_of_sequence)
    ]
    q, k, v = noise(13, 7, 16), noise(1440, 1, 16), noise(1440, 1, 16)
    layout = AttentionLayout.causal(tables, [1] * 13, q.device)
    shared = [len(prompts[group]) if group == before else 0 for before, group in pairwise([None, *group_of_sequence])]
    sharing = replace(layout, shared_entries=torch.tensor(shared, dtype=torch.int32, device=q.device))
    together, apart = ops.attention(q, k, v, sharing), ops.attention(q, k, v, layout)
    if ops.fuses(q) and not q.is_cuda:
        assert relative_error(together, apart) < 1e-6
    else:
        assert same_bytes(together, apart)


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


@pytest.mark.parametrize("window", [1, 64, 75])
@pytest.mark.parametrize("segments", [64], indirect=True)
@pytest.mark.slow
def test_decoding_in_a_window_has_the_bits_of_training_and_reads_no_freed_key(noise, window, segments):
    q, k, v = noise(210, 2, 16), noise(210, 1, 16), noise(210, 1, 16)
    options = AttentionOptions(window=window)
    packed = ops.attention(q, k, v, AttentionLayout.causal([torch.arange(210)], [210], q.device), options)

    # The entries behind each run's window point at a row of NaN.
    pools = [torch.cat([x, torch.full_like(x[:1], torch.nan)]) for x in (k, v)]
    for run in (1, 3):
        ends = [3, 64, 65, 128, 137, 139, 210]
        tables = [torch.arange(end).masked_fill(torch.arange(end) <= end - run - window, 210) for end in ends]
        positions = [position for end in ends for position in range(end - run, end)]
        layout = AttentionLayout.causal(tables, [run] * len(ends), q.device)
        decoded = ops.attention(q[positions], *pools, layout, options)
        if ops.fuses(q) and not q.is_cuda:
            assert relative_error(decoded, packed[positions]) < 1e-6
        else:
            assert same_bytes(decoded, packed[positions])


@pytest.mark.ranks
def test_heads_of_256_and_gathered_keys_compile_for_an_h100_and_fit_its_shared_memory(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    output = run_command(ROOT / "tests" / "kernels" / "compile_attention.py")
    kernels = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    expected = {"_attend", "_attend_segments", "_backward_queries", "_backward_keys", "_backward_gathered_keys"}
    assert expected < {kernel["name"] for kernel in kernels}
    assert max(kernel["shared"] for kernel in kernels) <= H100_SHARED_BYTES
