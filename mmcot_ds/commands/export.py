"""`mmcot-ds export` writes a run's latest weights in a layout that other programs load."""

import argparse
from pathlib import Path

SUMMARY = "Write a run's latest weights as a transformers model, a PEFT adapter or a BAGEL model."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="the run's folder")
    parser.add_argument("--to", type=Path, required=True, metavar="DIR", help="the folder to write the weights to")


def run(args: argparse.Namespace) -> None:
    from mmcot_ds.artifacts.export import export

    update = export(args.run, args.to)
    print(f"Wrote the weights of update {update} to {args.to}")
