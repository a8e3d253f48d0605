"""`pretrain` and `python -m pretrain`."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence

from pretrain.cli.arguments import parse_arguments
from pretrain.cli.console import report_error, set_up_console
from pretrain.errors import PretrainError

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = parse_arguments(argv)
        set_up_console(stdout_is_data=arguments.command in ("evaluate", "verify"))
        command = importlib.import_module(f"pretrain.cli.{arguments.command.replace('-', '_')}")
        return int(command.run(arguments))
    except PretrainError as error:
        report_error(str(error))
        return error.exit_status
    except BrokenPipeError:  # As under `| head`. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        if error.errno is None:
            raise
        place = f"{error.filename}: " if error.filename else ""
        report_error(f"{place}{error.strerror}. Mend that, and run the same command again.")
        return 1
    except KeyboardInterrupt:
        report_error("interrupted. The same command continues from what was saved.")
        return INTERRUPTED
