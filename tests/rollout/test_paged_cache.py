"""The paged cache, waiting for tools and speculation: none of them may change a bit of any trajectory."""

import logging
import re
from concurrent.futures import Future
from itertools import pairwise

import pytest
from engine_turns import PROMPTS, STOP_TOKENS, Turns, digests, roll_out
from helpers import DEVICE, VOCABULARY, generate, plain_policy, random_prompts, same_bytes, scorer, text_medium
from hypothesis import given, settings
from hypothesis import strategies as st

from mmcot_ds import InputError
from mmcot_ds.config.rollout import RolloutConfig
from mmcot_ds.kernels import ops
from mmcot_ds.rollout.batch import PromptBatch
from mmcot_ds.rollout.cache import PagedCache
from mmcot_ds.rollout.engine import RolloutEngine
from mmcot_ds.rollout.scheduling import StaticSchedule
from mmcot_ds.rollout.speculation import Guesser, Texts, share_out_guesses
from mmcot_ds.rollout.step_rows import StepColumns, StepRows
from mmcot_ds.run.job import prepare_job


def count_forward_passes(policy):
    passes = []
    hook = policy.model.norm.register_forward_hook(lambda module, inputs, output: passes.append(len(output)))
    return passes, hook


@pytest.fixture(scope="module")
def policy(assets):
    return plain_policy(assets / "qwen2")[0]


@pytest.fixture(scope="module")
def in_turns(policy):
    """A batch of several turns, and its trajectories. The low temperature makes them repeat themselves."""
    batch = Turns([0, 1, 2], PROMPTS, 2, ())
    return batch, roll_out(policy, batch, temperature=0.05)[0]


def test_training_reproduces_the_log_probs_of_every_turn(policy, in_turns):
    scores = scorer(temperature=0.05).score(policy, in_turns[1])["text"]
    assert same_bytes(scores.factor_log_probs, scores.old_factor_log_probs)


@pytest.mark.slow
@settings(max_examples=12)
@given(
    slots=st.integers(1, 6),
    cache_tokens=st.sampled_from([16, 150, 200, 300, "auto"]),
    steps_ahead=st.integers(0, 1),
    fed_in_steps=st.sampled_from([0, 12, 128]),
    speculation=st.booleans(),
)
def test_no_setting_of_the_engine_changes_a_bit(policy, in_turns, **execution):
    batch, expected = in_turns
    assert digests(roll_out(policy, batch, temperature=0.05, **execution)[0]) == digests(expected)


def test_a_full_cache_sets_samples_aside_and_keeps_its_size(policy, in_turns):
    batch, expected = in_turns
    found, engine = roll_out(policy, batch, temperature=0.05, cache_tokens=160, steps_ahead=1, fed_in_steps=128)
    assert engine.times_set_aside > 0
    assert digests(found) == digests(expected)
    # The pool has one page for rounding and one for dummy inputs.
    assert len(engine._runner.cache.tensors(0)[0]) == 160 + 2 * 16


@pytest.mark.slow
def test_a_sample_that_alone_outgrows_the_cache_gets_room_and_a_warning(policy, in_turns, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("mmcot_ds"), "propagate", True)
    batch, expected = in_turns
    assert digests(roll_out(policy, batch, temperature=0.05, cache_tokens=64)[0]) == digests(expected)
    assert "rollout.cache_tokens" in caplog.text


def test_memory_follows_the_tokens_in_use_and_not_the_cap(policy):
    batch = PromptBatch([0, 1, 2], PROMPTS, 2, ())
    medium = text_medium(VOCABULARY, range(VOCABULARY))  # Every response ends with its first token.
    sizes = []
    for cap in (10_000, 100_000):
        engine = RolloutEngine(policy, RolloutConfig(max_text_tokens=cap), medium, DEVICE)
        engine.generate(batch, StaticSchedule(len(batch), 0, 1))
        sizes.append(len(engine._runner.cache.tensors(0)[0]))
    assert sizes[0] == sizes[1] < 10_000


@pytest.mark.timeout(60)
def test_a_sample_that_waits_gives_up_its_slot(policy):
    """No tool answers until every sample has called one, although there is only one slot."""
    calls = {1: [], 2: []}

    def answered_when_all_have_called(group, sample, turn):
        calls[turn].append(Future())
        if len(calls[turn]) == 4:
            for future in calls[turn]:
                future.set_result(None)
        return calls[turn][-1]

    batch = Turns([0, 1], PROMPTS[:2], 2, (), wait_for=answered_when_all_have_called)
    found, engine = roll_out(policy, batch, slots=1, max_text_tokens=3)
    assert [len(trajectory.blocks) for trajectory in found] == [5] * 4
    assert engine.times_set_aside == 0


def test_a_tools_exception_reaches_the_caller_and_the_engine_stays_usable(policy, in_turns):
    def failing(*_):
        future = Future()
        future.set_exception(OSError("no worker"))
        return future

    batch, expected = in_turns
    config = RolloutConfig(max_text_tokens=12, temperature=0.05)
    engine = RolloutEngine(policy, config, text_medium(VOCABULARY, STOP_TOKENS), DEVICE)
    with pytest.raises(OSError, match="no worker"):
        engine.generate(Turns([0], PROMPTS[:1], 2, (), wait_for=failing), StaticSchedule(2, 0, 1))
    assert sorted(digests(engine.generate(batch, StaticSchedule(6, 0, 1)))) == sorted(digests(expected))


