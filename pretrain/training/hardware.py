"""Where and in what precision a worker computes, and whether its GPU is kept busy."""

import logging
import os
import platform
import re
import shutil
import socket
import statistics
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

from pretrain import __version__
from pretrain.config.schema import ExecutionConfig
from pretrain.distributed import slurm
from pretrain.distributed.group import Group
from pretrain.errors import PretrainError, SettingError
from pretrain.models import linear
from pretrain.models.compiling import is_too_many_graphs
from pretrain.resources import cpu_quota, keep_freed_memory, usable_core_count
from pretrain.training.defaults import has_gpus

log = logging.getLogger(__name__)

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

# NVIDIA's dense TFLOP/s in 16 bits, TF32 and fp32. The first key that is in a GPU's name counts.
_GPU_PEAKS = {
    "H100 PCIe": (756, 378, 51),
    "H100 NVL": (835, 417, 60),
    "H200 NVL": (835, 417, 60),
    "H100": (989, 494, 67),
    "H200": (989, 494, 67),
    "A100": (312, 156, 19.5),
    "L40S": (362, 183, 91.6),
    "V100": (125, 15.7, 15.7),
    "Tesla T4": (65, 8.1, 8.1),
}
MAX_DATA_WAIT_SHARE = 0.05
# A GPU that the host keeps busy still has a queue of kernels when the last one is launched.
MIN_QUEUE_SECONDS = 0.005
MIN_QUEUE_SHARE = 0.1


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    threads: int
    compiles: bool = False

    def autocast(self) -> AbstractContextManager[object]:
        dtype = _AUTOCAST_TYPES.get(self.precision)
        return torch.autocast(self.device.type, dtype=dtype, enabled=dtype is not None)

    def seed_dropout(self, seed: int) -> None:
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        torch.default_generator.manual_seed(seed)  # Layer drop draws from it on any device.


def uses_gpus(execution: ExecutionConfig, local_worker_count: int) -> bool:
    """If there are more workers than GPUs, the workers share them."""
    if execution.device == "cuda" and not has_gpus(execution):
        raise SettingError(
            "execution.device",
            f"this host has no GPU for its {local_worker_count} worker(s). Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, or set it to cpu.",
        )
    return has_gpus(execution)


def claim_hardware(execution: ExecutionConfig, group: Group) -> Hardware:
    device = torch.device("cpu")
    if uses_gpus(execution, group.local_size):
        device = _claim_gpu(execution, group)
    elif not execution.vocabulary_chunk_size:
        keep_freed_memory()  # With vocabulary chunks, this would use more memory than they save.
    # Triton builds its launchers with the C compiler, and a CPU's kernels are C++.
    compiler = (
        os.environ.get("CC", "gcc") if device.type == "cuda" else os.environ.get("CXX", "g++")
    )
    if execution.compile is True and not shutil.which(compiler):
        raise SettingError(
            "execution.compile",
            f"a compiled run needs the compiler {compiler}, which this host lacks. Install it, or "
            "set this key to false.",
        )
    threads = execution.threads
    if threads == "auto":
        # The thread count changes rounding, so in bitwise mode it cannot depend on the workers.
        threads = 1 if execution.bitwise else _cores_for_this_worker(group)
    torch.set_num_threads(threads)
    precision: str = execution.precision
    if precision == "auto":
        precision = "bf16" if all(group.gather_values("bf16", has_bf16(device))) else "fp32"
    return Hardware(device, precision, threads, execution.compile is True)


