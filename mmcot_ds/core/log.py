"""Shows the package's log on the terminal."""

import logging
import sys


class _CurrentStderrHandler(logging.Handler):
    """Prints each record to whatever `sys.stderr` is at that moment.

    The progress bar replaces `sys.stderr` while it runs, so that printed lines appear above the bar.
    """

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def show_log() -> None:
    """Sends the package's log to stderr, unless the calling program has set up logging itself."""
    logger = logging.getLogger("mmcot_ds")
    if not logger.hasHandlers():
        logger.addHandler(_CurrentStderrHandler())
        logger.setLevel(logging.INFO)
        # Libraries add handlers to the root logger later, and those handlers would repeat every line.
        logger.propagate = False
