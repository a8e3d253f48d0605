"""Estimating the largest micro-batch that fits a worker's device."""

import gc
import math
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pretrain.data.examples.base import pad_rows
from pretrain.training.batches import MicroBatch
from pretrain.training.hardware import is_out_of_memory
from pretrain.training.stage import StepPlan
from pretrain.training.trainer import Trainer

# The rest is left for fragmentation and, on a GPU, for NCCL's buffers.
USABLE_FRACTION = {"cuda": 0.85, "cpu": 0.5}
MAX_TRIAL_ROWS_ON_CPU = 8  # On a CPU, running out of memory ends the process.


def suggest_micro_batch_size(trainer: Trainer, step_number: int = 1) -> int | None:
    """The size for the rows and the batch of this step. Returns None if not even one row fits."""
    step, device = trainer.plan.step(step_number), trainer.hardware.device
    size = min(step.sampler.micro_batch_size, step.batch_size)
    size = min(size, MAX_TRIAL_ROWS_ON_CPU) if device.type == "cpu" else size
    limit = step.batch_size
    while (peak := _try_rows(trainer, step, size)) is None:
        if size == 1:
            return None
        limit = size = size // 2
    # The peak includes some memory that does not grow with the rows, so this errs on the low side.
    largest = max(1, min(limit, int(spare_bytes(trainer) / (peak / size))))
    return even_size(step.batch_size, trainer.group.size, largest)


def even_size(batch_size: int, worker_count: int, largest: int) -> int:
    """The largest size, up to `largest`, that cuts a worker's rows into equal micro-batches."""
    row_count = math.ceil(batch_size / worker_count)
    return math.ceil(row_count / math.ceil(row_count / largest))


def _try_rows(trainer: Trainer, step: StepPlan, row_count: int) -> int | None:
    """The peak memory that a forward and backward pass on rows of full length adds."""
    objective, rows = trainer.objective, step.rows(step.draws(range(row_count)))
    rows = pad_rows(rows, step.max_length, objective.vocabulary.pad_id, True)
    batch = replace(objective.make_batch(rows), scheduled=step.scheduled)
    micro_batch = MicroBatch(batch, 0, 0, torch.arange(row_count).numpy())

    def run() -> None:
        losses = trainer.summed_losses(micro_batch).values()
        torch.autograd.backward([loss for loss in losses if loss.requires_grad])

    gc.collect()  # This frees the tensors that a failed attempt has left.
    trainer.update.gradients.begin(1)
    try:
        return _peak_bytes(run, trainer.hardware.device)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return None


def _peak_bytes(run: Callable[[], None], device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    # torch keeps no such figure for the CPU.
    counter = _AllocationCounter()
    with torch.compiler.set_stance("force_eager"), counter:
        run()
    return counter.peak


class _AllocationCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for storage in _storages(result) - _storages((args, kwargs)):
            self._count(storage.nbytes())
            weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, change: int) -> None:
        self.live += change
        self.peak = max(self.peak, self.live)


def _storages(values: Any) -> set[torch.UntypedStorage]:
    tensors = (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))
    return {tensor.untyped_storage() for tensor in tensors if not tensor.is_sparse}


def spare_bytes(trainer: Trainer) -> float:
    device, workers = trainer.hardware.device, trainer.group.local_size
    # Before the first step, the optimizer has not yet allocated its two moments.
    to_come = 0 if trainer.optimizer.state else 2 * trainer.update.gradients.flat.nbytes
    if device.type == "cuda":
        # Under `srun --gpus-per-task=1`, a worker sees only one GPU, but has it to itself.
        is_shared = trainer.group.shares_gpus
        sharers = math.ceil(workers / torch.cuda.device_count()) if is_shared else 1
        total = torch.cuda.mem_get_info(device)[0] / sharers
        total += torch.cuda.memory_reserved(device)
        return USABLE_FRACTION["cuda"] * total - torch.cuda.memory_allocated(device) - to_come
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # There is no container, or it has no limit.
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return USABLE_FRACTION["cpu"] * available / workers - to_come
