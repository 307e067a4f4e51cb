"""Each command of `mmcot-ds` has a module or a folder here, and an entry in the table in `mmcot_ds.cli`.

Every call of the command line imports all of them, so they import only light modules at the top. A command imports
the code that needs torch inside its `run`, after it has checked its arguments and its config. That keeps `--help`, a
mistyped flag and a bad config quick.
"""

import argparse
from typing import Protocol


class Command(Protocol):
    """The names that a command's module defines."""

    SUMMARY: str  # one sentence, for --help

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        """Declares the command's arguments."""

    def run(self, args: argparse.Namespace) -> None:
        """Runs the command with its parsed arguments."""
