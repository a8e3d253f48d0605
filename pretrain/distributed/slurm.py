"""Reads what Slurm has allocated and for how long, and turns srun's tasks into Horovod workers."""

import itertools
import logging
import os
import re
import socket
import subprocess
import time
from contextlib import suppress

import psutil

from pretrain.distributed.network import (
    LOOPBACK,
    address_toward,
    assign_ranks,
    interface_toward,
    join_slots,
    local_addresses,
    new_server,
    worker_environment,
)
from pretrain.errors import InputError, PretrainError, first_line

log = logging.getLogger(__name__)

PORT_VARIABLE = "PRETRAIN_PORT"
SECONDS_TO_WAIT_FOR_TASK_0 = 600


def _count(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def task_count() -> int:
    """Return how many copies of this process srun has started, or 0 if srun did not start it."""
    return 0 if _was_typed_in_a_shell() else _count("SLURM_STEP_NUM_TASKS")


def _was_typed_in_a_shell() -> bool:
    """Under `srun -n 8 --pty bash`, only task 0 has the terminal, so a command runs just once.

    SLURM_PTY_PORT alone does not tell. It is also set for `srun --pty pretrain`, and is inherited
    by any srun that is typed in that shell.
    """
    if "SLURM_PTY_PORT" not in os.environ or _count("SLURM_PROCID"):
        return False
    try:
        task = psutil.Process(int(os.environ["SLURM_TASK_PID"]))
        # An interactive shell puts each command in a new process group, and a script does not.
        return task.terminal() is not None and os.getpgid(task.pid) != os.getpgrp()
    except (KeyError, OSError, psutil.Error):  # The shell is outside this container.
        return True


def cpus_per_task() -> int | None:
    return _count("SLURM_CPUS_PER_TASK") or None


def warn_of_unused_allocation(worker_count: int) -> None:
    """Call this when all the workers are on this host, and srun has not started them."""
    if task_count():  # With `srun -n 1`, the user has chosen to use a part of the allocation.
        return
    nodes, tasks = _count("SLURM_JOB_NUM_NODES"), _count("SLURM_NTASKS")
    if nodes > 1 or (worker_count == 1 and tasks > 1):
        log.warning(
            "Slurm has allocated %d tasks on %d node(s), but this command runs %d worker(s), on "
            "this node only. To use all the tasks, start it with srun and without -np.",
            max(tasks, nodes),
            max(nodes, 1),
            worker_count,
        )


def expand_nodes(nodes: str) -> list[str]:
    """Expand a node list such as `a[08-10,12],b` to a08, a09, a10, a12 and b."""
    names: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", nodes):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_numbers(part) if n % 2 else [part] for n, part in enumerate(parts)]
        names += map("".join, itertools.product(*choices))
    return names


def _numbers(ranges: str) -> list[str]:
    bounds = [part.split("-") for part in ranges.split(",")]
    return [str(n).zfill(len(b[0])) for b in bounds for n in range(int(b[0]), int(b[-1]) + 1)]


def expand_counts(counts: str) -> list[int]:
    """Expand task counts such as `2(x3),1` to 2, 2, 2 and 1."""
    found = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(count) for count, repeats in found for _ in range(int(repeats or 1))]


def become_horovod_worker() -> None:
    """Set the variables that horovodrun would. The first task runs the rendezvous server."""
    try:
        nodes = expand_nodes(os.environ["SLURM_STEP_NODELIST"])
        counts = expand_counts(os.environ["SLURM_STEP_TASKS_PER_NODE"])
        node, local_rank, job, step = (
            int(os.environ[f"SLURM_{name}"]) for name in ("NODEID", "LOCALID", "JOB_ID", "STEP_ID")
        )
    except KeyError as error:
        raise InputError(
            f"srun started {os.environ['SLURM_STEP_NUM_TASKS']} processes without {error}, so they "
            "cannot find each other. Start one, with: pretrain train CONFIG -np N"
        ) from error
    slots = assign_ranks(join_slots(dict(zip(nodes, counts, strict=True))))
    slot = slots[sum(counts[:node]) + local_rank]
    # The default port is below Linux's ephemeral range, so no outgoing connection can hold it.
    port = int(os.environ.get(PORT_VARIABLE) or 20000 + (job * 31 + step) % 12000)
    address = _server_address(nodes, node)
    if slot.rank == 0:
        _serve(address, port, slots)
    _wait_for_server(address, port)
    os.environ.update(worker_environment(slot, address, port))
    os.environ.setdefault("HOROVOD_GLOO_IFACE", interface_toward(address))


def _server_address(nodes: list[str], node_number: int) -> str:
    """Return the first node's address, at which task 0 listens and the other tasks connect."""
    if len(nodes) == 1:
        return LOOPBACK
    # The first node does not look up its own name, which may resolve to loopback there.
    other = nodes[0] if node_number else nodes[1]
    if address := _node_address(other):
        return address if node_number else address_toward(address)
    # A container may have no scontrol. But in a batch job, srun itself runs on the first node.
    address = os.environ.get("SLURM_LAUNCH_NODE_IPADDR", LOOPBACK)
    if not address.startswith("127.") and (node_number or address in local_addresses()):
        return address
    raise InputError(
        f"Slurm's node name '{other}' does not resolve on {socket.gethostname()}, and `scontrol "
        f"show node {other}` gave no address. Put scontrol on PATH, or add the node to /etc/hosts."
    )


def _node_address(node: str) -> str | None:
    """A node's name need not be a host name. Slurm then knows its address as NodeAddr."""
    with suppress(OSError):
        return socket.gethostbyname(node)
    with suppress(OSError, subprocess.SubprocessError):
        if found := re.search(r"\bNodeAddr=(\S+)", _ask_slurm("scontrol", "show", "node", node)):
            return socket.gethostbyname(found[1])
    return None


def _ask_slurm(*command: str) -> str:
    return subprocess.check_output(command, text=True, timeout=60, stderr=subprocess.DEVNULL)


def _serve(address: str, port: int, slots: list[object]) -> None:
    server = new_server(address, port)
    try:
        server.start()
    except OSError as error:
        raise PretrainError(
            f"cannot listen on {address}:{port} ({error.strerror}). Set {PORT_VARIABLE} to a free "
            "port."
        ) from error
    server.init(slots)


def _wait_for_server(address: str, port: int) -> None:
    deadline = time.monotonic() + SECONDS_TO_WAIT_FOR_TASK_0
    while True:
        try:
            socket.create_connection((address, port), timeout=10).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise PretrainError(
                    f"task 0 does not answer at {address}:{port} ({first_line(error)}). Look for "
                    f"its error, or set {PORT_VARIABLE} to a port that the firewall allows."
                ) from error
            time.sleep(0.2)


def allocation_end() -> float | None:
    """Return the allocation's end as a Unix time, or None outside Slurm or without a limit."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return None
    if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdecimal():  # Slurm 23.02 and later.
        return int(end) or None
    try:
        left = _ask_slurm("squeue", "--noheader", "--jobs", job, "--format", "%L")
    except (OSError, subprocess.SubprocessError) as error:
        log.warning(
            "squeue gave no end time for this job (%s). Set execution.time_limit_minutes.",
            first_line(error),
        )
        return None
    if not (match := re.match(r"\s*(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)\s", left)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return time.time() + ((days * 24 + hours) * 60 + minutes) * 60 + seconds
