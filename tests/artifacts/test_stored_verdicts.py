"""Tests the reading of the rollouts and verdicts that a run of format 1 stored."""

import json
import shutil

from helpers import ROOT, verdicts_of

from mmcot_ds import load_rollouts
from mmcot_ds.artifacts.rollouts import read_verdicts, reusable_rollouts, sample_records

STORED_RUN = ROOT / "tests" / "stored_runs" / "format-1" / "run"
FIRST_UPDATE = "rollouts/update-000001"


def test_verdicts_of_format_1_are_reused_and_stored_again_unchanged():
    records = verdicts_of(STORED_RUN, 1)
    wanted = sorted({record["group"] for record in records})
    source = json.loads((STORED_RUN / FIRST_UPDATE / "rank-00000.json").read_text())
    groups, verdicts = reusable_rollouts([STORED_RUN / FIRST_UPDATE], source, wanted, len(records) // len(wanted))
    stored_again = sample_records([groups[group] for group in wanted], [verdicts[group] for group in wanted])
    assert json.dumps(stored_again) == json.dumps(records)


def test_a_stray_copy_of_a_ranks_file_is_not_read(tmp_path):
    run = shutil.copytree(STORED_RUN, tmp_path / "run")
    for file in list((run / FIRST_UPDATE).iterdir()):
        shutil.copy(file, file.with_stem(f"{file.stem} copy"))
    assert read_verdicts(run / FIRST_UPDATE) == verdicts_of(STORED_RUN, 1)
    assert len(load_rollouts(run, 1)) == len(verdicts_of(STORED_RUN, 1))
