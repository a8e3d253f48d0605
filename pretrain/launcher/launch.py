"""Starts Horovod workers and supervises them until they exit.

The rendezvous server, the ranks and the elastic driver come from horovodrun. We start the processes
ourselves, because horovodrun gives a signalled worker only 5 s to save (and a remote worker no time
at all), and turns every exit status into 1.
"""

import logging
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from typing import TextIO

from pretrain.distributed.network import assign_ranks, new_server
from pretrain.distributed.reports import print_error
from pretrain.errors import STOPPED
from pretrain.launcher.elastic import ElasticLaunches
from pretrain.launcher.placement import Placement, launcher_address
from pretrain.launcher.worker_pool import WorkerPool, diagnose
from pretrain.signals import StopRequest, forwarding_suspension, recording_stop_signals

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
# After a failure, the other workers have this long to report and exit, or they count as hung.
GRACE_SECONDS = 3.0


def run_module(name: str) -> list[str]:
    """Return arguments like `-m name` that ignore any pretrain.py in the working directory."""
    script = (
        f"import runpy, sys; sys.path[:] = [{sys.path[0]!r}, *filter(None, sys.path)]; "
        f"runpy.run_module({name!r}, run_name='__main__', alter_sys=True)"
    )
    return ["-c", script]


def launch(
    placement: Placement,
    python_arguments: Sequence[str],
    stdout: TextIO | None = None,
    max_restarts: int = 0,
    environment: Mapping[str, str] | None = None,
    should_stop_waiting: Callable[[], bool] = lambda: False,
) -> int:
    """Run `python ARGUMENTS` on every worker, and return 0, 1, 2, or 75 if the job was stopped.

    While an elastic job has too few hosts, it polls `should_stop_waiting`, and stops on True.
    """
    placement.check()
    restart = 0
    with recording_stop_signals() as stop:

        def while_waiting() -> None:
            stop.is_set = stop.is_set or should_stop_waiting()

        elastic = ElasticLaunches(placement, while_waiting) if placement.elasticity else None
        while True:
            pool = WorkerPool(placement, python_arguments, stdout or sys.stdout, environment or {})
            status, message = _run_once(pool, elastic.job if elastic else _fixed_job, stop)
            if status != 1 or stop.is_set:
                break
            if elastic and elastic.should_relaunch:
                cause = f"{message}\n" if message else ""
                log.warning("%sRestarting on the hosts that are available.", cause)
                continue
            message = message or (elastic.problem if elastic else None)
            if (restart := restart + 1) > max_restarts:
                break
            cause = message or "A worker failed."
            log.warning("%s\nRestart %d of %d, from the checkpoint.", cause, restart, max_restarts)
    if message:
        print_error(message)
    return status


def _run_once(
    pool: WorkerPool,
    job: Callable[[WorkerPool], AbstractContextManager[Callable[[], bool]]],
    stop: StopRequest,
) -> tuple[int, str | None]:
    with closing(pool), forwarding_suspension(pool.signal), job(pool) as is_over:
        last_signalled = 0.0
        while not is_over():
            if stop.is_set and all(worker.status is not None for worker in pool.workers):
                return STOPPED, None
            # The signal is repeated, because an elastic job may have started new workers.
            if stop.is_set and time.monotonic() - last_signalled > 1:
                pool.signal(signal.SIGUSR1)
                last_signalled = time.monotonic()
            time.sleep(POLL_SECONDS)
            for worker in list(pool.workers):
                worker.end_if_frozen(POLL_SECONDS)
        pool.wait(GRACE_SECONDS)
    return diagnose(pool.workers)


@contextmanager
def _fixed_job(pool: WorkerPool) -> Iterator[Callable[[], bool]]:
    """Start the workers, and yield a function that returns whether the job is over."""
    slots = assign_ranks(pool.placement.slots())
    address = launcher_address([slot.hostname for slot in slots], pool.placement.interface)
    server = new_server(address)
    port = server.start()

    def is_over() -> bool:
        statuses = [worker.status for worker in pool.workers]
        return any(statuses) or None not in statuses

    try:
        server.init(slots)
        for slot in slots:
            pool.start(slot, address, port)
        yield is_over
    finally:
        server.stop()
