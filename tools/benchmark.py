"""Times a workload, beside TRL and vLLM where they can do the same work. It is the same as `mmcot-ds benchmark`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Import the package from this checkout, whether or not it is installed.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from mmcot_ds.cli import main

    main(["benchmark", *sys.argv[1:]])
