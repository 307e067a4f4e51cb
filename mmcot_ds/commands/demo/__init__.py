"""`mmcot-ds demo` teaches a tiny model to reason with generated images, through the real trainer."""

import argparse
import sys
from pathlib import Path

from mmcot_ds.commands.arguments import refuse_launcher

SUMMARY = "Teach a tiny model to reason by generating images. Needs no download and no GPU."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output-dir", "--output_dir", default="runs/demo", metavar="D", help="the demo's folder; default: runs/demo"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="the seed of the data, the model and sampling")


def run(args: argparse.Namespace) -> None:
    refuse_launcher("The demo")
    from mmcot_ds.commands.demo.stages import run_demo

    sys.exit(run_demo(Path(args.output_dir).expanduser(), args.seed))
