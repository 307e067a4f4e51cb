"""Checks that a job starts or resumes on every rank, without changing its run. It is the same as `mmcot-ds audit`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Import the package from this checkout, whether or not it is installed.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from mmcot_ds.cli import main

    main(["audit", *sys.argv[1:]])
