"""Starts, signals and kills the worker processes of one launch, relays their output, and finds
the worker whose failure caused the others to fail."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TextIO

from pretrain.distributed.network import interface_toward, worker_environment
from pretrain.distributed.reports import TO_LAUNCHER, WorkerReport
from pretrain.errors import STOPPED, InputError
from pretrain.launcher.placement import Placement, is_this_host
from pretrain.signals import STOP_SIGNALS

AGENT_COMMAND = [sys.executable, "-I", str(Path(__file__).with_name("agent.py"))]
SSH_FAILED = 255
_SSH = ["ssh", "-oBatchMode=yes"]  # Nobody could answer a prompt. The user's config sets the rest.
# These variables describe the launcher's host, and would be wrong on any other.
_HOST_SPECIFIC = re.compile(r"CUDA_VISIBLE_DEVICES|HOSTNAME|SSH_.*|BASH_FUNC_.*")
# Horovod and Gloo print these lines when a peer has exited. They are hidden, because that peer
# reports the cause. An NCCL error may itself be the cause, so it is shown.
_PEER_EXIT_NOISE = re.compile(
    r"Horovod background loop uncaught exception(?!.*(?i:nccl))|terminate called after throwing|"
    r"^  what\(\): .*(gloo|removed from elastic job)"
)


class AgentProcess(subprocess.Popen[bytes]):
    """Runs `command` under agent.py, which the words of `agent` start here or on another host."""

    def __init__(
        self, agent: list[str], command: list[str], environment: dict[str, str], new_session: bool
    ) -> None:
        pipe = subprocess.PIPE
        super().__init__(agent, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=new_session)
        self._tell({"command": command, "folder": os.getcwd(), "environment": environment})

    @property
    def status(self) -> int:
        """The exit status as a shell gives it, once the process has ended."""
        return self.returncode if self.returncode >= 0 else 128 - self.returncode

    def forward_signal(self, number: signal.Signals) -> None:
        self._tell(int(number))

    def _tell(self, message: object) -> None:
        assert self.stdin
        # The write fails if the agent has exited, or if Ctrl-Z has interrupted another write.
        with suppress(OSError, ValueError, RuntimeError):
            self.stdin.write(json.dumps(message).encode() + b"\n")
            self.stdin.flush()


class Worker:
    def __init__(self, slot: Any, process: AgentProcess, stdout: TextIO) -> None:
        self.host: str = slot.hostname
        self.report: WorkerReport = {"rank": slot.rank, "is_joining": True}
        self.local_rank: int = slot.local_rank
        self.silent_seconds = 0.0
        self.ended_at: float | None = None
        self.was_killed = False
        self.process = process
        self._reader = threading.Thread(target=self._read_until_exit, args=[stdout], daemon=True)
        self._reader.start()

    def __str__(self) -> str:
        return f"worker {self.report['rank']} on {self.host}"

    @property
    def status(self) -> int | None:
        """The exit status, or None while the worker is running."""
        if self.ended_at is None:
            return None
        if self.report.get("is_done"):
            return 0
        code = self.process.status
        # A stop signal terminates a worker only while the worker has nothing to save.
        return STOPPED if code - 128 in STOP_SIGNALS else code

    def kill(self) -> None:
        assert self.process.stdin
        self.was_killed |= self.ended_at is None
        with suppress(OSError):
            self.process.stdin.close()

    def end_if_frozen(self, seconds_passed: float) -> None:
        self.silent_seconds += seconds_passed
        limit = self.report.get("silence_limit")
        if limit and self.silent_seconds > limit and self.status is None:
            self.report["error"] = (
                f"hung without a word for {limit:g} s. Its last heartbeat was sent "
                f"{self.report['place']}. The process is frozen, or its host is unreachable."
            )
            self.kill()

    def wait(self, seconds: float) -> None:
        self._reader.join(seconds)

    def _read_until_exit(self, stdout: TextIO) -> None:
        relay = threading.Thread(
            target=self._relay, args=(self.process.stdout, stdout), daemon=True
        )
        relay.start()
        self._relay(self.process.stderr, sys.stderr)
        relay.join()
        self.process.wait()
        self.ended_at = time.monotonic()

    def _relay(self, pipe: IO[bytes] | None, target: TextIO) -> None:
        """Worker 0 prints the run's log, so only the other workers' lines get a prefix."""
        assert pipe
        with pipe:
            for raw in pipe:
                line, fields = TO_LAUNCHER.receive(raw.decode(errors="replace"))
                self.silent_seconds = 0
                self.report |= fields
                if line and not _PEER_EXIT_NOISE.search(line):
                    rank = self.report["rank"]
                    with suppress(OSError):  # If our output is closed, keep draining the pipe.
                        target.write(f"[worker {rank}] {line}" if rank else line)
                        target.flush()


class WorkerPool:
    def __init__(
        self,
        placement: Placement,
        python_arguments: Sequence[str],
        stdout: TextIO,
        environment: Mapping[str, str],
    ) -> None:
        self.placement = placement
        self.command = [sys.executable, *python_arguments]
        self.stdout = stdout
        self.environment = {**environment, "PYTHONUNBUFFERED": "1", TO_LAUNCHER.variable: "1"}
        self.workers: list[Worker] = []

    def start(self, slot: Any, address: str, port: int) -> Worker:
        """Start a worker that will join the rendezvous server at `address` and `port`."""
        agent = AGENT_COMMAND
        environment = self.environment | worker_environment(slot, address, port)
        if self.placement.interface:
            environment["HOROVOD_GLOO_IFACE"] = self.placement.interface
        if is_this_host(slot.hostname):
            environment["HOROVOD_GLOO_IFACE"] = interface_toward(address)
        else:
            agent = [*_SSH, *self.placement.ssh_options, slot.hostname, f"exec {shlex.join(agent)}"]
            inherited = {n: v for n, v in os.environ.items() if not _HOST_SPECIFIC.fullmatch(n)}
            environment = inherited | environment
        try:
            # The agent gets a new session, so that Ctrl-C reaches only the launcher.
            process = AgentProcess(agent, self.command, environment, new_session=True)
        except FileNotFoundError as error:
            raise InputError(f"reaching {slot.hostname} needs ssh. Install OpenSSH.") from error
        self.workers.append(worker := Worker(slot, process, self.stdout))
        return worker

    def signal(self, number: signal.Signals) -> None:
        for worker in list(self.workers):
            worker.process.forward_signal(number)

    def wait(self, seconds: float) -> None:
        """Wait until all workers have exited, for at most `seconds`."""
        deadline = time.monotonic() + seconds
        for worker in list(self.workers):
            worker.wait(max(0, deadline - time.monotonic()))

    def close(self) -> None:
        for worker in self.workers:
            worker.kill()
        self.wait(10)
        for worker in self.workers:
            worker.process.kill()  # An ssh process is still running if its host is unreachable.


def diagnose(workers: Sequence[Worker]) -> tuple[int, str | None]:
    """Return the job's exit status, and an error message unless a worker has printed one."""
    by_rank = sorted(workers, key=lambda worker: worker.report["rank"])
    for worker in by_rank:
        if "error" in worker.report:
            return 2 if worker.status == 2 else 1, f"{worker}: {worker.report['error']}"
    if any(worker.status == STOPPED for worker in workers):
        return STOPPED, None
    failed = [w for w in workers if w.status and not w.was_killed and "symptom" not in w.report]
    if failed:
        first = min(failed, key=lambda worker: worker.ended_at or 0)
        return 2 if first.status == 2 else 1, _explain_status(first)
    if reporter := next((worker for worker in by_rank if "symptom" in worker.report), None):
        hung = " and ".join(str(worker) for worker in by_rank if worker.was_killed)
        cause = f"{hung} hung without a word (frozen or unreachable). Meanwhile " if hung else ""
        return 1, f"{cause}{reporter}: {reporter.report['symptom']}"
    return int(not any(worker.status == 0 for worker in workers)), None


def _explain_status(worker: Worker) -> str | None:
    status = worker.status or 0
    if status == SSH_FAILED:
        return f"{worker}: ssh failed. Check that this asks no question: ssh {worker.host} true"
    if status == 128 + signal.SIGKILL:
        return (
            f"{worker} was killed, most likely because the machine ran out of memory. Lower "
            "execution.micro_batch_size, which does not change the update, or use fewer workers."
        )
    if status == 127:
        return f"{worker}: Python was not found. Install it at the same path on every host."
    return f"{worker} was terminated by signal {status - 128}." if status > 128 else None
