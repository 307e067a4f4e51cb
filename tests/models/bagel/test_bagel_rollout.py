"""What BAGEL samples, in one process."""

import math
import statistics
from functools import partial

import pytest
import torch
from helpers import (
    write_jsonl,
)
from PIL import Image
from plain_bagel import END, OPEN
from tiny_bagel import FIRST_IMAGE, Plain, small_job

from mmcot_ds import FlowBlock, TextBlock
from mmcot_ds.core.serialization import digest
from mmcot_ds.media.flow.steps import FlowStep
from mmcot_ds.rollout.engine import STEPS_AHEAD


@pytest.fixture
def job(configure, bagel):
    return partial(small_job, configure, bagel)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_large_images_have_the_same_bits_in_any_batch_and_on_any_threads(job, dtype):
    """Large enough for torch to divide a sum between threads, and for several lots of denoising."""
    settings = {"rollout__flow__height": 384, "rollout__flow__width": 400, "rollout__flow__timesteps": 2}
    settings |= {"rollout__flow__window": 1, "rollout__flow__window_within": 1, "rollout__prompts": 1}
    digests, threads = [], torch.get_num_threads()
    for slots, used in [(1, 1), (2, 2)]:
        plain = Plain(job(model__dtype=dtype, rollout__slots=slots, rollout__samples=2, **FIRST_IMAGE | settings))
        torch.set_num_threads(used)
        try:
            digests.append(list(map(digest, trajectories := plain.sample())))
            assert not plain.gap(trajectories)
        finally:
            torch.set_num_threads(threads)
    assert digests[0] == digests[1] and trajectories[0].flows[0].pixels.shape == (384, 400, 3)


@pytest.mark.slow
@pytest.mark.parametrize("ask", ["token", "marker", "always"])
def test_how_a_model_asks_for_an_image(job, ask, monkeypatch):
    monkeypatch.setitem(STEPS_AHEAD, "cpu", 1)  # so that the image follows a step too many
    marker = {"rollout__flow__marker": "e"} if ask == "marker" else {}
    plain = Plain(job(rollout__flow__ask=ask, rollout__samples=12, rollout__max_images=1, **marker))
    trajectories = plain.sample()
    for t in trajectories:
        ids = t.blocks[0].token_ids.tolist()
        spelt = plain.job.student.tokenizer.decode(ids)
        asked = {"token": ids[-2:] == [END, OPEN], "marker": ids[-1] == END and "e" in spelt, "always": ids[-1] == END}
        assert [type(block) for block in t.blocks] == [TextBlock, FlowBlock, TextBlock][: 1 + 2 * asked[ask]]
        assert t.valid == (END in t.blocks[-1].token_ids)
    assert {t.drawn for t in trajectories} == {0, 1} and not plain.gap(trajectories)


def test_noise_follows_the_sample_and_the_window_its_group(job):
    plain = Plain(job(rollout__flow__end_on_image=True, **FIRST_IMAGE))
    trajectories = plain.sample()
    assert all(t.valid and t.actions == {"text": 0, "image": 2} for t in trajectories) and not plain.gap(trajectories)
    windows = {(t.group, t.flows[0].times[0].item()) for t in trajectories}
    assert len(windows) == 4 and len({time for _, time in windows}) > 1
    assert len({t.flows[0].pixels.numpy().tobytes() for t in trajectories}) == 12
    # Steps that are drawn from their own distribution have, on average, its entropy.
    steps = [(FlowStep(*t.flows[0].times[:2].tolist(), 0.7), t.flows[0].old_log_probs[0].item()) for t in trajectories]
    assert abs(statistics.fmean(step.entropy + log_prob for step, log_prob in steps)) < 4 / math.sqrt(2 * 256 * 12)


def test_without_a_size_an_image_is_as_large_as_the_prompts_last(job, tmp_path):
    Image.new("RGB", (90, 40)).save(tmp_path / "wide.png")
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a"}, {"prompt": "b", "image": "wide.png"}])
    plain = Plain(job(data__train=data, rollout__flow__height=None, rollout__flow__width=None, **FIRST_IMAGE))
    trajectories = plain.sample()
    assert {(t.prompt_index, t.flows[0].pixels.shape[:2]) for t in trajectories} == {(0, (32, 32)), (1, (16, 32))}
    assert not plain.gap(trajectories)