def _cores_for_this_worker(group: Group) -> int:
    """Divide the cores among the workers that can run on them. Every worker must call this.

    srun and mpirun may already have bound each worker to its own cores, or to one socket.
    """
    host, local_cores = socket.gethostname(), os.sched_getaffinity(0)
    workers = group.gather_values("cores", [host, sorted(local_cores)])
    if slurm.task_count() == group.size and (cpus := slurm.cpus_per_task()):
        return min(cpus, usable_core_count())
    bound_elsewhere = sum(name == host and local_cores.isdisjoint(cores) for name, cores in workers)
    count = usable_core_count() // max(1, group.local_size - bound_elsewhere)
    if bound_elsewhere and (quota := cpu_quota()):  # All the workers here still share the quota.
        count = min(count, quota // group.local_size)
    return max(1, count)


def has_bf16(device: torch.device) -> bool:
    """Whether the device multiplies bf16 natively. Other CPUs emulate it, more slowly than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return any(map(torch.cpu.get_capabilities().get, ("amx_bf16", "avx512_bf16")))


def gpu_peak_flops(name: str, precision: str = "bf16", tf32: bool = False) -> float | None:
    column = {"bf16": 0, "fp16": 0, "fp32": 1 if tf32 else 2}.get(precision)
    peaks = next((peaks for part, peaks in _GPU_PEAKS.items() if part in name), None)
    return None if peaks is None or column is None else peaks[column] * 1e12


@cache
def measure_cpu_peak_flops(threads: int) -> float:
    """The fastest of a few large matrix multiplications, by the library that the run uses."""
    multiply = linear.onednn_linear if linear.onednn_is_faster() else torch.mm
    left, right, seconds = torch.ones(512 * threads, 1024), torch.ones(1024, 1024), []
    for _ in range(4):
        started = time.perf_counter()
        multiply(left, right)
        seconds.append(time.perf_counter() - started)
    return 2 * left.numel() * len(right) / min(seconds)


def peak_flops(execution: ExecutionConfig, hardware: Hardware) -> float | None:
    """The most operations that one worker can do in a second, or None if that is not known."""
    if execution.peak_tflops:
        return execution.peak_tflops * 1e12
    if hardware.device.type == "cpu":
        return measure_cpu_peak_flops(hardware.threads) if hardware.precision == "fp32" else None
    # This is the bf16 peak in any precision, so that the metric shows how much of the GPU is used.
    return gpu_peak_flops(torch.cuda.get_device_name(hardware.device))


def _claim_gpu(execution: ExecutionConfig, group: Group) -> torch.device:
    # Under `srun --gpus-per-task=1`, each worker sees one GPU, and all of them call it number 0.
    device = torch.device("cuda", group.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    local = [group.rank, str(torch.cuda.get_device_properties(device).uuid)]
    gpus = dict(group.gather_values("GPUs", local))
    distinct_count = len(set(gpus.values()))
    # Workers that share a GPU cannot use NCCL anyway.
    could_use_nccl = group.size > 1 and distinct_count == len(gpus)
    if could_use_nccl and not (group.has_nccl or execution.gpus_without_nccl):
        raise SettingError(
            "execution.gpus_without_nccl",
            "this Horovod has no NCCL, so every gradient would pass through host memory. Run: "
            "pretrain install-horovod --nccl. To accept the slowness, set this to true.",
        )
    if distinct_count < len(gpus) and not group.shares_gpus:
        group.shares_gpus = True
        log.warning(
            "%d workers share %d GPU(s), so their sums pass through host memory. That suits "
            "checks. For speed, start one worker for each GPU.",
            group.size,
            distinct_count,
        )
    torch.backends.cuda.matmul.allow_tf32 = execution.tf32
    if execution.bitwise:
        use_deterministic_kernels()
    return device


def use_deterministic_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    # That mode would also fill every new tensor with NaN, which costs a kernel each time.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def overlaps_allreduce(execution: ExecutionConfig, group: Group, device: torch.device) -> bool:
    """Every worker must call this, because all must agree on which allreduces they make."""
    if group.size == 1 or group.is_simulated:
        return False
    is_possible = group.has_async_sums and (device.type == "cpu" or group.uses_nccl)
    if execution.overlap_allreduce and not is_possible:
        log.warning("execution.overlap_allreduce is off: it needs Horovod, and NCCL for GPUs.")
    is_wanted = execution.overlap_allreduce
    if is_wanted is None:
        is_wanted = group.size > group.local_size and not execution.bitwise
    return all(group.gather_values("overlap", is_wanted and is_possible))


def describe_arithmetic(execution: ExecutionConfig, hardware: Hardware) -> dict[str, str]:
    """What the bits of a bitwise run depend on, besides the settings that define what it learns."""
    cpu_names = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cpu = f"{next(iter(cpu_names), platform.machine())}, {torch.backends.cpu.get_cpu_capability()}"
    is_gpu = hardware.device.type == "cuda"
    return {
        "execution.micro_batch_size": str(execution.micro_batch_size),
        "execution.precision": hardware.precision,
        "execution.compile": str(execution.compile).lower(),
        "execution.tf32": str(execution.tf32).lower(),
        "execution.vocabulary_chunk_size": str(execution.vocabulary_chunk_size or "null"),
        "execution.threads": str(hardware.threads),
        "CPU": cpu,
        "GPU": torch.cuda.get_device_name(hardware.device) if is_gpu else "none",
        **{package: version(package) for package in ("torch", "transformers", "numpy")},
        "horovod-pretrain": __version__,
    }


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    is_from_torch = isinstance(error, RuntimeError)  # This is what torch raises on a CPU.
    return is_from_torch and ("allocate memory" in str(error) or "bad_alloc" in str(error))


@contextmanager
def explaining_out_of_memory(execution: ExecutionConfig) -> Iterator[None]:
    """Turn running out of memory, or out of compiled graphs, into a message with a remedy."""
    try:
        yield
    except Exception as error:
        if is_too_many_graphs(error):
            raise PretrainError(
                "execution.compile: the model keeps being compiled again, and has reached the "
                "limit on graphs. Run with TORCH_LOGS=recompiles to see what changes between "
                "calls, or set it to false."
            ) from error
        if not is_out_of_memory(error):
            raise
        size = execution.micro_batch_size
        setting = (
            f"tokens from {execution.micro_batch_tokens}" if size == "auto" else f"size from {size}"
        )
        remedy = f"Lower execution.micro_batch_{setting}; the batch of a step stays the same."
        if size == 1:
            remedy = (
                "execution.micro_batch_size is 1, so set execution.activation_checkpointing, or "
                "lower data.max_length or the model's size."
            )
        raise PretrainError(f"out of memory. {remedy}") from error


class GpuTiming(NamedTuple):
    data_seconds: float  # How long the host waited for the batch.
    launch_seconds: float  # How long the host took to launch the forward and backward passes.
    device_seconds: float  # From the same start until the GPU had finished them.


class GpuTimer:
    """Notices that a GPU is waiting for its host, without making the host wait for the GPU."""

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
        return (
            "The GPU waits for the host, because it runs kernels faster than they are launched. "
            f"Raise execution.micro_batch_size from {execution.micro_batch_size}. --dry-run "
            "suggests a size."
        )
    return None
