"""Stored trajectories come back with the same bytes, whichever blocks they hold."""

from dataclasses import fields

import torch
from helpers import same_bytes
from hypothesis import given
from hypothesis import strategies as st
from strategies import tensors

from mmcot_ds import FlowBlock, ImageBlock, TextBlock, Trajectory
from mmcot_ds.core.serialization import deserialize, serialize

sizes = st.integers(1, 5)


@st.composite
def text_blocks(draw):
    length = draw(sizes)
    return TextBlock(draw(tensors(torch.int64, length)), draw(tensors(torch.float32, length)))


@st.composite
def image_blocks(draw):
    positions = draw(sizes)
    factors = draw(sizes)
    return ImageBlock(
        token_ids=draw(tensors(torch.int64, positions + 1)),
        codes=draw(tensors(torch.int64, positions, factors)),
        old_factor_log_probs=draw(tensors(torch.float32, positions, factors)),
    )


@st.composite
def flow_blocks(draw):
    steps = draw(sizes)
    tokens = draw(sizes)
    fed_back = draw(st.sampled_from([0, tokens]))
    states = draw(tensors(torch.float32, steps + 1, tokens, 64))
    return FlowBlock(
        token_ids=draw(tensors(torch.int64, fed_back)),
        times=draw(tensors(torch.float32, steps + 1)),
        states=states,
        old_log_probs=draw(tensors(torch.float32, steps)),
        latent=states[-1],  # safetensors refuses tensors that share memory, as these two do
        pixels=draw(tensors(torch.uint8, draw(sizes), draw(sizes), 3)),
        context_latent=draw(tensors(torch.float32, fed_back, 64)),
    )


# A prompt is stored once for all the trajectories that have it. So few prompts are possible here that many repeat.
trajectories = st.builds(
    Trajectory,
    prompt_index=st.integers(0, 2**40),
    group=st.integers(0, 3),
    sample=st.integers(0, 3),
    prompt_ids=st.lists(st.integers(0, 1), min_size=1, max_size=2).map(torch.tensor),
    blocks=st.lists(text_blocks() | image_blocks() | flow_blocks(), min_size=1, max_size=4).map(tuple),
    stop_reason=st.sampled_from(["eos", "length"]),
    prompt_images=st.lists(st.text("0123456789abcdef", min_size=1), max_size=2).map(tuple),
)


def assert_identical(actual, expected):
    """Compares two trajectories, or two blocks, field by field."""
    assert type(actual) is type(expected)
    for field in fields(expected):
        actual_value = getattr(actual, field.name)
        expected_value = getattr(expected, field.name)
        if field.name == "blocks":
            for pair in zip(actual_value, expected_value, strict=True):
                assert_identical(*pair)
        elif isinstance(expected_value, torch.Tensor):
            assert same_bytes(actual_value, expected_value), field.name
        else:
            assert actual_value == expected_value, field.name


@given(st.lists(trajectories, max_size=4))
def test_a_round_trip_keeps_every_field_and_stores_the_same_bytes_again(batch):
    stored = serialize(batch)
    loaded = deserialize(stored)
    for pair in zip(loaded, batch, strict=True):
        assert_identical(*pair)
    assert serialize(loaded) == stored
