"""`mmcot-ds benchmark` times fixed workloads on models that have real shapes and random weights.

A benchmark compares two or more sides, such as this trainer and TRL with vLLM. Each side runs in processes of its own.
"""

import argparse
from pathlib import Path

from mmcot_ds.commands.arguments import check_writable, name_list, positive_int, refuse_launcher

SUMMARY = "Time a workload, beside TRL and vLLM where they can do the same work."

# These are the keys of `workloads.WORKLOADS`. They are repeated here because that module imports torch.
WORKLOAD_NAMES = (
    "g1",
    "long",
    "opd",
    "lora",
    "lora-7b",
    "32k",
    "pictures",
    "moe",
    "hybrid",
    "delta",
    "kernels",
    "tools",
    "speculation",
    "ordered",
    "decode",
    "skewed",
    "interleaved",
    "schedule",
    "cpu",
    "scale",
    "split-memory",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workload", required=True, choices=WORKLOAD_NAMES, help="the workload to time")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="the JSON file for the figures")
    parser.add_argument(
        "--sides", type=name_list, metavar="A,B", help="the sides to run, as in ours,peer; default: all"
    )
    parser.add_argument("--repeats", type=positive_int, metavar="N", help="how often to time a side after its warm-up")
    parser.add_argument(
        "--work-dir", type=Path, metavar="D", help="a folder that keeps the random models for next time"
    )


def run(args: argparse.Namespace) -> None:
    refuse_launcher("The benchmark")
    check_writable("--output", args.output)
    from mmcot_ds.commands.benchmark.workloads import run_benchmark

    run_benchmark(args.workload, args.output, args.sides, args.repeats, args.work_dir)
