"""Runs one `pretrain` command in a child process for a Python caller, and raises its errors.

A process can start Horovod only once, and training changes the threads, the signal handlers and the
GPU memory of its process. In a child, none of that reaches the caller or its next run. The child
runs under the same agent as a worker, which kills it if the caller dies.
"""

import os
import selectors
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TextIO

import psutil

from pretrain.distributed.reports import TO_CALLER, FailureReport
from pretrain.errors import STOPPED, DivergedError, InputError, PretrainError, StoppedError
from pretrain.launcher.launch import run_module
from pretrain.launcher.worker_pool import AGENT_COMMAND, AgentProcess
from pretrain.signals import STOP_SIGNALS

SECONDS_TO_WAIT_AFTER_KILLING = 5


def run_in_child(
    arguments: Sequence[str], environment: Mapping[str, str], stdout: TextIO | None = None
) -> None:
    """The first interrupt lets the command save, and the second one does not wait for that."""
    with closing(_Child(arguments, environment, stdout or sys.stdout)) as child:
        try:
            child.relay_until_exit()
        except (KeyboardInterrupt, SystemExit):
            child.process.forward_signal(signal.SIGUSR1)
            _write(
                sys.stderr, "Stopping after this step. Interrupt again to stop without saving.\n"
            )
            child.relay_until_exit()
            raise
    if child.process.status:
        raise _error(child.process.status, child.report)


def _error(status: int, report: FailureReport) -> PretrainError:
    if status == STOPPED or status - 128 in STOP_SIGNALS:
        return StoppedError("the run was stopped before its end. The same call continues it.")
    message = f"the run ended with exit status {status}. Its output may show the cause."
    if status == 128 + signal.SIGKILL:
        message = (
            "the run was killed, most likely because the machine ran out of memory. Lower "
            "execution.micro_batch_size, and make the same call again."
        )
    kind = DivergedError if report.get("has_diverged") else PretrainError
    return (InputError if status == InputError.exit_status else kind)(report.get("error", message))


class _Child:
    def __init__(
        self, arguments: Sequence[str], environment: Mapping[str, str], stdout: TextIO
    ) -> None:
        self.report: FailureReport = {}
        # The child imports what the caller would, such as the module of a custom objective.
        folders = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
        environment = {
            **environment,
            "PYTHONPATH": os.pathsep.join(folders),
            "PYTHONIOENCODING": "utf-8",
            "PYTHONUNBUFFERED": "1",
            TO_CALLER.variable: "1",
        }
        command = [sys.executable, *run_module("pretrain"), *arguments]
        # The main thread passes an interrupt on. Any other thread never learns of it, so its child
        # stays in the caller's process group, where Ctrl-C reaches it directly.
        is_main = threading.current_thread() is threading.main_thread()
        self.process = AgentProcess(AGENT_COMMAND, command, environment, new_session=is_main)
        assert self.process.stdout
        assert self.process.stderr
        self._pipes = selectors.DefaultSelector()
        self._pipes.register(self.process.stdout, selectors.EVENT_READ, (stdout, bytearray()))
        self._pipes.register(self.process.stderr, selectors.EVENT_READ, (sys.stderr, bytearray()))

    def relay_until_exit(self) -> None:
        """This prints from the caller's thread, so that a notebook shows it in its cell."""
        while self._pipes.get_map():
            # The timeout lets Python raise an interrupt that another thread has received.
            for key, _ in self._pipes.select(timeout=0.2):
                target, unprinted = key.data
                unprinted += (chunk := os.read(key.fd, 1 << 16))
                if not chunk:
                    self._pipes.unregister(key.fileobj)
                end = unprinted.rfind(b"\n") + 1 if chunk else len(unprinted)
                lines, unprinted[:end] = unprinted[:end].splitlines(keepends=True), b""
                for line in lines:
                    self._relay(line.decode(errors="replace"), target)
        self.process.wait()

    def close(self) -> None:
        """Kill whatever still runs, and wait until it is gone."""
        self._pipes.close()
        family = []
        if self.process.poll() is None:
            family = psutil.Process(self.process.pid).children(recursive=True)
        # Leaving the block closes the pipes, which tells the agent to exit, and waits for it.
        with suppress(BrokenPipeError), self.process:
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        psutil.wait_procs(family, SECONDS_TO_WAIT_AFTER_KILLING)

    def _relay(self, line: str, target: TextIO) -> None:
        text, fields = TO_CALLER.receive(line)
        self.report |= fields
        _write(target, text)


def _write(target: TextIO, text: str) -> None:
    encoding = getattr(target, "encoding", None) or "utf-8"
    with suppress(OSError):  # Training goes on if the caller's output is closed.
        target.write(text.encode(encoding, "backslashreplace").decode(encoding))
        target.flush()
