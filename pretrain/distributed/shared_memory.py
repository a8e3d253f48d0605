"""A buffer that CPU workers on one host sum through shared memory, instead of through sockets."""

import mmap
import os
import weakref
from functools import cached_property

import torch
from torch import Tensor

from pretrain.distributed.group import Group

MIN_BYTES = 1 << 24  # Below this size, the two extra round trips cost about as much as they save.
CHUNK_ENTRIES = 1 << 16  # A chunk stays in the CPU cache between being summed and being copied.


class SumBuffer:
    """A flat tensor of zeros that can be summed over the workers, in place."""

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device, group: Group) -> None:
        self.group = group
        is_large = size * dtype.itemsize >= MIN_BYTES
        # This is the same on all workers, so either all of them exchange addresses or none does.
        self._tries_sharing = group.size > 1 and device.type == "cpu" and is_large
        self._address: list[str] | None = None
        if not (self._tries_sharing and group.size == group.local_size):
            self.tensor = torch.zeros(size, dtype=dtype, device=device)
            return
        # A memfd has no path, so /dev/shm does not limit it, and a kill cannot leave it behind.
        name = f"pretrain-{os.urandom(8).hex()}"
        descriptor = os.memfd_create(name)
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, size * dtype.itemsize)
        self._address = [f"/proc/{os.getpid()}/fd/{descriptor}", name]
        self.tensor = torch.frombuffer(mmap.mmap(descriptor, 0), dtype=dtype)

    def sum_in_place(self, name: str) -> None:
        if not (self._tries_sharing and self._others):
            self.group.sum_in_place({name: self.tensor})
            return
        # Each worker sums one slice, and writes the result into every buffer.
        size, rank, count = len(self.tensor), self.group.rank, self.group.size
        start, end = size * rank // count, size * (rank + 1) // count
        slices = [buffer[start:end].split(CHUNK_ENTRIES) for buffer in (self.tensor, *self._others)]
        self._barrier(f"{name} ready")
        for local, *others in zip(*slices, strict=True):
            for other in others:
                local += other
            for other in others:
                other.copy_(local)
        self._barrier(f"{name} summed")

    @cached_property
    def _others(self) -> list[Tensor]:
        """The other workers' buffers, or an empty list if any worker cannot open them all."""
        addresses = self.group.gather_values("shared buffers", self._address)
        if not all(addresses):
            return []
        del addresses[self.group.rank]
        try:
            buffers = [self._open(link, name) for link, name in addresses]
        except OSError:  # This happens between containers, which have separate process ids.
            buffers = []
        return buffers if all(self.group.gather_values("buffers opened", bool(buffers))) else []

    def _open(self, link: str, name: str) -> Tensor:
        if name not in os.readlink(link):
            raise FileNotFoundError(link)
        with open(link, "r+b") as file:
            return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=self.tensor.dtype)

    def _barrier(self, name: str) -> None:
        self.group.sum_in_place({name: torch.zeros(1)})
