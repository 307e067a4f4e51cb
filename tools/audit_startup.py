"""Checks that a job starts and resumes on every rank, without changing its run. The same as `mmcot-ds audit`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout, installed or not
    from mmcot_ds.cli import main

    main(["audit", *sys.argv[1:]])
