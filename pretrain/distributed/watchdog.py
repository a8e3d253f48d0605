"""Ends a worker that hangs, and reports where it was stuck.

The time limit applies between any two collectives. A worker that is waiting inside a collective
gets slightly longer, so that the worker it is waiting for reports first. A frozen process cannot
report anything, so each worker also sends a heartbeat to our launcher.
"""

import itertools
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pretrain.distributed.reports import exit_with, tell_launcher

TICK_SECONDS = 0.25
EXTRA_SECONDS_FOR_WAITING = 2.0
FRAMES_SHOWN = 8
MAX_SILENT_SECONDS = 300.0


@dataclass
class _Progress:
    place: str = "starting"
    call: str | None = None
    count: int = 0


_progress = _Progress()


def set_activity(place: str) -> None:
    _progress.place = place


@contextmanager
def collective_call(name: str) -> Iterator[None]:
    _progress.call, _progress.count = name, _progress.count + 1
    try:
        yield
    finally:
        _progress.call, _progress.count = None, _progress.count + 1


@contextmanager
def watching(rank: int, limit_seconds: float | None) -> Iterator[None]:
    is_over = threading.Event()
    arguments = (rank, limit_seconds, threading.get_ident(), is_over)
    thread = threading.Thread(target=_watch, args=arguments, name="watchdog", daemon=True)
    if limit_seconds:
        thread.start()
    try:
        yield
    finally:
        is_over.set()
        if limit_seconds:
            thread.join()
            tell_launcher(silence_limit=None)


def _watch(rank: int, limit: float, thread_id: int, is_over: threading.Event) -> None:
    # Time is counted in ticks and not read from a clock, so that a suspended job is not a hang.
    count, seconds = _progress.count, 0.0
    silence_limit = min(limit, MAX_SILENT_SECONDS)
    ticks_per_heartbeat = max(1, int(silence_limit / 30 / TICK_SECONDS))
    for tick in itertools.count():
        if tick % ticks_per_heartbeat == 0:
            tell_launcher(silence_limit=silence_limit, place=_progress.place)
        if is_over.wait(TICK_SECONDS):
            return
        seconds = seconds + TICK_SECONDS if _progress.count == count else 0.0
        count, place, call = _progress.count, _progress.place, _progress.call
        if seconds <= limit + (EXTRA_SECONDS_FOR_WAITING if call else 0):
            continue
        remedy = "If that time is normal, raise execution.hang_timeout_seconds."
        if call:
            message = f"rank {rank} waited {limit:g} s in collective '{call}', {place}. {remedy}"
            exit_with(1, message, is_cause=False)
        stack = "".join(traceback.format_stack(sys._current_frames()[thread_id], FRAMES_SHOWN))
        exit_with(1, f"rank {rank} hung for {limit:g} s, {place}. {remedy} Its stack:\n{stack}")