@pytest.mark.slow
@pytest.mark.parametrize("steps_ahead", [0, 1])
@pytest.mark.parametrize("temperature", [0.01, 0.1])
def test_speculation_keeps_the_bytes_and_saves_steps_where_the_text_repeats(policy, steps_ahead, temperature):
    batch = PromptBatch([0, 1], PROMPTS[1:], 3, ())
    common = {"max_text_tokens": 50, "temperature": temperature, "slots": 2, "steps_ahead": steps_ahead}
    passes, hook = count_forward_passes(policy)
    plain, _ = roll_out(policy, batch, cuda_graphs=False, **common)
    plain_steps = len(passes)
    guessed, _ = roll_out(policy, batch, cuda_graphs=False, speculation=True, **common)
    hook.remove()
    assert digests(guessed) == digests(plain) == digests(roll_out(policy, batch, speculation=True, **common)[0])
    # At the higher temperature many guesses fail, and the samples are rewound.
    assert len(passes) - plain_steps < plain_steps * (1 if temperature == 0.01 else 1.05)


def observing(texts, tokens):
    guesser = Guesser(texts)
    for token in tokens:
        guesser.observe(token)
    return guesser


def test_guesses_come_from_the_prompt_the_samples_own_text_and_its_group():
    texts = Texts([1, 2, 3, 4, 5, 6, 7, 8])
    assert observing(texts, [9, 2, 3, 4, 5]).guess(skip=0, most=7) == [6, 7, 8]
    assert observing(texts, [2, 3, 4, 5]).guess(skip=1, most=1) == [7]
    assert observing(texts, [11, 12, 13, 14, 15, 16, 11, 12, 13, 14]).guess(skip=0, most=2) == [15, 16]
    assert observing(texts, [20, 12, 13, 14, 15]).guess(skip=0, most=2) == [16, 11]
    assert not observing(texts, [3, 4, 5]).guess(skip=0, most=7)


def test_samples_that_keep_pace_with_each_other_all_find_the_prompt():
    texts = Texts(list(range(1, 20)))
    guessers = [Guesser(texts) for _ in range(3)]
    for token in (30, 31, 32, 33, 5, 6, 7, 8):
        for guesser in guessers:
            guesser.observe(token)
    assert [guesser.guess(skip=0, most=2) for guesser in guessers] == [[9, 10]] * 3


def test_a_match_can_begin_in_the_end_of_the_prompt():
    assert observing(Texts([1, 2, 3, 4, 5, 6, 1, 2]), [3, 4]).guess(skip=0, most=2) == [5, 6]


def test_a_sample_whose_guess_failed_waits_for_a_longer_match():
    guesser = observing(Texts(list(range(20))), range(5))
    guesser.record(guessed=2, right=0)
    assert not guesser.guess(skip=0, most=2)
    for token in range(5, 8):
        guesser.observe(token)
    assert guesser.guess(skip=0, most=2) == [8, 9]


def test_a_sample_guesses_after_short_matches_until_it_has_lost_the_steps_that_it_saved():
    guesser = observing(Texts(list(range(20))), [30, 5, 6, 7])
    guesser.record(guessed=2, right=2)
    guesser.record(guessed=2, right=0)
    assert guesser.guess(skip=0, most=2) == [8, 9]
    guesser.record(guessed=2, right=0)
    assert not guesser.guess(skip=0, most=2)


def test_guesses_enlarge_a_step_only_if_they_fill_it():
    seven = list(range(7))
    assert [len(guesses) for guesses in share_out_guesses([seven] + [[]] * 15, 16)] == [0] * 16
    assert [len(guesses) for guesses in share_out_guesses([seven] * 3 + [[]] * 13, 16)] == [6, 5, 5] + [0] * 13
    assert [len(guesses) for guesses in share_out_guesses([seven] * 64, 64)] == [3] * 64


def test_a_step_without_samples_is_all_dummy_inputs(policy):
    """A CUDA graph is captured with such a step."""
    cache = PagedCache(policy, None, DEVICE)
    cache.fit_tables(slots=3, tokens=16)
    step = StepColumns.of(StepRows(cache, factors=2, lanes=2).matrix(4, DEVICE), factors=2, windows=1)
    assert step.noise.tolist() == [[0, 0]] * 8
    assert step.slots.tolist() == step.draw_slots.tolist() == [3] * 8
    assert step.model_rows.tolist() == [[0, 0, 0, 0, -1, 0, 0]] * 8


def test_a_cache_that_cannot_hold_one_sample_is_refused_with_a_size_that_can(configure):
    with pytest.raises(InputError, match=r"rollout\.cache_tokens=32 can't hold .* at least \d+, or to auto") as refusal:
        prepare_job(configure(rollout__cache_tokens=32), DEVICE)
    needed = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    assert needed == max(prepare_job(configure(rollout__cache_tokens=needed), DEVICE).train.prompt_lengths) + 14


def test_a_decode_step_says_which_keys_a_sequence_shares_with_the_one_before_it(assets, monkeypatch):
    claims = []
    attention = ops.attention

    def checked_attention(q, k, v, layout, options):
        if layout.shared_entries is not None:
            starts = layout.table_starts.tolist()
            for (before, start), count in zip(pairwise(starts), layout.shared_entries[1:].tolist(), strict=True):
                assert layout.tables[before : before + count].equal(layout.tables[start : start + count])
            claims.append(layout.shared_entries.tolist())
        return attention(q, k, v, layout, options)

    monkeypatch.setattr(ops, "attention", checked_attention)
    policy, _ = plain_policy(assets / "llama")
    generate(policy, random_prompts(40, 9), samples=3, cuda_graphs=False)
    assert not claims  # These prompts are too short to be worth sharing.
    monkeypatch.setattr("mmcot_ds.rollout.step_rows._SHORTEST_SHARED_PROMPT", 39)
    generate(policy, random_prompts(40, 9), samples=3, cuda_graphs=False)
    assert claims[0] == [0, 39, 39, 0, 8, 8]  # A prompt's last token is fed with each response.
