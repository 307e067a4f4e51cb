"""What is read or refused of BAGEL's files and settings."""

import shutil
from functools import partial

import pytest
from helpers import (
    DEVICE,
    ROOT,
)
from tiny_bagel import Plain, change_weights, small_job

from mmcot_ds import FlowBlock, InputError, TextBlock
from mmcot_ds.core.serialization import deserialize, digest
from mmcot_ds.run.job import prepare_job


@pytest.fixture
def job(configure, bagel):
    return partial(small_job, configure, bagel)


@pytest.mark.parametrize("name", ["model.safetensors", "model_bf16.safetensors"])
def test_the_weights_may_have_another_name(job, bagel, tmp_path, name):
    folder = shutil.copytree(bagel, tmp_path / "model")
    (folder / "ema.safetensors").rename(folder / name)
    assert list(map(digest, Plain(job(model__path=folder)).sample())) == list(map(digest, Plain(job()).sample()))


@pytest.mark.parametrize("name", ["ema.safetensors", "ae.safetensors", "llm_config.json", "vit_config.json"])
def test_a_missing_or_damaged_file_is_named(job, bagel, tmp_path, name):
    folder = shutil.copytree(bagel, tmp_path / "model")
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{name}' is damaged"):
        prepare_job(job(model__path=folder), DEVICE)
    (folder / name).unlink()
    with pytest.raises(InputError, match=f"has no {name}"):
        prepare_job(job(model__path=folder), DEVICE)


@pytest.mark.parametrize(
    ("file", "name"), [("ema.safetensors", "llm2vae.bias"), ("ae.safetensors", "decoder.conv_in.bias")]
)
def test_missing_extra_and_misshapen_tensors_are_named(job, bagel, tmp_path, file, name):
    folder, weight = shutil.copytree(bagel, tmp_path / "model"), name.replace("bias", "weight")
    change_weights(
        folder, lambda tensors: tensors.update({"other": tensors.pop(name), weight: tensors[weight][1:]}), file
    )
    with pytest.raises(InputError, match=rf"{file}.*Missing: {name}\. Extra: other\. Misshapen: {weight} is \["):
        prepare_job(job(model__path=folder), DEVICE)


@pytest.mark.parametrize("side", [40, 1040])
def test_a_size_that_it_cannot_draw_is_refused_with_the_config(job, side):
    with pytest.raises(InputError, match=r"rollout\.flow\.height.*multiple of 16, and at most 1024"):
        job(rollout__flow__height=side)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout__flow__width": None}, "or neither"),
        ({"rollout__flow__window": 5}, "must fit"),
        ({"rollout__flow__noise": 0}, "GRPO on flow steps needs"),
        ({"rollout__guidance": 2}, "rollout.guidance=2.0 doesn't apply to the architecture 'bagel'"),
        ({"model__codec__name": "pixels"}, "model.codec.name=pixels doesn't apply"),
        ({"model__bagel__vit_sides": [14, 994]}, "multiple of 14, and at most 980"),
        ({"data__system_prompt": "a<|vision_start|>"}, "only the trainer may put there"),
        ({"model__path": "builtin:toy"}, "model.bagel.vae_sides=.* doesn't apply to the architecture"),
        ({"objective": "opd", "teacher__path": "builtin:toy"}, "by flow matching, and the teacher generates no images"),
    ],
)
def test_bad_settings_are_refused(job, changes, message):
    with pytest.raises(InputError, match=message):
        prepare_job(job(**changes), DEVICE)


def test_a_stored_rollout_with_a_flow_block_opens_whole():
    """Never edit that file."""
    (trajectory,) = deserialize((ROOT / "tests" / "stored_runs" / "flow-rollout.safetensors").read_bytes())
    assert [type(block) for block in trajectory.blocks] == [FlowBlock, TextBlock]
    assert digest(trajectory) == "61eb5b2a10d18f4d762c679ab2d9b82a79f44f4d5df87760e59a9f3bf1ff2754"
