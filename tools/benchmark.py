"""Times a workload, beside TRL where it can do the same work. The same as `mmcot-ds benchmark`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout, installed or not
    from mmcot_ds.cli import main

    main(["benchmark", *sys.argv[1:]])
