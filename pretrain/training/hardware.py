"""Where and in what precision a worker computes."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch

from pretrain import __version__
from pretrain.config.schema import ExecutionConfig
from pretrain.distributed.cores import usable_core_count
from pretrain.distributed.group import Group
from pretrain.errors import PretrainError, SettingError
from pretrain.fast.allocator import keep_freed_memory

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    threads: int

    def autocast(self) -> AbstractContextManager[object]:
        dtype = _AUTOCAST_TYPES.get(self.precision)
        return torch.autocast(self.device.type, dtype=dtype, enabled=dtype is not None)

    def seed_dropout(self, seed: int) -> None:
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)


def uses_gpus(execution: ExecutionConfig, local_worker_count: int) -> bool:
    gpu_count = 0 if execution.device == "cpu" else torch.cuda.device_count()
    if (gpu_count or execution.device == "cuda") and gpu_count < local_worker_count:
        raise SettingError(
            "execution.device",
            f"each worker needs a GPU, and this host has {gpu_count} for {local_worker_count}. "
            "Use fewer workers here, or set it to cpu.",
        )
    return gpu_count > 0


def claim_hardware(execution: ExecutionConfig, group: Group) -> Hardware:
    device = torch.device("cpu")
    if uses_gpus(execution, group.local_size):
        if group.size > 1 and not (getattr(group, "has_nccl", True) or execution.gpus_without_nccl):
            raise SettingError(
                "execution.gpus_without_nccl",
                "this Horovod has no NCCL, so every gradient would pass through host memory. Run: "
                "pretrain install-horovod --nccl. To accept the slowness, set this to true.",
            )
        device = torch.device("cuda", group.local_rank)
        torch.cuda.set_device(device)
        torch.backends.cuda.matmul.allow_tf32 = execution.tf32
        if execution.bitwise:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
    else:
        keep_freed_memory()
    threads = execution.threads
    if threads == "auto":
        # The thread count changes rounding, so in bitwise mode it must not follow the workers.
        threads = 1 if execution.bitwise else max(1, usable_core_count() // group.local_size)
    torch.set_num_threads(threads)
    return Hardware(device, execution.precision, threads)


def describe_arithmetic(execution: ExecutionConfig, hardware: Hardware) -> dict[str, str]:
    """What the bits of a bitwise run depend on, besides the settings that define what it learns."""
    cpu_names = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cpu = f"{next(iter(cpu_names), platform.machine())}, {torch.backends.cpu.get_cpu_capability()}"
    is_gpu = hardware.device.type == "cuda"
    return {
        "execution.micro_batch_size": str(execution.micro_batch_size),
        "execution.precision": execution.precision,
        "execution.tf32": str(execution.tf32).lower(),
        "execution.vocabulary_chunk_size": str(execution.vocabulary_chunk_size or "null"),
        "execution.threads": str(hardware.threads),
        "CPU": cpu,
        "GPU": torch.cuda.get_device_name(hardware.device) if is_gpu else "none",
        **{package: version(package) for package in ("torch", "transformers", "numpy")},
        "horovod-pretrain": __version__,
    }


@contextmanager
def explaining_out_of_memory(execution: ExecutionConfig) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # On the CPU torch raises a plain RuntimeError.
        is_known_type = isinstance(error, (torch.OutOfMemoryError, MemoryError))
        if not (is_known_type or "allocate memory" in str(error) or "bad_alloc" in str(error)):
            raise
        size = execution.micro_batch_size
        remedy = (
            f"Lower execution.micro_batch_size from {size}; the batch of a step stays the same."
        )
        if size == 1:
            remedy = (
                "execution.micro_batch_size is 1, so set execution.activation_checkpointing, or "
                "lower data.max_length or the model's size."
            )
        raise PretrainError(f"out of memory. {remedy}") from error
