"""Tests what a resume makes of corrected readings of the data, and of settings that are newer than the run."""

import json
from dataclasses import asdict

import pytest
import torch
from chat_models import byte_tokenizer, template, write_chat_model
from helpers import DEVICE, ROOT

from mmcot_ds import InputError, load_config
from mmcot_ds.artifacts import provenance
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.config.model import LORA_TARGETS
from mmcot_ds.data.packed import PackedSplit
from mmcot_ds.experience.stored_rollouts import _DECIDE_DRAWS
from mmcot_ds.run.identity import compare_with_run, job_provenance, refuse_changes, warn_of_changes
from mmcot_ds.run.job import prepare_job

STORED = ROOT / "tests" / "stored_runs"
# Each case has a data file and its settings, and the `run.json` that the release with caches of format 1 wrote for it.
CASES = json.loads((STORED / "begun-with-cache-1" / "cases.json").read_text())
EXPECTED_CHANGES = {
    "unchanged": [],
    "unchanged-sft": [],
    "sft": ["line 1: the SFT target has other tokens", "now also stops at <|close|>"],
    "messages": ["line 1: the prompt has other tokens"],
    "markers": ["line 2: the prompt has other tokens"],
    "bos": ["line 1: the prompt has other tokens"],
    "verl": ["line 1: the teacher's prompt has other tokens", "line 1: the answer is another"],
    "csv": ["line 2: the answer is another"],
    "title": ["has 1 rows, and was read as 2"],
    "date": ["prints the date, which is now fixed"],
}


def write_case(folder, case):
    """Writes the model and the data of a case, and returns its config."""
    tokenizer = byte_tokenizer(case.get("preamble", "") + template(), adds_bos=True)
    (folder / case["file"]).write_text(case["text"])
    settings = {
        "model.path": str(write_chat_model(folder / "model", tokenizer)),
        "data.train": str(folder / case["file"]),
        "run.output_dir": str(folder / "run"),
        "rollout.max_text_tokens": 8,
    }
    return load_config(case["recipe"], settings | case["settings"])


def begin(config, record):
    run = RunDirectory(ROOT / config.run.output_dir)
    run.path.mkdir()
    (run.path / "run.json").write_text(json.dumps({"format": 1, "id": "run", "changes": [], **record}))
    run.metrics.write_text('{"update": 1}\n')


def resume(config):
    run = RunDirectory(ROOT / config.run.output_dir)
    job = prepare_job(config, DEVICE)
    comparison = compare_with_run(run, job_provenance(job, DEVICE), config)
    refuse_changes(comparison, run)
    return comparison


@pytest.mark.parametrize("name", EXPECTED_CHANGES)
def test_a_run_begun_with_cache_1_resumes_and_is_told_of_each_correction(tmp_path, monkeypatch, name):
    config = write_case(tmp_path, CASES[name])
    begin(config, {"identity": CASES[name]["identity"], "environment": {}})
    comparison = resume(config)
    assert len(comparison["corrections"]) == len(EXPECTED_CHANGES[name])
    warnings = []
    monkeypatch.setattr("mmcot_ds.run.identity.logger.warning", warnings.append)
    warn_of_changes(comparison)
    assert len(warnings) == bool(EXPECTED_CHANGES[name])
    assert all(change in warnings[0] for change in EXPECTED_CHANGES[name])

    (tmp_path / CASES[name]["file"]).write_text(CASES[name]["text"].replace("Hi", "Ho"))
    with pytest.raises(InputError, match=r"holds a different run:\n  data\.train \(content\)"):
        resume(config)


def test_a_resume_keeps_the_date_on_which_the_run_began(tmp_path):
    config = write_case(tmp_path, CASES["date"])
    first_day = write_case(tmp_path, CASES["date"] | {"settings": {"data.template_date": "2020-02-03"}})
    begin(config, asdict(job_provenance(prepare_job(first_day, DEVICE), DEVICE)))
    comparison = resume(config)
    assert comparison["actual"]["identity"]["data.template_date"] == "2020-02-03"
    assert comparison["environment_difference"] == {}


def test_a_setting_that_is_newer_than_a_run_had_its_default():
    stored = json.loads((STORED / "format-1" / "run" / "run.json").read_text())["identity"]
    config = STORED / "format-1" / "run" / "config.yaml"
    assert provenance.differences(stored, provenance.settings(load_config(config))) == {}
    changed = provenance.settings(load_config(config, {"data.template_arguments": {"a": 1}}))
    assert provenance.differences(stored, changed) == {"data.template_arguments": {"expected": {}, "actual": {"a": 1}}}


def test_later_settings_leave_the_digests_of_stored_rollouts_alone():
    """If this fails after a setting has been added, list the setting in `provenance._LATER_SETTINGS`."""
    case = CASES["unchanged"]
    before = {key: value for key, value in case["identity"].items() if key not in provenance.CONTENTS}
    config = load_config("grpo", case["settings"] | {"model.path": "m", "data.train": "d", "model.dtype": "float32"})
    now = provenance.settings(config) | {"rollout.max_text_tokens": 8, "model.lora.targets": list(LORA_TARGETS)}
    prefixes = ("model.", "data.", "rollout.", "reward.")
    assert provenance.Provenance(now, {}).digest(*prefixes) == provenance.Provenance(before, {}).digest(*prefixes)


def test_rollouts_of_other_gpu_kernels_are_not_reused_and_those_of_a_cpu_are(configure, monkeypatch):
    job = prepare_job(configure(), DEVICE)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a GPU")

    def digests():
        return [job_provenance(job, torch.device(kind)).digest(*_DECIDE_DRAWS) for kind in ("cpu", "cuda")]

    cpu_before, gpu_before = digests()
    monkeypatch.setattr("mmcot_ds.run.identity._GPU_KERNELS_VERSION", 0)
    cpu_after, gpu_after = digests()
    assert cpu_after == cpu_before and gpu_after != gpu_before


def test_a_stored_cache_of_format_2_has_the_bytes_that_are_written_today(tmp_path):
    """Never edit that folder. A cache with another layout or other ids needs a new format, and gets a new folder."""
    stored = STORED / "cache-2"
    case = {"file": "data.jsonl", "text": (stored / "data.jsonl").read_text(), "recipe": "sft", "settings": {}}
    job = prepare_job(write_case(tmp_path, case), DEVICE)
    files = sorted(path.name for path in (stored / "cache").iterdir())
    assert sorted(path.name for path in job.train.packed.folder.iterdir()) == files
    for name in files:
        assert (job.train.packed.folder / name).read_bytes() == (stored / "cache" / name).read_bytes(), name
    segments = PackedSplit(stored / "cache", job.student).segments(0)
    texts = [job.student.tokenizer.decode(segment.ids) for segment in segments]
    assert texts == ["A<|close|>", "\n<|open|>user\nR<|close|>\n<|open|>assistant\n", "B<|close|>"]
