"""What a process reports to those that started it, in marked lines of JSON on its stderr.

A worker reports its state to our launcher. A command that `pretrain.api.train` has started reports
its failure to that caller. The launcher passes a worker's lines on, so a worker can do that too.
"""

import json
import os
import socket
import sys
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn, TypedDict, Unpack


class Channel(NamedTuple):
    variable: str  # Whoever listens sets this in the environment of the process.
    mark: str

    def send(self, fields: object) -> None:
        if self.variable in os.environ:
            # This is one write, because two threads report.
            sys.stderr.write(f"{self.mark}{json.dumps(fields)}\n")
            sys.stderr.flush()

    def receive(self, line: str) -> tuple[str, Any]:
        """Split a line of output into its ordinary text and the fields that it reports."""
        text, _, fields = line.partition(self.mark)
        with suppress(ValueError):  # There is no report, or a kill has cut it short.
            return text, json.loads(fields)
        return text, {}


TO_LAUNCHER = Channel("PRETRAIN_LAUNCHER", "\x1epretrain ")
TO_CALLER = Channel("PRETRAIN_CALLER", "\x1ecaller ")


class WorkerReport(TypedDict, total=False):
    """A worker sends the fields that have changed, and the launcher keeps the latest of each."""

    rank: int
    is_joining: bool
    is_done: bool  # The run is complete, so the worker's exit status no longer matters.
    place: str  # What the worker is doing, such as "in step 3".
    silence_limit: float | None  # The worker counts as frozen after this many silent seconds.
    error: str  # A failure that began in this worker.
    symptom: str  # A failure that another worker's failure has caused.


class FailureReport(TypedDict, total=False):
    error: str
    has_diverged: bool


def has_launcher() -> bool:
    return TO_LAUNCHER.variable in os.environ


def has_caller() -> bool:
    return TO_CALLER.variable in os.environ


def tell_launcher(**fields: Unpack[WorkerReport]) -> None:
    TO_LAUNCHER.send(fields)


def tell_caller(**fields: Unpack[FailureReport]) -> None:
    TO_CALLER.send(fields)


def print_error(message: str) -> None:
    """If there is a caller, it raises the error instead."""
    if has_caller():
        tell_caller(error=message)
    else:
        print(f"error: {message}", file=sys.stderr, flush=True)


def exit_with(status: int, message: str, is_cause: bool = True) -> NoReturn:
    """Exit immediately, because a normal exit would wait for peers that may never answer.

    `is_cause` is False if this worker has only noticed the failure of another.
    """
    if has_launcher():
        tell_launcher(**WorkerReport(error=message) if is_cause else WorkerReport(symptom=message))
    else:
        print_error(f"{socket.gethostname()}: {message}")
    os._exit(status)
