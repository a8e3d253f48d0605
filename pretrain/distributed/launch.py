"""Starting workers through horovodrun, and relaying their output."""

from __future__ import annotations

import importlib.util
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, TextIO

from pretrain.distributed.joining import launched_rank
from pretrain.errors import InputError, PretrainError

_WORKER_LINE = re.compile(r"\[(\d+)\]<std(?:out|err)>:(.*)", re.DOTALL)
# What horovodrun and its shells say as they end the other workers. The exit status has the gist.
_CHATTER = re.compile(
    r"Process \d+ exit with status|Terminating remaining|\[\d+\]<stderr>:Terminated$"
)
_KILLED = 128 + signal.SIGKILL


def horovod_is_installed() -> bool:
    return importlib.util.find_spec("horovod") is not None


def run_module(name: str) -> list[str]:
    """Arguments like `-m name`, under which no pretrain.py in the working directory can hide us."""
    script = (
        f"import runpy, sys; sys.path[:] = [{sys.path[0]!r}, *filter(None, sys.path)]; "
        f"runpy.run_module({name!r}, run_name='__main__', alter_sys=True)"
    )
    return ["-c", script]


@dataclass(frozen=True)
class Placement:
    """How many workers, and on which hosts: `name:slots,name:slots`, or None for this one."""

    worker_count: int
    hosts: str | None = None

    def check(self) -> None:
        self.slots()
        if launched_rank() is not None:
            raise InputError("horovodrun has already started the workers. Drop -np and -H.")
        if not horovod_is_installed():
            raise InputError(
                "-np needs Horovod, which is not installed. Build it: pretrain install-horovod. "
                "One worker runs without it: drop -np."
            )

    def slots(self) -> str:
        """Exactly `worker_count` slots, because horovodrun would fill any spare ones too."""
        if self.hosts is None:
            return f"localhost:{self.worker_count}"
        chosen, needed = [], self.worker_count
        for entry in self.hosts.split(","):
            match = re.fullmatch(r"(\w[\w.-]*):([1-9]\d*)", entry.strip())
            if not match:
                raise InputError(f"-H: '{entry}' is not host:slots. Write it like -H a:4,b:4.")
            if taken := min(needed, int(match[2])):
                chosen.append(f"{match[1]}:{taken}")
                needed -= taken
        if needed:
            raise InputError(
                f"-H has {self.worker_count - needed} slots for {self.worker_count} workers. "
                "Add slots, or lower -np."
            )
        return ",".join(chosen)


def launch(
    placement: Placement, python_arguments: Sequence[str], stdout: TextIO | None = None
) -> int:
    """Run `python ARGUMENTS` on every worker, and return the status of the first to fail."""
    placement.check()
    command = [
        *(sys.executable, *run_module("pretrain.distributed.horovodrun"), "--gloo"),
        *("-np", str(placement.worker_count), "-H", placement.slots()),
        *(sys.executable, *python_arguments),
    ]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={**os.environ, "PYTHONUNBUFFERED": "1"},
    ) as process:
        relays = [
            threading.Thread(target=_relay, args=pair)
            for pair in ((process.stdout, stdout or sys.stdout), (process.stderr, sys.stderr))
        ]
        previous = signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        try:
            for relay in relays:
                relay.start()
            status = process.wait()
        finally:
            process.terminate()
            for relay in relays:
                relay.join()
            signal.signal(signal.SIGTERM, previous)
    if status == _KILLED:
        raise PretrainError(
            "a worker was killed, most often because the machine ran out of memory. Lower "
            "execution.micro_batch_size, which leaves the update as it is, or use fewer workers."
        )
    if status > 128:
        print(f"error: a worker was ended by signal {status - 128}.", file=sys.stderr)
    return status if status in (0, 2) else 1


def _relay(source: IO[bytes], target: TextIO) -> None:
    """Worker 0 speaks for the run, so its lines lose horovodrun's prefix."""
    for raw in source:
        line = raw.decode(errors="replace")
        if _CHATTER.match(line):
            continue
        if match := _WORKER_LINE.fullmatch(line):
            line = match[2] if match[1] == "0" else f"[worker {match[1]}] {match[2]}"
        try:
            target.write(line)
            target.flush()
        except OSError:  # Whoever read us has gone. Keep draining, or the workers would block.
            continue
