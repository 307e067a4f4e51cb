"""`mmcot-ds benchmark` times fixed workloads on models that have real shapes and random weights.

A benchmark compares two or more sides, such as this trainer and TRL. Each side runs in processes of its own.
"""

import argparse
from pathlib import Path

from mmcot_ds.commands.arguments import check_writable, refuse_launcher

SUMMARY = "Time a workload on random weights, beside TRL where it can do the same work."

# These are the keys of `workloads.WORKLOADS`. They are repeated here because that module imports torch.
WORKLOAD_NAMES = ("g1", "decode", "opd", "lora", "ordered", "interleaved", "schedule", "cpu", "scale")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workload", required=True, choices=WORKLOAD_NAMES, help="the workload to time")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="the JSON file for the figures")


def run(args: argparse.Namespace) -> None:
    refuse_launcher("The benchmark")
    check_writable("--output", args.output)
    from mmcot_ds.commands.benchmark.workloads import run_benchmark

    run_benchmark(args.workload, args.output)
