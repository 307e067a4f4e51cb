"""`mmcot-ds report` shows a run as one self-contained HTML page."""

import argparse
from pathlib import Path

SUMMARY = "Write report.html into a run: curves, time, memory and samples, on one page."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="the run's folder")


def run(args: argparse.Namespace) -> None:
    from mmcot_ds.commands.report.page import write_report

    page = write_report(args.run)
    print(f"Wrote {page}")
