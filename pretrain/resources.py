"""The cores that this process may use, and how its garbage collector and malloc are tuned."""

import atexit
import ctypes
import gc
import math
import os
import platform
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
_USUAL = gc.get_threshold()
_RARELY = (2_000_000, *_USUAL[1:])


def usable_core_count(cgroup_root: Path = CGROUP_ROOT) -> int:
    """Return the size of the affinity mask, or the container's CPU quota if that is lower."""
    cores = len(os.sched_getaffinity(0))
    return min(cores, cpu_quota(cgroup_root) or cores)


def cpu_quota(cgroup_root: Path = CGROUP_ROOT) -> int | None:
    """Return how many cores the processes of this container may keep busy together, if limited."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((cgroup_root / n).read_text() for n in names).split())
        except (OSError, ValueError):  # This is the other cgroup version, or the quota is "max".
            continue
        if quota > 0:
            return math.ceil(quota / period)
    return None


def collect_rarely() -> None:
    """Speed up start and exit. Do not call this when we are used as a library.

    Garbage collection is a third of the time that importing torch and transformers takes.
    """
    gc.set_threshold(*_RARELY)
    atexit.register(gc.freeze)


def collect_as_usual() -> None:
    """Call this before a model is built, because garbage may hold large tensors from then on."""
    if gc.get_threshold() == _RARELY:
        gc.freeze()  # No collection needs to look at what the imports have made.
        gc.set_threshold(*_USUAL)


def keep_freed_memory() -> None:
    """Stop malloc from returning freed memory to the system, unless the user has tuned it.

    By default glibc unmaps each large block when it is freed. A step frees and allocates the same
    gigabyte repeatedly, and would take a page fault for every 4 kB of it.
    """
    is_tuned = any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
