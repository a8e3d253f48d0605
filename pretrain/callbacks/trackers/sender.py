"""The program that follows metrics.jsonl, and sends its lines to one tracker.

Training only writes that file, so no tracker can slow it down, and whatever a tracker has missed
can be sent later. Worker 0 writes one line to stdin, which says how the launch has ended.
This program answers on stdout, with lines of JSON that have either an `address` or a `problem`.
"""

import json
import os
import select
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import BinaryIO, cast

from filelock import FileLock

from pretrain.callbacks.trackers.record import (
    Ending,
    Launch,
    Tracker,
    TrackerRecord,
    record_to_continue,
)
from pretrain.checkpoint.output_folder import METRICS_FILE, TRACKERS_FOLDER
from pretrain.checkpoint.store import Checkpoints
from pretrain.config.keys import flatten, shareable
from pretrain.errors import first_line
from pretrain.monitoring.metrics import Row, parse_row, step_of
from pretrain.signals import STOP_SIGNALS

SECONDS_BETWEEN_READS = 2.0
MOST_ROWS_AT_ONCE = 100


def follow_log(name: str, launch: Launch, patience: int, report: Callable[[str], None]) -> None:
    """If the tracker takes more than `patience` seconds for anything, SIGALRM ends this process."""
    output_dir = Path(launch.config["output_dir"])
    folder = output_dir / TRACKERS_FOLDER
    path = folder / f"{name}.json"
    signal.alarm(patience)
    # The sender of a launch that was just killed may still be ending the record.
    with FileLock(folder / f".{name}.lock"), (output_dir / METRICS_FILE).open("rb") as log:
        earlier = record_to_continue(path, launch)
        settings = flatten(shareable(launch.config))
        kind: type[Tracker] = import_module(f"pretrain.callbacks.trackers.{name}").TRACKER
        tracker = kind(earlier.id if earlier else None, output_dir.name, settings, folder)
        sent_step = earlier.last_step if earlier and earlier.id == tracker.id else -1
        last_step = sent_step if tracker.last_step is None else tracker.last_step
        saved = None

        def save_record() -> None:
            nonlocal saved
            had_checkpoint = bool(Checkpoints(output_dir).steps())
            record = TrackerRecord(
                id=tracker.id, last_step=last_step, had_checkpoint=had_checkpoint, launch=launch
            )
            if record != saved:
                record.save(path)
            saved = record

        save_record()
        report(tracker.address)
        ending = None
        while ending is None:
            signal.alarm(0)
            ending = _wait_for_ending()
            unsent = _new_rows(log, last_step)
            while rows := list(islice(unsent, MOST_ROWS_AT_ONCE)):
                signal.alarm(patience)
                tracker.send(rows)
                last_step = int(rows[-1]["step"])
                save_record()
            save_record()
        signal.alarm(patience)
        tracker.end(ending)


def _wait_for_ending() -> Ending | None:
    if not select.select([sys.stdin], [], [], SECONDS_BETWEEN_READS)[0]:
        return None
    # If worker 0 is killed, the pipe closes without a line.
    return cast(Ending, sys.stdin.readline().strip() or "failed")


def _new_rows(log: BinaryIO, last_step: int) -> Iterator[Row]:
    while (line := log.readline()).endswith(b"\n"):
        if step_of(line) > last_step and (row := parse_row(line)):
            last_step = int(row["step"])
            yield row
    log.seek(-len(line), os.SEEK_CUR)  # The rest of this line has not been written yet.


def main(name: str, patience: str, launch_descriptor: str) -> int:
    # A scheduler signals every process of a job, and the last metrics come after that signal.
    for number in (*STOP_SIGNALS, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # What the library prints goes into its log file.

    def answer(**fields: str) -> None:
        with suppress(BrokenPipeError):  # Worker 0 may have exited.
            answers.write(json.dumps(fields).encode() + b"\n")

    try:
        with open(int(launch_descriptor), "rb") as file:
            launch = Launch.model_validate_json(file.read())
        follow_log(name, launch, int(patience), lambda address: answer(address=address))
    except Exception as error:
        traceback.print_exc()
        answer(problem=f"{type(error).__name__}: {first_line(error)}")
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))  # A library's exit handler might wait for its server forever.
