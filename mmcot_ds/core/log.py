"""Shows our log on the terminal, unless the program that calls us has set up logging itself."""

import logging
import sys


class _CurrentStderr(logging.Handler):
    """The progress bar replaces sys.stderr while it runs, so that lines appear above it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def show_log() -> None:
    logger = logging.getLogger("mmcot_ds")
    if not logger.hasHandlers():
        logger.addHandler(_CurrentStderr())
        logger.setLevel(logging.INFO)
        logger.propagate = False  # libraries add handlers to the root logger later, which would repeat each line
