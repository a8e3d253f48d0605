"""A few real steps that write nothing, and estimates of the whole run's time, memory and disk."""

import json
import logging
import math
import resource
import shutil
import statistics
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from pretrain.callbacks.overview import describe_run, stage_summaries, stage_table
from pretrain.callbacks.selection import best_criterion, stopping_criterion
from pretrain.checkpoint.store import is_due
from pretrain.config.schema import Config, ExecutionConfig
from pretrain.distributed.group import Group
from pretrain.errors import PretrainError
from pretrain.objectives.distillation.base import Distillation
from pretrain.optim.registry import optimizer_tensors
from pretrain.training.hardware import explaining_out_of_memory, idle_warning, is_out_of_memory
from pretrain.training.micro_batch_size import suggest_micro_batch_size
from pretrain.training.plan import plan_run
from pretrain.training.stage import StepPlan
from pretrain.training.trainer import StepReport, Trainer

log = logging.getLogger(__name__)

TIMED_STEPS = 3
_TITLES = {
    "step_seconds": "s a step",
    "micro_batch_size": "micro-batch",
    "suggested_micro_batch_size": "should fit",
}


def dry_run(config: Config, group: Group, as_json: bool = False) -> None:
    # Steps in which all weights train take the most time and memory, so those are measured.
    config = config.with_values({"train.embeddings_only_steps": 0})
    plan = plan_run(config)
    with (
        explaining_out_of_memory(plan.config.execution),
        closing(Trainer(plan, group, prefetch=False)) as trainer,
    ):
        best_criterion(trainer)  # These refuse a metric that the run would not have.
        stopping_criterion(trainer)
        if group.rank == 0:
            describe_run(trainer)
        trials = [_try_stage(trainer, steps) for _, steps in trainer.plan.timeline.spans()]
        local = [_peak_memory(trainer.hardware.device), [trial["suggested"] for trial in trials]]
    memories, sizes = zip(*group.gather_values("memory", local), strict=True)
    if group.rank:
        return
    for trial, suggestions in zip(trials, zip(*sizes, strict=True), strict=True):
        trial["suggested"] = min(suggestions)
    results = _estimates(trainer, trials, max(memories))
    if as_json:
        print(json.dumps(results), flush=True)
    else:
        _report(trainer, results)
    if results["disk_bytes"] > results["free_disk_bytes"]:
        log.warning("The disk is too small. Keep fewer checkpoints, or choose another output_dir.")


def _try_stage(trainer: Trainer, steps: range) -> dict[str, Any]:
    """Time a stage where its batch is largest, and find the micro-batch size that would fit."""
    ends = (trainer.plan.step(steps[0]), trainer.plan.step(steps[-1]))
    step = max(ends, key=lambda step: list(step.settings.values()))
    is_alone = trainer.group.size == 1 or trainer.group.is_simulated
    try:
        times = _time_steps(trainer, step)
    except Exception as error:
        # Other workers would be left waiting while this one tried smaller sizes.
        if not (is_out_of_memory(error) and is_alone):
            raise
        times = None
    # This is outside the handler, because the exception holds on to the failed step's tensors.
    size = suggest_micro_batch_size(trainer, step.number)
    if times:
        return times | {"step": step, "steps": steps, "suggested": size or 1}
    configured = step.sampler.micro_batch_size
    if size is None or size >= configured:
        raise MemoryError
    where = f" in the phase from step {steps[0]}" if len(trainer.plan.timeline.stages) > 1 else ""
    raise PretrainError(
        f"out of memory. Lower execution.micro_batch_size{where} from {configured} to {size}, "
        "which should fit. The batch of a step stays the same."
    )


