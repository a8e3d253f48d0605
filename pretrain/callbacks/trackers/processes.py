"""Starts and watches the processes that send the metrics to the trackers. No failure ends a run."""

import json
import logging
import math
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile

from pretrain.callbacks.base import Callback
from pretrain.callbacks.trackers.record import Ending, Launch
from pretrain.checkpoint.output_folder import TRACKERS_FOLDER
from pretrain.distributed.group import WorkerLostError
from pretrain.errors import first_line
from pretrain.launcher.launch import run_module
from pretrain.training.stop import HOSTS_CHANGED

log = logging.getLogger(__name__)

SECONDS_FOR_AN_ANSWER = 300  # Within this time, the libraries try failed requests again themselves.
SECONDS_BEFORE_RESTART = 300
SECONDS_TO_FINISH = 30.0
# Without these, the libraries describe the machine, ask a cloud's metadata service about it, and
# report to their makers. Some of them are read at import, so the process starts with them.
_PRIVATE_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    **{f"WANDB_X_DISABLE_{part}": "true" for part in ("STATS", "META", "MACHINE_INFO")},
    "WANDB_X_SAVE_REQUIREMENTS": "false",
    "WANDB_DISABLE_GIT": "true",
    "WANDB_SAGEMAKER_DISABLE": "true",
    "WANDB_HOST": "",
    "WANDB_DOCKER": "",
    "WANDB_PROGRAM": "pretrain",
}


class Trackers(Callback):
    is_on_every_worker = False

    def on_start(self) -> None:
        launch = Launch(
            config=self.config.model_dump(mode="json"),
            digests=self.plan.digests,
            steps_done=self.step,
            step_count=self.plan.step_count,
        )
        self._processes = [
            TrackerProcess(n, launch) for n in dict.fromkeys(self.config.execution.trackers)
        ]

    def before_step(self) -> None:
        for process in self._processes:
            process.restart_if_due()

    def close(self, error: BaseException | None) -> None:
        reason = self.run.stop_reason
        for process in self._processes:
            process.end("failed" if error else "stopped" if reason else "finished")
        if isinstance(error, WorkerLostError | KeyboardInterrupt) or reason == HOSTS_CHANGED:
            return
        # The other workers wait for this one, and must not take that for a hang.
        patience = (self.config.execution.hang_timeout_seconds or math.inf) / 2
        deadline = time.monotonic() + min(SECONDS_TO_FINISH, patience)
        for process in self._processes:
            process.wait(max(0, deadline - time.monotonic()))


class TrackerProcess:
    def __init__(self, name: str, launch: Launch) -> None:
        self._name, self._launch = name, launch
        self._log_file = Path(launch.config["output_dir"], TRACKERS_FOLDER, f"{name}.log")
        self._process: subprocess.Popen[bytes] | None = None
        self._watcher: threading.Thread | None = None
        self._restart_at = math.inf
        self._has_warned = False
        if find_spec(name):
            self._start()
        else:
            log.warning(
                "execution.trackers: %s is not installed, so it gets nothing from this launch. "
                "Run: pip install 'horovod-pretrain[%s]'. The next launch sends what it missed.",
                *(name, name),
            )

    def restart_if_due(self) -> None:
        if time.monotonic() > self._restart_at:
            self._start()

    def end(self, ending: Ending) -> None:
        """Ask the process to send the rest and to exit. It does so even if nobody waits for it."""
        if self._restart_at < math.inf:  # It has failed, and this is the launch's last chance.
            self._start()
        if self._process and self._process.stdin:
            with suppress(OSError), self._process.stdin as stdin:  # The process may have exited.
                stdin.write(f"{ending}\n".encode())

    def wait(self, seconds: float) -> None:
        """A slow process is not killed, since that could damage a local store."""
        if self._process and self._watcher:
            self._watcher.join(seconds)
            if self._watcher.is_alive():
                log.warning(
                    "execution.trackers: %s has not got everything yet. Process %d goes on "
                    "sending, and gives up after %d s without an answer. Running the same command "
                    "again sends the rest. See %s",
                    *(self._name, self._process.pid, SECONDS_FOR_AN_ANSWER, self._log_file),
                )

    def _start(self) -> None:
        self._restart_at, pipe = math.inf, subprocess.PIPE
        sender = run_module("pretrain.callbacks.trackers.sender")
        command = [sys.executable, *sender, self._name, str(SECONDS_FOR_AN_ANSWER)]
        try:
            self._log_file.parent.mkdir(exist_ok=True)
            # The launch goes through a file, because writing it to a pipe might block.
            with self._log_file.open("ab") as stderr, TemporaryFile() as launch_file:
                launch_file.write(self._launch.model_dump_json().encode())
                launch_file.seek(0)
                # In a separate session, it can still end the record if the worker is killed.
                self._process = subprocess.Popen(
                    [*command, str(launch_file.fileno())],
                    stdin=pipe,
                    stdout=pipe,
                    stderr=stderr,
                    pass_fds=[launch_file.fileno()],
                    start_new_session=True,
                    env=sender_environment(),
                )
        except OSError as error:
            return self._note_failure(first_line(error))
        self._watcher = threading.Thread(
            target=self._watch, name=f"tracker {self._name}", args=[self._process], daemon=True
        )
        self._watcher.start()

    def _watch(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        problem = None
        with process.stdout:
            for line in process.stdout:
                with suppress(ValueError):  # A sitecustomize module may have printed this line.
                    answer = json.loads(line)
                    problem = answer.get("problem")
                    if address := answer.get("address"):
                        log.info("%s: recording to %s", self._name, _without_login(address))
        if (status := process.wait()) == -signal.SIGALRM:
            self._note_failure(f"it did not answer for {SECONDS_FOR_AN_ANSWER} s")
        elif status:
            self._note_failure(problem or f"its process ended with status {status}")

    def _note_failure(self, cause: str) -> None:
        self._restart_at = time.monotonic() + SECONDS_BEFORE_RESTART
        has_warned, self._has_warned = self._has_warned, True
        if not has_warned:
            log.warning(
                "execution.trackers: %s failed (%s). Training is not affected. What it has missed "
                "is sent when it works again, or when you run the same command again. See %s",
                *(self._name, _without_login(cause), self._log_file),
            )


def sender_environment() -> dict[str, str]:
    """The user's variables win."""
    return _PRIVATE_DEFAULTS | dict(os.environ)


def _without_login(text: str) -> str:
    """The address of a store may have a user name and a password."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)
