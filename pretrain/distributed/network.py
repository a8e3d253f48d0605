"""How workers find each other: their addresses and interfaces, and Horovod's rendezvous server."""

import os
import re
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from pretrain.errors import InputError

LOOPBACK = "127.0.0.1"


def local_addresses() -> dict[str, str]:
    """Map each IPv4 address of this host to the name of its interface."""
    return {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    }


def address_toward(host: str) -> str:
    """Return the local address that routes to `host`. No packet is sent."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))
            return str(probe.getsockname()[0])
    except OSError as error:
        raise InputError(
            f"{socket.gethostname()} has no route to '{host}' ({error.strerror}). Check the name. "
            "If it is an ssh alias, add --network-interface NAME."
        ) from error


def interface_toward(host: str) -> str:
    return local_addresses()[address_toward(host)]


def suggest_to_nccl(interface: str) -> None:
    """Make NCCL use `interface`, unless the user or the site has chosen one.

    The variable would override NCCL's configuration files, so those are checked first.
    """
    user_file = os.environ.get("NCCL_CONF_FILE") or Path.home() / ".nccl.conf"
    texts = [Path(p).read_bytes() for p in (user_file, "/etc/nccl.conf") if os.access(p, os.R_OK)]
    if not any(re.search(rb"^NCCL_SOCKET_IFNAME=", text, re.MULTILINE) for text in texts):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)


def new_server(address: str, port: int = 0) -> Any:
    """A rendezvous server to be started. It has no authentication, so it listens on one address."""
    from horovod.runner.http import http_server

    def bind(make_server: Callable[[tuple[str, int]], Any]) -> tuple[Any, int]:
        server = make_server((address, port))
        server.daemon_threads = True
        server.handle_error = lambda *_: None  # A worker may die in the middle of a request.
        server.serve_forever = partial(server.serve_forever, 0.05)  # A stop waits for this poll.
        return server, server.server_address[1]

    http_server.find_port = bind
    return http_server.RendezvousServer()


def assign_ranks(hosts: str) -> list[Any]:
    """Return Horovod's `SlotInfo` for each slot in `name:slots,name:slots`."""
    from horovod.runner.common.util.hosts import get_host_assignments, parse_hosts

    return list(get_host_assignments(parse_hosts(hosts), 1))


def worker_environment(slot: Any, address: str, port: int) -> dict[str, str]:
    """Return the environment variables that horovodrun would set for the worker in `slot`."""
    from horovod.runner.gloo_run import create_slot_env_vars

    return {
        **create_slot_env_vars(slot),
        "HOROVOD_CONTROLLER": "gloo",
        "HOROVOD_CPU_OPERATIONS": "gloo",
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": address,
        "HOROVOD_GLOO_RENDEZVOUS_PORT": str(port),
    }


def join_slots(slots: dict[str, int]) -> str:
    return ",".join(f"{host}:{count}" for host, count in slots.items())
