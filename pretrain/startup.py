"""Tunes the garbage collector and malloc as a process starts. Both affect the whole process."""

import atexit
import ctypes
import gc
import os
import platform

M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
_USUAL = gc.get_threshold()
_RARELY = (100_000, *_USUAL[1:])


def collect_rarely() -> None:
    """Speed up start and exit. Do not call this when we are used as a library.

    Garbage collection is a third of the time that importing torch and transformers takes.
    """
    gc.set_threshold(*_RARELY)
    atexit.register(gc.freeze)


def collect_as_usual() -> None:
    """Call this before the first step, because garbage may hold large tensors from then on."""
    if gc.get_threshold() == _RARELY:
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
