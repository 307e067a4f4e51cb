"""Give this script to deepspeed or torchrun. It is the same as `mmcot-ds train`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Import the package from this checkout, whether or not it is installed.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from mmcot_ds.cli import main

    main(["train", *sys.argv[1:]])
