"""Properties of packing: each token attends to exactly its own past, and no prompt is repeated."""

from itertools import pairwise, takewhile

import torch
from hypothesis import given
from hypothesis import strategies as st

from mmcot_ds import TextBlock, Trajectory
from mmcot_ds.layers.batch import POSITIONS, TOKEN
from mmcot_ds.media.packing import pack_sequences, text_rows
from mmcot_ds.media.sequence_format import SequenceFormat

FORMAT = SequenceFormat(vocabulary=3, stop_tokens=frozenset())
CPU = torch.device("cpu")
TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=6)  # With so few values, prompts often begin alike.


@st.composite
def micro_batches(draw):
    opening = draw(st.lists(st.integers(0, 2), max_size=3))
    prompts = [opening + rest for rest in draw(st.lists(TOKENS, min_size=1, max_size=3))]
    pairs = draw(st.lists(st.tuples(st.sampled_from(prompts), TOKENS), min_size=1, max_size=6))
    return [
        Trajectory(0, 0, sample, torch.tensor(prompt), (TextBlock(torch.tensor(ids), torch.zeros(len(ids))),), "eos")
        for sample, (prompt, ids) in enumerate(pairs)
    ]


def visible_rows(layout):
    """Returns, for each row of a batch, the rows that it attends to, in order."""
    visible = []
    for (first, end), start in zip(pairwise(layout.query_starts.tolist()), layout.table_starts.tolist(), strict=True):
        visible += [layout.tables[start : start + last + 1].long() for last in layout.last_visible[first:end].tolist()]
    return visible


@given(micro_batches())
def test_each_sampled_token_is_predicted_from_exactly_the_tokens_before_it(trajectories):
    batch, tables = pack_sequences(trajectories, FORMAT, CPU)
    visible = visible_rows(batch.layout)
    pasts = [t.input_ids[:end].tolist() for t in trajectories for end in range(t.prompt_length, len(t.input_ids))]
    for row, past in zip(text_rows(trajectories, tables).tolist(), pasts, strict=True):
        assert visible[row][-1] == row
        assert batch.rows[visible[row], TOKEN].tolist() == past
        assert batch.rows[visible[row], POSITIONS].tolist() == [[position] * 3 for position in range(len(past))]


@given(micro_batches())
def test_every_row_attends_to_its_own_past_wherever_it_is_shared(trajectories):
    batch, tables = pack_sequences(trajectories, FORMAT, CPU)
    visible = visible_rows(batch.layout)
    for table in tables:
        assert [visible[row].tolist() for row in table] == [table[: end + 1].tolist() for end in range(len(table))]


@given(micro_batches())
def test_each_distinct_prompt_and_the_common_opening_are_packed_once(trajectories):
    batch, _ = pack_sequences(trajectories, FORMAT, CPU)
    prefixes = [prompt[:-1] for prompt in {tuple(t.prompt_ids.tolist()) for t in trajectories}]
    opening = len(list(takewhile(lambda column: len(set(column)) == 1, zip(*prefixes, strict=False))))
    responses = sum(len(t.text_ids) for t in trajectories)
    assert len(batch.rows) == opening + sum(len(prefix) - opening for prefix in prefixes) + responses
