"""Prints log messages. Only worker 0 prints those below the error level."""

import io
import logging
import sys
import time

from pretrain.distributed.environment import launched_rank
from pretrain.distributed.reports import print_error
from pretrain.errors import printable

# If worker 0 has the same error, horovodrun ends this worker in this time, so it is printed once.
SECONDS_TO_DEFER_TO_WORKER_0 = 10


class _Handler(logging.Handler):
    def __init__(self, stdout_is_data: bool) -> None:
        super().__init__()
        self.stdout_is_data = stdout_is_data

    def emit(self, record: logging.LogRecord) -> None:
        if launched_rank() and record.levelno < logging.ERROR:  # Ranks change in an elastic run.
            return
        from tqdm import tqdm  # It prints above a progress bar instead of through it.

        is_warning = record.levelno >= logging.WARNING
        stream = sys.stderr if is_warning or self.stdout_is_data else sys.stdout
        tqdm.write("warning: " * is_warning + printable(record.getMessage()), stream)
        stream.flush()


def set_up_console(stdout_is_data: bool) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # An ASCII locale cannot print all text.
    logger = logging.getLogger("pretrain")
    logger.handlers = [_Handler(stdout_is_data)]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def show(text: str) -> None:
    """Print a result that may quote a file's name or content."""
    print(printable(text), flush=True)


def report_error(message: str) -> None:
    if launched_rank():
        time.sleep(SECONDS_TO_DEFER_TO_WORKER_0)
    print_error(printable(message))
