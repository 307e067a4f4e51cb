"""Checks that rollouts and gradients don't depend on scheduling or sharding. The same as `mmcot-ds verify`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout, installed or not
    from mmcot_ds.cli import main

    main(["verify", *sys.argv[1:]])
