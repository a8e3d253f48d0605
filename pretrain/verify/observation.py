"""Recording what a step of the trainer, or of the reference, did."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pretrain.training.trainer import StepReport, Trainer

Tensors = dict[str, Tensor]


SMALLEST_LOSS = 0.1  # A smaller loss is a difference of larger numbers, and has their rounding.


class Rounding(NamedTuple):
    """The relative errors that the run's precision alone causes."""

    loss: float = 0.0
    gradient: float = 0.0

    def widened(self, other: Rounding) -> Rounding:
        pairs = zip(self, other, strict=True)
        return Rounding(*(max(old, new) if math.isfinite(new) else old for old, new in pairs))


@dataclass
class Observation:
    scalars: dict[str, float] = field(default_factory=dict)  # Named as in metrics.jsonl.
    gradient: Tensors = field(default_factory=dict)  # The mean gradient, before clipping.
    update: Tensors = field(default_factory=dict)
    weights: Tensors = field(default_factory=dict)  # The weights after the step.
    rounding: Rounding = field(default_factory=Rounding)
    buffers: Tensors = field(default_factory=dict)  # The reference leaves these out.


def copy_weights(module: torch.nn.Module) -> Tensors:
    return {name: p.detach().to("cpu", copy=True) for name, p in module.named_parameters()}


def load_weights(module: torch.nn.Module, weights: Tensors) -> None:
    for name, parameter in module.named_parameters():
        parameter.data.copy_(weights[name])


def copy_gradients(module: torch.nn.Module, divisor: float = 1) -> Tensors:
    return {
        name: (torch.zeros_like(p) if p.grad is None else p.grad / divisor).cpu()
        for name, p in module.named_parameters()
    }


def micro_batch_count(trainer: Trainer) -> int:
    """Of the step that the trainer is taking, or will take next."""
    return trainer.plan.step(trainer.step + 1).micro_batch_count


def weights_after(module: torch.nn.Module, update: Tensors, apply: Callable[[], object]) -> Tensors:
    for name, parameter in module.named_parameters():
        if parameter.grad is not None:
            parameter.grad.copy_(update[name])
    apply()
    return copy_weights(module)


def trial_weights(
    module: torch.nn.Module, weights: Tensors, update: Tensors, apply: Callable[[], object]
) -> Tensors:
    """The weights after one optimizer step from made-up weights and a made-up gradient."""
    load_weights(module, weights)
    for name, parameter in module.named_parameters():
        parameter.grad = update[name].to(parameter, copy=True) if name in update else None
    apply()
    return copy_weights(module)


def copy_buffers(module: torch.nn.Module) -> Tensors:
    return {name: b.detach().to("cpu", copy=True).to_dense() for name, b in module.named_buffers()}


def trained_dtype(weights: Tensors) -> torch.dtype:
    """A frozen parameter may hold integers."""
    return next(tensor.dtype for tensor in weights.values() if tensor.is_floating_point())


class StepObserver:
    """Watches the trainer's steps from now on. Only worker 0 keeps the tensors."""

    def __init__(self, trainer: Trainer) -> None:
        self._module, self._keeps_tensors = trainer.objective, trainer.group.rank == 0
        self._gradient: Tensors = {}
        self._trainer = trainer
        trainer.update.after_reduce = self._keep_gradient if self._keeps_tensors else None

    def _keep_gradient(self) -> None:
        trainer, is_bitwise = self._trainer, self._trainer.plan.config.execution.bitwise
        k = micro_batch_count(trainer) if is_bitwise else trainer.group.size
        self._gradient = copy_gradients(self._module, k)

    def observe(self, report: StepReport) -> Observation:
        """What the step that has just been taken did."""
        metrics = report.metrics()
        names = [name for name in metrics if name.partition("/")[0] in ("loss", "grad_norm")]
        scalars = {name: metrics[name] for name in names}
        if not self._keeps_tensors:
            return Observation(scalars)
        module = self._module
        return Observation(scalars, self._gradient, copy_gradients(module), copy_weights(module))


class SampleWatcher:
    """Collects the tokens that the trainer sampled, by row of the global batch."""

    def __init__(self, trainer: Trainer) -> None:
        self.group = trainer.group
        self.rows: dict[int, list[int]] = {}
        trainer.after_forward = self._note

    def _note(self, micro_batch: Any, outcome: Any) -> None:
        if "corrupted_ids" in outcome.outputs:
            sampled = outcome.outputs["corrupted_ids"].tolist()
            self.rows.update(zip(micro_batch.rows.tolist(), sampled, strict=True))

    def gather(self) -> dict[int, list[int]]:
        by_rank = self.group.gather_values("samples", list(self.rows.items()))
        self.rows.clear()
        return {row: tokens for pairs in by_rank for row, tokens in pairs}


def gaps(actual: Tensors, expected: Tensors, factor: float = 1.0) -> dict[str, float]:
    """For each tensor, the norm of `actual - factor * expected`."""
    return {
        n: (actual[n].double() - factor * t.double()).norm().item() for n, t in expected.items()
    }


def norm(tensors: Tensors) -> float:
    return math.hypot(*(tensor.double().norm().item() for tensor in tensors.values()))
