"""The compute dtype follows what the GPU can do. No GPU is needed, since preparing a job only asks about it."""

import pytest
import torch

from mmcot_ds import InputError
from mmcot_ds.run.job import prepare_job


def dtype_on(capability, config, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    return prepare_job(config, torch.device("cuda", 0)).config.model.dtype


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), "float32"), ((8, 0), "bfloat16"), ((12, 0), "bfloat16")])
def test_auto_is_bfloat16_only_on_a_gpu_that_has_it(configure, monkeypatch, capability, dtype):
    assert dtype_on(capability, configure(model__dtype="auto"), monkeypatch) == dtype


def test_bfloat16_is_refused_on_a_gpu_without_it(configure, monkeypatch):
    with pytest.raises(InputError, match=r"this GPU \(Tesla T4\) doesn't support"):
        dtype_on((7, 5), configure(model__dtype="bfloat16"), monkeypatch)
