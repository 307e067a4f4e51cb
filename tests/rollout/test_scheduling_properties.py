"""Properties of the schedules, under any order in which the ranks ask for sequences."""

import math

from hypothesis import given
from hypothesis import strategies as st

from mmcot_ds.rollout.scheduling import DynamicSchedule, StaticSchedule

totals = st.integers(0, 50)
world_sizes = st.integers(1, 7)


def claim_until_none_are_left(schedules, data):
    """Returns each rank's sequences. As in the engine, a rank stops asking once it gets fewer than it asked for."""
    claimed = [[] for _ in schedules]
    asking = list(range(len(schedules)))
    while asking:
        rank = data.draw(st.sampled_from(asking))
        free_slots = data.draw(st.integers(1, 9))
        sequences = schedules[rank].claim(free_slots)
        assert len(sequences) <= free_slots
        claimed[rank] += sequences
        if len(sequences) < free_slots:
            asking.remove(rank)
    return claimed


@given(st.data(), totals, world_sizes)
def test_static_shares_are_contiguous_and_even_and_cover_the_batch(data, total, world_size):
    schedules = [StaticSchedule(total, rank, world_size) for rank in range(world_size)]
    claimed = claim_until_none_are_left(schedules, data)
    assert [sequence for sequences in claimed for sequence in sequences] == list(range(total))
    sizes = [len(sequences) for sequences in claimed]
    assert max(sizes) - min(sizes) <= 1
    assert {schedule.share for schedule in schedules} == {max(sizes)}


@given(st.data(), totals, world_sizes)
def test_dynamic_claims_give_each_sequence_to_exactly_one_rank(data, total, world_size):
    counter = 0

    def add(amount):
        nonlocal counter
        counter += amount
        return counter

    schedules = [DynamicSchedule(total, world_size, add) for _ in range(world_size)]
    claimed = claim_until_none_are_left(schedules, data)
    assert sorted(sequence for sequences in claimed for sequence in sequences) == list(range(total))
    assert {schedule.share for schedule in schedules} == {math.ceil(total / world_size)}
