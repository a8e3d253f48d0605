"""Noticing that a GPU is waiting for its host, without making the host wait for the GPU."""

import statistics
import time
from typing import NamedTuple

import torch

from pretrain.config.schema import ExecutionConfig

MAX_DATA_WAIT_SHARE = 0.05
# A GPU that the host keeps busy still has a queue of kernels when the last one is launched.
MIN_QUEUE_SECONDS = 0.005
MIN_QUEUE_SHARE = 0.1


class GpuTiming(NamedTuple):
    data_seconds: float  # How long the host waited for the batch.
    launch_seconds: float  # How long the host took to launch the forward and backward passes.
    device_seconds: float  # From the same start until the GPU had finished them.


class GpuTimer:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._started = self._launched = self._data_seconds = 0.0

    def start(self, data_seconds: float) -> None:
        self._start.record(self._stream)
        self._started, self._data_seconds = time.perf_counter(), data_seconds

    def note_launched(self) -> None:
        self._end.record(self._stream)
        self._launched = time.perf_counter()

    def read(self) -> GpuTiming:
        """Call this only after the step has read its gradient norm back from the GPU."""
        device_seconds = self._start.elapsed_time(self._end) / 1000
        return GpuTiming(self._data_seconds, self._launched - self._started, device_seconds)


def idle_warning(timings: list[GpuTiming], execution: ExecutionConfig) -> str | None:
    data, launch, device = map(statistics.median, zip(*timings, strict=True))
    if (share := data / (data + max(launch, device))) > MAX_DATA_WAIT_SHARE:
        more = 2 * (1 if execution.prefetch_processes is None else execution.prefetch_processes)
        return (
            f"The GPU waits for batches {share:.0%} of the time. Set "
            f"execution.prefetch_processes={max(1, more)}, and keep data.cache_dir on a fast disk. "
            "A custom objective also needs prefetches_batches = True."
        )
    if device - launch < min(MIN_QUEUE_SECONDS, MIN_QUEUE_SHARE * device):
        can_compile = not (execution.compile or execution.bitwise)
        return (
            "The GPU waits for the host, because it runs kernels faster than they are launched. "
            f"Raise execution.micro_batch_size from {execution.micro_batch_size}"
            f"{', or set execution.compile=true' * can_compile}. --dry-run suggests a size."
        )
    return None
