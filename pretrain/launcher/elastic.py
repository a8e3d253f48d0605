"""Elastic jobs: Horovod's elastic driver assigns the ranks, and our pool runs the processes."""

import logging
import signal
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

from pretrain.distributed.network import LOOPBACK, new_server
from pretrain.errors import STOPPED, InputError, first_line
from pretrain.launcher.placement import Placement, is_this_host, launcher_address, parse_host_lines
from pretrain.launcher.worker_pool import Worker, WorkerPool, diagnose

log = logging.getLogger(__name__)

RESET_LIMIT = 1000
RELAUNCH_LIMIT = 100
# A host whose worker failed is excluded for a time in this range. It doubles with each failure.
COOLDOWN_SECONDS = (30, 3600)
SECONDS_FOR_DISCOVERY = 60


class _Discovery:
    """Lists the available hosts for the driver, from the discovery script or from -H."""

    def __init__(self, placement: Placement, banned_until: dict[str, float]) -> None:
        assert placement.elasticity
        self.banned_until = banned_until
        self.script = placement.elasticity.discovery_script
        self.slots = self._run_script() if self.script else placement.offered_slots()
        self.address = launcher_address(self.slots, placement.interface)
        self.last_error = ""

    def _run_script(self) -> dict[str, int]:
        try:
            output = subprocess.check_output(
                str(self.script), shell=True, text=True, timeout=SECONDS_FOR_DISCOVERY
            )
        except subprocess.SubprocessError as error:
            raise InputError(
                f"--host-discovery-script: {first_line(error)}. It must be executable, and print "
                "one host:slots entry per line."
            ) from error
        return parse_host_lines(output, f"output of {self.script}")

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        """The driver calls this every second. If the script fails, the previous hosts are kept."""
        try:
            slots = self._run_script() if self.script else self.slots
            if self.address == LOOPBACK and not all(map(is_this_host, slots)):
                raise InputError(
                    "This job started on one host and listens on loopback, so no other host can "
                    "join it. Restart it with --network-interface NAME."
                )
            self.slots, self.last_error = slots, ""
        except InputError as error:
            if str(error) != self.last_error:
                log.warning("%s", error)
            self.last_error = str(error)
        return self.usable_slots()

    def usable_slots(self) -> dict[str, int]:
        now = time.monotonic()
        return {h: n for h, n in self.slots.items() if self.banned_until.get(h, 0) <= now}

    def slot_count(self) -> int:
        return sum(self.usable_slots().values())


def _new_driver(pool: WorkerPool, server: Any, discovery: _Discovery) -> Any:
    from horovod.runner.elastic.driver import ElasticDriver

    class Driver(ElasticDriver):  # type: ignore[misc]
        def get_worker_client(self, slot: Any) -> Any:
            return self  # A signal notifies the workers of host changes, so they run no server.

        def notify_hosts_updated(self, *_: Any) -> None:
            pool.signal(signal.SIGUSR2)

        def notify_if_outdated(self) -> None:
            """Horovod announces a change only once, so a worker that is starting could miss it."""
            with self._wait_hosts_cond:
                self._notify_workers_host_changes(self._host_manager.current_hosts, None)

        def resume(self) -> None:
            ended = [worker for worker in pool.workers if worker.status is not None]
            if ended and (cause := diagnose(ended)[1]):
                log.warning("%s\nThat host is left out for a while.", cause)
            pool.workers[:] = [worker for worker in pool.workers if worker not in ended]
            super().resume()

        def _update_host_assignments(self, hosts: Any) -> list[Any]:
            """Return the slots to start. Horovod assumes that the whole previous group is alive,
            which is wrong if the job has waited for a failed host to come back."""
            new = super()._update_host_assignments(hosts)
            alive = {(w.host, w.local_rank) for w in pool.workers if w.status is None}
            slots = chain.from_iterable(self._host_assignments.values())
            return [s for s in slots if s in new or (s.hostname, s.local_rank) not in alive]

        def usable_slot_count(self) -> int:
            """Count the slots, except on hosts that the driver has excluded after a failure."""
            return int(self._host_manager.current_hosts.count_available_slots())

        def _handle_worker_exit(self, *arguments: Any) -> None:
            with suppress(RuntimeError):  # If a worker is reported twice, the first call raises.
                super()._handle_worker_exit(*arguments)

    limits = pool.placement.elasticity
    assert limits
    counts = (limits.min_count, limits.max_count)
    return Driver(server, discovery, *counts, None, RESET_LIMIT, COOLDOWN_SECONDS)


def _new_handler(driver: Any) -> Any:
    from horovod.runner.elastic.rendezvous import create_rendezvous_handler
    from horovod.runner.http.http_server import RendezvousHandler

    handler = create_rendezvous_handler(driver)
    # The elastic handler's method unpickles whatever it receives (CVE-2024-10190).
    handler._put_value = RendezvousHandler._put_value
    return handler