def _time_steps(trainer: Trainer, step: StepPlan) -> dict[str, Any]:
    """Without prefetching, the host's time and the device's can be measured separately."""
    timed: list[tuple[StepReport, float]] = []
    # If the settings change in the course of the run, the steps after this one may be unlike it.
    stride = 0 if _has_changes(trainer) else 1
    student = trainer.objective if isinstance(trainer.objective, Distillation) else None
    for count in range(1 + TIMED_STEPS):
        if student and count == 1:
            student.teacher_seconds = 0.0
        trainer.step = step.number + stride * count - 1
        report = trainer.take_step()
        if not report.is_finite:
            raise PretrainError(f"step {trainer.step} is not finite. Lower optimizer.lr.")
        if report.gpu_timing:
            torch.cuda.synchronize()
        timed.append((report, time.perf_counter() - report.started_at))
    del timed[0]  # The first step also allocates memory and compiles.
    gpu_timings = [report.gpu_timing for report, _ in timed if report.gpu_timing]
    if gpu_timings and (warning := idle_warning(gpu_timings, trainer.plan.config.execution)):
        log.warning(warning)
    return {
        "host": statistics.median(report.data_wait_seconds for report, _ in timed),
        "teacher": ((student and student.teacher_seconds) or 0) / TIMED_STEPS,
        "device": statistics.median(total - report.data_wait_seconds for report, total in timed),
    }


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _stage_estimates(trainer: Trainer, trial: dict[str, Any]) -> dict[str, Any]:
    step, steps, seconds = trial["step"], trial["steps"], (trial["host"], trial["device"])
    overlaps = trainer.hardware.device.type == "cuda" and trainer.objective.prefetches_batches
    step_seconds = max(seconds) if overlaps else sum(seconds)
    # During a ramp, a step's time is taken to follow its batch size.
    row_count = step.stage.rows_until(steps.stop)
    total = row_count / step.batch_size * step_seconds
    if isinstance(trainer.objective, Distillation) and trainer.objective.stored_bytes():
        repeated_rows = max(0, row_count - len(step.examples))  # The teacher reads each only once.
        total -= repeated_rows / step.batch_size * min(trial["teacher"], step_seconds)
    return {
        "host_seconds": trial["host"],
        "device_seconds": trial["device"],
        "step_seconds": step_seconds,
        "micro_batch_size": step.sampler.micro_batch_size,
        "suggested_micro_batch_size": trial["suggested"],
        "hours": total / 3600,
    }


def _estimates(trainer: Trainer, trials: list[dict[str, Any]], memory: int) -> dict[str, Any]:
    """The times of a step and the micro-batch sizes at the top are those of the first stage."""
    plan, objective, networks = trainer.plan, trainer.objective, trainer.objective.networks()
    in_modules = [p for module in objective.export_modules().values() for p in module.parameters()]
    export = _bytes(p for network in networks.values() for p in network.parameters())
    export += _bytes(in_modules)
    checkpoint = export + _bytes(optimizer_tensors(trainer.optimizer, objective).values())
    checkpoint += export if plan.config.optimizer.averaging else 0
    kept = most_checkpoints(
        plan.config.execution, plan.step_count, [t["steps"][-1] for t in trials[:-1]]
    )
    # Each checkpoint may need a pinned one, beside the pinned best model and its export.
    exports = 1 + (kept + 2 if best_criterion(trainer) else 0)
    output_dir = Path(plan.config.output_dir)
    existing = next(path for path in (output_dir, *output_dir.parents) if path.exists())
    timed = [_stage_estimates(trainer, trial) for trial in trials]
    return {
        "workers": trainer.group.size,
        "is_simulated": trainer.group.is_simulated,
        "device": trainer.hardware.device.type,
        "precision": trainer.hardware.precision,
        "parameters": sum(p.numel() for p in objective.parameters()),
        "exported_parameters": networks[""].num_parameters() + sum(p.numel() for p in in_modules),
        **timed[0],
        **_teacher_estimates(trainer, trials[0]),
        "peak_memory_bytes": memory,
        "epochs": plan.epochs_after(plan.step_count),
        "hours": sum(stage["hours"] for stage in timed),
        "phases": [a | b for a, b in zip(stage_summaries(plan), timed, strict=True)],
        "checkpoints": kept,
        "checkpoint_bytes": checkpoint,
        "disk_bytes": kept * checkpoint + exports * export,
        "free_disk_bytes": shutil.disk_usage(existing).free,
    }


