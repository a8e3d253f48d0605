"""The entry point. It runs a command, and turns its errors into a message and an exit status."""

import importlib
import os
import sys
import traceback
from collections.abc import Sequence

from pretrain.cli.arguments import parse_arguments
from pretrain.cli.console import report_error, set_up_console
from pretrain.distributed.group import WorkerLostError
from pretrain.distributed.reports import exit_with, has_caller, has_launcher, tell_caller
from pretrain.errors import STOPPED, DivergedError, PretrainError, StoppedError, printable
from pretrain.resources import collect_rarely
from pretrain.signals import StopSignal

INTERRUPTED = 130
# A command is the function `run_NAME` in the module of its name, unless it is listed here.
_SHARED_MODULES = {
    "branch": "rewind",
    "probe": "evaluate",
    **dict.fromkeys(["prepare", "inspect"], "data"),
    **dict.fromkeys(["init", "install_horovod", "doctor"], "setup"),
}


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None and sys.getfilesystemencoding() == "ascii" and not sys.flags.ignore_environment:
        # Restart in UTF-8 mode, because under the C locale non-ASCII paths cannot be opened.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONUTF8": "1"})
    if argv is None:
        collect_rarely()
    try:
        arguments = parse_arguments(argv)
        prints_json = vars(arguments).get("json", False)
        prints_json |= arguments.command in ("evaluate", "probe", "finetune")
        set_up_console(stdout_is_data=prints_json or arguments.command == "verify")
        name = arguments.command.replace("-", "_")
        module = importlib.import_module(f"pretrain.cli.{_SHARED_MODULES.get(name, name)}")
        return int(getattr(module, f"run_{name}")(arguments))
    except StoppedError:
        return STOPPED
    except StopSignal:
        print("Stopped before any step. The same command continues the run.", file=sys.stderr)
        return STOPPED
    except PretrainError as error:
        if isinstance(error, DivergedError):
            tell_caller(has_diverged=True)
        return _fail(error.exit_status, str(error), not isinstance(error, WorkerLostError))
    except BrokenPipeError:  # For example under `| head`. Python's final flush would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        if has_launcher():
            return STOPPED
        return _fail(INTERRUPTED, "interrupted. The same command continues from what was saved.")
    except Exception as error:
        if isinstance(error, OSError) and error.errno is not None:
            place = f"{error.filename}: " if error.filename else ""
            return _fail(1, f"{place}{error.strerror}. Fix that, and run the same command again.")
        # The launcher prints one traceback, instead of one for each worker. A caller raises it.
        if has_launcher() or has_caller():
            exit_with(1, f"failed unexpectedly.\n{traceback.format_exc().rstrip()}")
        raise


def _fail(status: int, message: str, is_cause: bool = True) -> int:
    if has_launcher():
        exit_with(status, printable(message), is_cause)
    report_error(message)
    return status
