"""`mmcot-ds eval` measures a student and its teacher on held-out data."""

import argparse
from functools import partial
from pathlib import Path

from mmcot_ds.commands.arguments import (
    add_job_arguments,
    add_rank_arguments,
    check_writable,
    load_job_config,
    run_on_ranks,
)

SUMMARY = "Measure the student, and the teacher with and without its privileged context."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser, "a run whose last checkpoint is the student; can also be given as the first argument")
    add_rank_arguments(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure to this file")


def run(args: argparse.Namespace) -> None:
    from mmcot_ds.artifacts.run_directory import RunDirectory

    # In `mmcot-ds eval RUN`, argparse takes the run for the first override.
    if args.overrides and "=" not in args.overrides[0] and args.output_dir is None:
        args.output_dir = args.overrides.pop(0)
    named_runs = [text.partition("=")[2] for text in args.overrides if text.startswith("run.output_dir=")]
    if named_runs and args.output_dir is None:
        args.output_dir = named_runs[-1]
    run_directory = None
    if args.output_dir is not None:
        run_directory = RunDirectory(Path(args.output_dir).expanduser())
        run_directory.record()  # raises if the folder is not a run
        args.config = args.config or run_directory.path / "config.yaml"
    if args.json is not None:
        check_writable("--json", args.json)
    # A config has to name its training data, but evaluation never reads it.
    args.overrides.insert(0, "data.train=unused")
    config = load_job_config(args)
    from mmcot_ds.commands.evaluate.comparison import compare

    run_on_ranks(partial(compare, config, run_directory, args.json), args.nproc)
