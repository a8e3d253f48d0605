"""The failures that reach the user as one message and no traceback."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

STOPPED = 75  # EX_TEMPFAIL: the same command goes on from here.


class PretrainError(Exception):
    """A failure whose cause and remedy are known."""

    exit_status = 1


class StoppedError(PretrainError):
    """The run was asked to stop early, and has saved and said so."""

    exit_status = STOPPED


class InputError(PretrainError):
    """A bad config, argument or input file."""

    exit_status = 2


class SettingError(InputError):
    """A bad value of one config key. The command line adds the file and line that set it."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key = key


def nearest(name: str, candidates: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(candidates), n=1)), None)


def did_you_mean(name: str, candidates: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest candidate, if any is near."""
    match = nearest(name, candidates)
    return f" Did you mean '{match}'?" if match else ""


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, for quoting inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__
