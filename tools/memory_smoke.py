"""Measures each phase's memory over a few updates. It is the same as `mmcot-ds smoke`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Import the package from this checkout, whether or not it is installed.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from mmcot_ds.cli import main

    main(["smoke", *sys.argv[1:]])