class ElasticLaunches:
    """Horovod cannot form a new group if a worker fails while joining, or if no host of the last
    group is left. The run has a current checkpoint at those times, so it is launched again."""

    def __init__(self, placement: Placement, while_waiting: Callable[[], None]) -> None:
        assert placement.elasticity
        self.while_waiting = while_waiting  # It is polled while there are too few hosts.
        self.min_count = placement.elasticity.min_count
        self.start_count = placement.worker_count
        self.failure_counts: Counter[str] = Counter()
        self.banned_until: dict[str, float] = {}
        self.launch_count = 0
        self.should_relaunch = False  # A relaunch does not count toward --max-restarts.
        self.problem: str | None = None

    @contextmanager
    def job(self, pool: WorkerPool) -> Iterator[Callable[[], bool]]:
        """Start the workers, and yield a function that returns whether the job is over."""
        self.should_relaunch, self.problem = False, None
        self.launch_count += 1
        pool.environment["HOROVOD_ELASTIC"] = "1"
        discovery = _Discovery(pool.placement, self.banned_until)
        logging.getLogger().addHandler(quiet := logging.NullHandler())  # Silences the driver.
        server = new_server(discovery.address)
        driver = _new_driver(pool, server, discovery)
        port = server.start(_new_handler(driver))
        failures: list[InputError] = []
        if (missing := self.start_count - discovery.slot_count()) > 0:
            log.info("Waiting for %d more slots.", missing)

        def run_worker(slot: Any, events: Sequence[threading.Event]) -> tuple[int, float]:
            try:
                worker = pool.start(slot, discovery.address, port)
            except InputError as error:
                failures.append(error)
                return 1, time.time()
            return _wait_for_exit(worker, events, pool, driver), time.time()

        def is_over() -> bool:
            if failures:
                raise failures[0]
            workers = list(pool.workers)
            if self._is_waiting(workers, driver, discovery):
                self.while_waiting()
            return self._is_over(workers, driver, discovery)

        arguments = (driver, self.start_count, run_worker)
        threading.Thread(target=_run_driver, args=arguments, daemon=True).start()
        try:
            yield is_over
        finally:
            driver.stop()
            logging.getLogger().removeHandler(quiet)
            self.start_count = self.min_count

    def _is_waiting(self, workers: list[Worker], driver: Any, discovery: _Discovery) -> bool:
        if not workers:
            return discovery.slot_count() < self.start_count
        are_idle = all(w.report["is_joining"] or w.status is not None for w in workers)
        return are_idle and driver.usable_slot_count() < self.min_count

    def _is_over(self, workers: list[Worker], driver: Any, discovery: _Discovery) -> bool:
        if any(worker.status in (2, STOPPED) for worker in workers):
            return True
        ended = [w for w in workers if w.status is not None and not w.was_killed]
        joining = [w for w in ended if w.report["is_joining"]]
        failed_hosts = {w.host for w in joining if driver.has_rank_assignment(w.host, w.local_rank)}
        if not (failed_hosts or driver.finished()):
            return False
        for host in failed_hosts:
            self.failure_counts[host] += 1
            seconds = min(COOLDOWN_SECONDS[0] * 2 ** self.failure_counts[host], COOLDOWN_SECONDS[1])
            self.banned_until[host] = time.monotonic() + seconds
        if failed_hosts or not any(w in ended or "error" in w.report for w in workers):
            has_enough_slots = discovery.slot_count() >= self.min_count
            self.should_relaunch = has_enough_slots and self.launch_count < RELAUNCH_LIMIT
            self.problem = "the job had too few hosts for too long, or they changed too often."
        return True


def _run_driver(driver: Any, worker_count: int, run_worker: Callable[..., object]) -> None:
    try:
        driver.start(worker_count, run_worker)
    except Exception:  # Horovod raises a plain Exception when it times out waiting for hosts.
        driver.stop()
    while not driver.finished():
        time.sleep(1)
        driver.notify_if_outdated()


def _wait_for_exit(
    worker: Worker, events: Sequence[threading.Event], pool: WorkerPool, driver: Any
) -> int:
    while (status := worker.status) is None:
        if any(event.is_set() for event in events):
            worker.kill()
        worker.wait(0.2)
    if not driver.has_rank_assignment(worker.host, worker.local_rank):
        with suppress(ValueError):  # The driver has removed this worker, so it has not failed.
            pool.workers.remove(worker)
    elif status in (2, STOPPED) or worker.report["is_joining"]:
        while not driver.finished():  # If we returned now, the driver would replace the worker.
            time.sleep(0.1)
    return status
