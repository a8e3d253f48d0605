"""Recording what a step of the trainer, or of the reference, did."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pretrain.objectives.base import CoupledObjective
from pretrain.training.optimizers import build_optimizer
from pretrain.training.trainer import Trainer
from pretrain.verify import reference

Tensors = dict[str, Tensor]
_LOGITS_PER_CHUNK = 1 << 25


@dataclass
class Observation:
    scalars: dict[str, float] = field(default_factory=dict)  # Under their names in metrics.jsonl.
    gradient: Tensors = field(default_factory=dict)  # The mean, before the clip.
    update: Tensors = field(default_factory=dict)
    weights: Tensors = field(default_factory=dict)  # After the step.


def copy_weights(module: torch.nn.Module) -> Tensors:
    return {name: p.detach().to("cpu", copy=True) for name, p in module.named_parameters()}


def load_weights(module: torch.nn.Module, weights: Tensors) -> None:
    for name, parameter in module.named_parameters():
        parameter.data.copy_(weights[name])


def _copy_gradients(module: torch.nn.Module, divisor: int = 1) -> Tensors:
    return {
        name: (torch.zeros_like(p) if p.grad is None else p.grad / divisor).cpu()
        for name, p in module.named_parameters()
    }


def micro_batch_count(trainer: Trainer) -> int:
    config = trainer.plan.config
    return math.ceil(config.train.batch_size / config.execution.micro_batch_size)


def observe_step(trainer: Trainer) -> Observation:
    """Take the trainer's next step. Only worker 0 keeps the tensors."""
    seen, module = Observation(), trainer.objective
    is_bitwise = trainer.plan.config.execution.bitwise
    k = micro_batch_count(trainer) if is_bitwise else trainer.group.size
    if trainer.group.rank == 0:
        trainer.update.after_reduce = lambda: seen.gradient.update(_copy_gradients(module, k))
    logged = trainer.step_metrics(trainer.take_step())
    trainer.update.after_reduce = None
    losses = [name for name in logged if name.partition("/")[0] == "loss"]
    seen.scalars = {name: logged[name] for name in (*losses, "grad_norm")}
    if trainer.group.rank == 0:
        seen.update, seen.weights = _copy_gradients(module), copy_weights(module)
    return seen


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


class ReferenceRun:
    """A float64 copy of the trainer's networks, which takes the reference's steps."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.module = trainer.plan.materials.build_objective()
        self.module.to(trainer.hardware.device, torch.float64).eval()
        self.optimizer = build_optimizer(trainer.plan.config.optimizer, self.module)

    def follow(self, weights: Tensors, samples: dict[int, list[int]]) -> Observation:
        """Take, from `weights`, the step that the trainer has just taken."""
        trainer, module, seen = self.trainer, self.module, Observation()
        load_weights(module, weights)
        module.zero_grad()
        terms = reference.reference_terms(trainer.plan.config.objective, module, self._chunk_size())
        seen.scalars = reference.backward_token_mean(terms, self._chunks(samples))
        seen.gradient = _copy_gradients(module)
        seen.scalars["grad_norm"] = reference.clip(module, trainer.update.max_norm)
        seen.update = _copy_gradients(module)
        for parameter_group in self.optimizer.param_groups:
            parameter_group["lr"] = trainer.learning_rate
        self.optimizer.step()
        seen.weights = copy_weights(module)
        return seen

    def _chunk_size(self) -> int:
        """Small, for the memory's sake, and never the micro-batch size: a loss that is a mean
        where it should be a sum shows only if the two sides cut the batch differently."""
        plan = self.trainer.plan
        logits_per_row = plan.config.data.max_length * plan.materials.source.config.vocab_size
        half = plan.config.execution.micro_batch_size // 2
        return max(1, min(half, _LOGITS_PER_CHUNK // logits_per_row)) if half else 2

    def _chunks(self, samples: dict[int, list[int]]) -> list[reference.Chunk]:
        """The global batch, in its own order."""
        trainer = self.trainer
        draws = trainer.batches.draws(trainer.step)
        size = len(draws) if isinstance(self.module, CoupledObjective) else self._chunk_size()
        chunks = []
        for start in range(0, len(draws), size):
            chunk = self.module.make_batch(
                trainer.plan.train_examples.rows(draws[start : start + size])
            )
            if samples:
                chunk.inputs["samples"] = chunk.inputs["input_ids"].clone()
                for row, target in enumerate(chunk.inputs["samples"], start):
                    tokens = samples.get(row, [])[: len(target)]  # No worker may have had the row.
                    target[: len(tokens)] = torch.tensor(tokens)
            chunks.append(chunk.to(trainer.hardware.device))
        return chunks
