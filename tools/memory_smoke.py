"""Measures each phase's memory over a few updates. The same as `mmcot-ds smoke`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout, installed or not
    from mmcot_ds.cli import main

    main(["smoke", *sys.argv[1:]])
