"""Makes `python -m mmcot_ds` the same as the `mmcot-ds` command."""

from mmcot_ds.cli import main

if __name__ == "__main__":
    main()