def _teacher_estimates(trainer: Trainer, trial: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(student := trainer.objective, Distillation):
        return {}
    return {
        "teacher_parameters": sum(p.numel() for p in student.teacher.parameters()),
        "teacher_bytes": _bytes(student.teacher.parameters()),
        "teacher_seconds": trial["teacher"],
        "teacher_cache_bytes": student.stored_bytes() * len(trial["step"].examples),
    }


def _report(trainer: Trainer, results: dict[str, Any]) -> None:
    config, kept = trainer.plan.config, results["checkpoints"]
    left_out = "communicating, evaluating" if results["is_simulated"] else "evaluating"
    changes = "the loss" if config.train.loss_normalization == "local" else "dropout's draws"
    lines = {
        "parameters": f"{results['parameters']:,}, of which "
        f"{results['exported_parameters']:,} in the exported model",
        "host time": f"{results['host_seconds']:.3g} s a step, to build worker 0's batches",
        "device time": f"{results['device_seconds']:.3g} s a step, to train on them",
        "peak memory": f"{_size(results['peak_memory_bytes'])} per worker ({results['device']})",
        "micro-batch": f"{results['micro_batch_size']} rows now. "
        f"execution.micro_batch_size={results['suggested_micro_batch_size']} should fit, with the "
        f"fewest passes. Another size changes {changes}.",
        "epochs": f"{results['epochs']:,.2f}",
        "hours": f"{results['hours']:,.2f} at {results['step_seconds']:.3g} s a step, without "
        f"{left_out} and saving",
        "disk": f"{_size(results['disk_bytes'])} for {kept} checkpoint{'s' * (kept > 1)} of "
        f"{_size(results['checkpoint_bytes'])} and the export; "
        f"{_size(results['free_disk_bytes'])} is free",
    }
    if "teacher_seconds" in results:
        lines["teacher"] = (
            f"{results['teacher_parameters']:,} parameters. It takes "
            f"{_size(results['teacher_bytes'])} of the memory above for its weights, and "
            f"{results['teacher_seconds']:.3g} s of each step"
        )
        if cached := results["teacher_cache_bytes"]:
            lines["teacher"] += (
                f" in the first epoch. The cache keeps {_size(cached)} of its results"
            )
    if len(stages := results["phases"]) > 1:
        lines |= {
            "micro-batch": "The table has each phase's size, and the largest that should fit. "
            f"Another size changes {changes}.",
            "hours": f"{results['hours']:,.2f}, without {left_out} and saving",
        }
        del lines["host time"], lines["device time"]
    whose = f", as worker 0 of {results['workers']}" if results["is_simulated"] else ""
    log.info(
        "\nDry run of %d steps%s. Nothing was written to %s.",
        len(stages) * (1 + TIMED_STEPS),
        whose,
        config.output_dir,
    )
    for name, text in lines.items():
        log.info("  %-13s%s", name, text)
    if _has_changes(trainer):
        hidden = ("host_seconds", "device_seconds")
        rows = [{key: v for key, v in stage.items() if key not in hidden} for stage in stages]
        log.info("\n%s", stage_table(rows, _TITLES))


def _has_changes(trainer: Trainer) -> bool:
    return len(trainer.plan.timeline.stages) > 1 or bool(trainer.plan.timeline.varying)


def most_checkpoints(
    execution: ExecutionConfig, step_count: int, stage_ends: Sequence[int] = ()
) -> int:
    """The most that are on disk at once. A new one is written before the oldest is removed."""
    every, permanent = execution.checkpoint_every or 0, execution.keep_checkpoints_every or 0

    def count(interval: int) -> int:
        return step_count // interval if interval else 0

    ends = [end for end in stage_ends if not is_due(end, permanent or None)]
    kept = count(permanent) + len(ends)
    # These are the periodic checkpoints that are not kept for good, and the last one.
    others = count(every) - count(math.lcm(every, permanent))
    others -= sum(is_due(end, every or None) for end in ends)
    others += not (is_due(step_count, every or None) or is_due(step_count, permanent or None))
    return kept + min(others, (execution.keep_last_checkpoints or others) + 1)


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _size(byte_count: int) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:,.1f} MB"
