"""Properties of the packed cache's record store, for any byte strings."""

import os
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmcot_ds.data.records import Records, RecordWriter

record_lists = st.lists(st.binary(max_size=40), max_size=8)


def write(folder, records):
    writer = RecordWriter(folder, "store")
    for record in records:
        writer.append(record)
    writer.close()
    return folder


@given(record_lists)
def test_records_come_back_as_they_were_written(tmp_path_factory, records):
    store = Records(write(tmp_path_factory.mktemp("records"), records), "store")
    assert [bytes(store[number]) for number in range(len(store))] == records


@given(record_lists)
def test_the_files_are_the_joined_records_and_their_boundaries(tmp_path_factory, records):
    folder = write(tmp_path_factory.mktemp("records"), records)
    assert (folder / "store.bin").read_bytes() == b"".join(records)
    boundaries = np.load(folder / "store.index.npy")
    assert boundaries.dtype == np.dtype("<i8")
    assert boundaries.tolist() == [0, *accumulate(map(len, records))]


@given(st.data(), record_lists.filter(any))
def test_a_truncated_store_is_refused(tmp_path_factory, data, records):
    file = write(tmp_path_factory.mktemp("records"), records) / "store.bin"
    os.truncate(file, data.draw(st.integers(0, file.stat().st_size - 1)))
    with pytest.raises(ValueError, match=r"store\.bin"):
        Records(file.parent, "store")
