"""`mmcot-ds audit` checks that a job starts or resumes on every rank, without changing its run."""

import argparse
from functools import partial

from mmcot_ds.commands.arguments import (
    add_job_arguments,
    add_rank_arguments,
    load_job_config,
    positive_int,
    run_on_ranks,
)

SUMMARY = "Start a job and load its checkpoint on every rank, then stop without changing the run."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser, "the run that would be started or resumed")
    add_rank_arguments(parser)
    parser.add_argument(
        "--network-seconds",
        type=positive_int,
        default=30,
        metavar="N",
        help="how long the ranks may take to connect, and to finish each test collective; default: 30",
    )


def run(args: argparse.Namespace) -> None:
    config = load_job_config(args)
    from mmcot_ds.commands.audit.startup_check import audit

    network_seconds = min(args.network_seconds, config.parallel.timeout_seconds)
    run_on_ranks(partial(audit, config, network_seconds), args.nproc)
