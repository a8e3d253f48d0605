"""How many workers run, on which hosts, and at which address they reach the launcher."""

import importlib.util
import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pretrain.distributed.environment import other_launcher
from pretrain.distributed.network import LOOPBACK, address_toward, join_slots, local_addresses
from pretrain.errors import InputError

_HOST = r"(\w[\w.-]*)"
_SLOTS = r"([1-9]\d*)"


def horovod_is_installed() -> bool:
    return importlib.util.find_spec("horovod") is not None


@dataclass(frozen=True)
class Elasticity:
    min_count: int
    max_count: int | None
    discovery_script: str | None


@dataclass(frozen=True)
class Placement:
    """`hosts` is `name:slots,name:slots`, or None to run all workers on this host."""

    worker_count: int
    hosts: str | None = None
    ssh_options: tuple[str, ...] = ()
    interface: str | None = None
    elasticity: Elasticity | None = None

    def check(self) -> None:
        self.slots()
        if launcher := other_launcher():
            raise InputError(f"{launcher} has already started the workers. Drop -np and -H.")
        if not horovod_is_installed():
            raise InputError(
                "-np needs Horovod, which is not installed. Run: pretrain install-horovod. "
                "To train on one worker without Horovod, drop -np."
            )

    @property
    def is_local(self) -> bool:
        return self.hosts is None and not (self.elasticity and self.elasticity.discovery_script)

    def offered_slots(self) -> dict[str, int]:
        if self.hosts is None:
            return {"localhost": self.worker_count}
        offered: dict[str, int] = {}
        for entry in self.hosts.split(","):
            match = re.fullmatch(f"{_HOST}:{_SLOTS}", entry.strip())
            if not match:
                raise InputError(f"-H: '{entry}' is not host:slots. Write it like -H a:4,b:4.")
            offered[match[1]] = offered.get(match[1], 0) + int(match[2])
        return offered

    def slots(self) -> str:
        """Return exactly `worker_count` slots, because Horovod would fill any spare ones too."""
        chosen, needed = {}, self.worker_count
        for host, count in self.offered_slots().items():
            if taken := min(needed, count):
                chosen[host] = taken
                needed -= taken
        if needed:
            raise InputError(
                f"-H has {self.worker_count - needed} slots for {self.worker_count} workers. "
                "Add slots, or lower -np."
            )
        return join_slots(chosen)


def parse_host_lines(text: str, origin: str) -> dict[str, int]:
    """Each line is `a slots=4`, `a:4` or `a`. Repeated hosts add up, as in a PBS node file."""
    slots: dict[str, int] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if entry := line.partition("#")[0].strip():
            match = re.fullmatch(rf"{_HOST}(?:(?::|\s+slots\s*=\s*){_SLOTS})?", entry)
            if not match:
                raise InputError(f"{origin}:{number}: '{entry}' is not a host. Write: NAME slots=4")
            slots[match[1]] = slots.get(match[1], 0) + int(match[2] or 1)
    return slots


def read_hostfile(path: Path) -> str:
    """Return the file's hosts in the format of `-H`."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"--hostfile: {path}: {error.strerror}. Name a readable file.") from error
    if not (slots := parse_host_lines(text, str(path))):
        raise InputError(f"{path} lists no hosts. Write one per line: NAME slots=4")
    return join_slots(slots)


def is_this_host(host: str) -> bool:
    try:
        address = socket.gethostbyname(host)
    except OSError:
        return host == socket.gethostname()
    return address.startswith("127.") or address in local_addresses()


def launcher_address(hosts: Iterable[str], interface: str | None = None) -> str:
    """Return the address at which `hosts` can reach this host. It is loopback if all are local."""
    if interface is None:
        remote = next((host for host in hosts if not is_this_host(host)), None)
        return address_toward(remote) if remote else LOOPBACK
    addresses = local_addresses()
    if interface not in addresses.values():
        raise InputError(
            f"--network-interface: '{interface}' has no IPv4 address on this host. Choose from: "
            f"{', '.join(dict.fromkeys(addresses.values()))}."
        )
    return next(address for address, name in addresses.items() if name == interface)
