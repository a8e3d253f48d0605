"""Starts a training run as a subprocess, so that it can be watched and interrupted."""

from __future__ import annotations

import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from pretrain.files import file_digest
from pretrain.monitoring.metrics import TIMED_METRICS


class Run:
    def __init__(self, command: Sequence[object], output_dir: Path, **options: Any) -> None:
        self.output_dir = output_dir
        self._log = tempfile.NamedTemporaryFile("ab")  # noqa: SIM115 - `close` closes it.
        words = list(map(str, command))
        self.process = subprocess.Popen(words, stdout=self._log, stderr=self._log, **options)
        self._seen: set[psutil.Process] = set()

    def __enter__(self) -> Run:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for process in self.family():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()
        self._log.close()

    @property
    def output(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def family(self) -> list[psutil.Process]:
        """Return the live processes among the launcher and the descendants seen so far."""
        if self.process.poll() is None:
            with suppress(psutil.Error):
                launcher = psutil.Process(self.process.pid)
                self._seen |= {launcher, *launcher.children(recursive=True)}
        return [process for process in self._seen if _is_alive(process)]

    def workers(self) -> list[psutil.Process]:
        """Return the worker processes, ordered by the rank that they started with."""
        ranked = {}
        for process in self.family():
            with suppress(psutil.Error, KeyError):
                ranked[process] = int(process.environ()["HOROVOD_RANK"])
        return sorted(ranked, key=ranked.__getitem__)

    def last_step(self) -> int:
        """Return the last step in the log, or 0 if nothing has been logged."""
        with suppress(OSError, IndexError, ValueError):
            rows = (self.output_dir / "metrics.jsonl").read_bytes().rsplit(b"\n", 2)
            return int(json.loads(rows[-2])["step"])
        return 0

    def wait_until(self, condition: Callable[[], object], seconds: float = 120) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the run did not get that far:\n{self.output[-9000:]}")
            time.sleep(0.01)
        self.family()

    def wait_for_steps(self, count: int) -> None:
        """Wait for new steps. Counting starts only after a resume has truncated the log."""
        self.wait_until(lambda: "  loss " in self.output)
        goal = self.last_step() + count
        self.wait_until(lambda: self.last_step() >= goal)

    def finish(self, seconds: float = 180) -> int:
        """Return the exit status. Raise if any process outlives the launcher by 10 seconds."""
        self.family()
        status, deadline = self.process.wait(seconds), time.monotonic() + 10
        while orphans := self.family():
            if time.monotonic() > deadline:
                raise RuntimeError(f"orphans: {orphans}")
            time.sleep(0.05)
        return status


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def outcome(output_dir: Path) -> dict[str, Any]:
    """Return the export's file names, the SHA-256 of its weights, and the log without timings."""
    export = output_dir / "export"
    files = sorted(path for path in export.rglob("*") if path.is_file())
    rows = map(json.loads, (output_dir / "metrics.jsonl").read_text().splitlines())
    return {
        "files": [str(path.relative_to(export)) for path in files],
        **{str(p.relative_to(export)): file_digest(p) for p in files if p.suffix == ".safetensors"},
        # Held-out metrics are float sums, so their last digits depend on the worker count.
        "log": [
            {n: f"{v:.9g}" if "eval/" in n else v for n, v in row.items() if n not in TIMED_METRICS}
            for row in rows
        ],
    }
