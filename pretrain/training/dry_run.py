"""A few real steps that write nothing, and what they foretell of the whole run."""

from __future__ import annotations

import logging
import resource
import shutil
import statistics
import time
from collections.abc import Iterable
from pathlib import Path

import torch

from pretrain.config.schema import Config, ExecutionConfig
from pretrain.distributed.group import Group
from pretrain.errors import PretrainError
from pretrain.training import reports
from pretrain.training.hardware import explaining_out_of_memory
from pretrain.training.optimizers import optimizer_tensors
from pretrain.training.preparation import plan_run
from pretrain.training.trainer import Trainer

log = logging.getLogger(__name__)

TIMED_STEPS = 3


def dry_run(config: Config, group: Group) -> None:
    with explaining_out_of_memory(config.execution):
        trainer = Trainer(plan_run(config), group)
        if group.rank == 0:
            reports.opening(trainer)
        seconds = []
        for _ in range(1 + TIMED_STEPS):  # The first also allocates, and is left out.
            started = time.perf_counter()
            if not trainer.take_step().is_finite:
                raise PretrainError(f"step {trainer.step} is not finite. Lower optimizer.lr.")
            seconds.append(time.perf_counter() - started)
    memory = max(group.gather_values("memory", _peak_memory(trainer.hardware.device)))
    if group.rank == 0:
        _report(trainer, statistics.median(seconds[1:]), memory)


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _report(trainer: Trainer, seconds_per_step: float, memory: int) -> None:
    plan, objective = trainer.plan, trainer.objective
    networks = objective.networks()
    export = _bytes(p for network in networks.values() for p in network.parameters())
    checkpoint = export + _bytes(optimizer_tensors(trainer.optimizer, objective).values())
    kept = most_checkpoints(plan.config.execution, plan.step_count)
    output_dir = Path(plan.config.output_dir)
    free = shutil.disk_usage(next(p for p in (output_dir, *output_dir.parents) if p.exists())).free
    needed = kept * checkpoint + export
    figures = {
        "parameters": f"{sum(p.numel() for p in objective.parameters()):,}, of which "
        f"{networks[''].num_parameters():,} in the exported model",
        "peak memory": f"{_size(memory)} per worker ({trainer.hardware.device.type})",
        "epochs": f"{plan.epochs_after(plan.step_count):,.2f}",
        "hours": f"{plan.step_count * seconds_per_step / 3600:,.2f} at {seconds_per_step:.3g} s a "
        "step, without evaluating and saving",
        "disk": f"{_size(needed)} for {kept} checkpoint{'s' * (kept > 1)} of "
        f"{_size(checkpoint)} and the export; "
        f"{_size(free)} is free",
    }
    log.info("\nDry run of %d steps. Nothing was written to %s.", trainer.step, output_dir)
    for name, value in figures.items():
        log.info("  %-13s%s", name, value)
    if needed > free:
        log.warning("The disk is too small. Keep fewer checkpoints, or choose another output_dir.")


def most_checkpoints(execution: ExecutionConfig, step_count: int) -> int:
    """On disk at one time. A new one is written before the oldest is removed."""
    intervals = filter(None, (execution.checkpoint_every, execution.keep_checkpoints_every))
    written = {step_count, *(s for n in intervals for s in range(n, step_count + 1, n))}
    if execution.keep_last_checkpoints is None:
        return len(written)
    every = execution.keep_checkpoints_every
    milestones = set(range(every, step_count + 1, every)) if every else set()
    return len(milestones.union(sorted(written)[-execution.keep_last_checkpoints - 1 :]))


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _size(byte_count: int) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:,.1f} MB"
