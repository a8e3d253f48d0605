"""One worker's replica of the run: the networks and the optimizer, and a step on them."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from pretrain import __version__
from pretrain.distributed.group import Group
from pretrain.fast.networks import apply_choices, use_cpu_kernels
from pretrain.objectives.base import CoupledObjective, Outcome
from pretrain.objectives.registry import is_built_in
from pretrain.randomness import torch_seed
from pretrain.startup import collect_as_usual
from pretrain.training.batches import MicroBatch, StepBatches
from pretrain.training.checkpoints import MODEL_FOLDER, OPTIMIZER_FILE, Checkpoint, Checkpoints
from pretrain.training.hardware import claim_hardware, describe_arithmetic
from pretrain.training.optimizers import build_optimizer, optimizer_tensors, restore_optimizer
from pretrain.training.preparation import Plan
from pretrain.training.saving import save_objective
from pretrain.training.schedules import rate_factor
from pretrain.update.coupled import CoupledLoss
from pretrain.update.loss_scale import LossScale
from pretrain.update.step import StepResult, Update


class Trainer:
    def __init__(self, plan: Plan, group: Group) -> None:
        config = plan.config
        self.plan = plan
        self.group = group
        self.hardware = claim_hardware(config.execution, group)
        self.objective = plan.materials.build_objective().to(self.hardware.device).train()
        self.batches = StepBatches(config, plan.train_examples, self.objective, group, plan.mix)
        self._speed_up()
        collect_as_usual()
        self.optimizer = build_optimizer(config.optimizer, self.objective)
        self.update = Update(
            self.objective.parameters(),
            group,
            self.objective.term_weights,
            max_norm=config.train.max_grad_norm,
            normalization=config.train.loss_normalization,
            loss_scale=LossScale() if config.execution.precision == "fp16" else None,
            bitwise=config.execution.bitwise,
        )
        self.after_forward: Callable[[MicroBatch, Outcome], None] | None = None
        self.step = 0  # The last one taken.
        self.token_count = 0
        self.last_metrics: dict[str, float] = {}  # Of that step, if they may be missing in the log.
        self.held_out: dict[str, float] = {}  # The latest, for the model card.
        self.held_out_step = 0
        if plan.checkpoint:
            self._restore(plan.checkpoint)

    def _speed_up(self) -> None:
        execution, objective = self.plan.config.execution, self.objective
        if is_built_in(objective):
            objective._fast = execution
            self.batches.prefetch_for(self.hardware.device)
        for network in objective.networks().values():
            if objective._fast and self.hardware.device.type == "cpu" and not execution.compile:
                use_cpu_kernels(network, execution.precision)
            apply_choices(network, execution)

    @property
    def learning_rate(self) -> float:
        return self.plan.config.optimizer.lr * rate_factor(self.plan.config.schedule, self.step)

    def compute_update(self, step: int) -> tuple[StepResult, int]:
        """Leave the update of `step` in `.grad`. Also returns the real tokens in its batch."""
        micro_batches, token_count = self.batches.own_share(step)
        objective = self.objective
        losses = (
            self._coupled_loss(objective)
            if isinstance(objective, CoupledObjective)
            else self._summed_losses
        )
        return self.update.compute(micro_batches, losses), token_count

    def take_step(self) -> StepResult:
        result = self.begin_step()
        self.apply_update()
        return result

    def begin_step(self) -> StepResult:
        result, token_count = self.compute_update(self.step + 1)
        self.step += 1  # Only now: a step in which a worker is lost has not been taken.
        self.token_count += token_count
        return result

    def apply_update(self) -> None:
        """After a step that was not finite there is no `.grad`, and so nothing moves."""
        for parameter_group in self.optimizer.param_groups:
            parameter_group["lr"] = self.learning_rate
        self.optimizer.step()

    def _summed_losses(self, micro_batch: MicroBatch) -> dict[str, Tensor]:
        self.hardware.seed_dropout(micro_batch.dropout_seed)
        with self.hardware.autocast():
            outcome = self.objective.forward(micro_batch.batch.to(self.hardware.device))
        if self.after_forward:
            self.after_forward(micro_batch, outcome)
        return outcome.summed_losses

    def _coupled_loss(self, objective: CoupledObjective) -> CoupledLoss:
        device = self.hardware.device

        def encode(micro_batch: MicroBatch, view: str) -> Tensor:
            self.hardware.seed_dropout(torch_seed(micro_batch.dropout_seed, view))
            with self.hardware.autocast():
                return objective.encode(micro_batch.batch.to(device), view)

        return CoupledLoss(
            objective.views,
            encode,
            lambda m, everything, own: (
                objective.loss(m.batch.to(device), everything, own).summed_losses
            ),
        )

    def step_metrics(self, result: StepResult) -> dict[str, float]:
        """What is logged of the step just taken."""
        loss_scale = self.update.loss_scale
        return {
            "epoch": self.plan.epochs_after(self.step),
            "loss": result.loss,
            **{f"loss/{term}": loss for term, loss in result.term_losses.items()},
            "grad_norm": result.grad_norm,
            "lr": self.learning_rate,
            **({"loss_scale": loss_scale.scale} if loss_scale else {}),
            "tokens": self.token_count,
        }

    def save(self, checkpoints: Checkpoints, with_last_metrics: bool = False) -> Checkpoint:
        def write_files(folder: Path) -> None:
            tokenizer = self.plan.materials.tokenizer.stock
            save_objective(self.objective, tokenizer, self.plan.config.data.max_length, folder)
            save_file(optimizer_tensors(self.optimizer, self.objective), folder / OPTIMIZER_FILE)
            # safetensors writes files that only their owner can read, whatever the umask.
            for tensor_file in folder.rglob("*.safetensors"):
                shutil.copymode(folder / MODEL_FOLDER / "config.json", tensor_file)

        loss_scale = self.update.loss_scale
        state = {
            "written_by": __version__,
            "step": self.step,
            "tokens": self.token_count,
            "loss_scale": asdict(loss_scale) if loss_scale else None,
            "bits_depend_on": describe_arithmetic(self.plan.config.execution, self.hardware),
            "digests": self.plan.digests,
            "config": self.plan.config.model_dump(mode="json"),
        }
        if self.held_out:
            state |= {"held_out": self.held_out, "held_out_step": self.held_out_step}
        if with_last_metrics and self.last_metrics:
            state["unlogged_metrics"] = self.last_metrics
        return checkpoints.write(state, write_files)

    def _restore(self, checkpoint: Checkpoint) -> None:
        """The weights have come from the checkpoint already, through the plan's model source."""
        self.step = checkpoint.step
        self.token_count = checkpoint.state["tokens"]
        self.last_metrics = checkpoint.state.get("unlogged_metrics", {})
        self.held_out = checkpoint.state.get("held_out", {})
        self.held_out_step = checkpoint.state.get("held_out_step", 0)
        tensors = load_file(checkpoint.folder / OPTIMIZER_FILE)
        restore_optimizer(self.optimizer, self.objective, tensors)
        if self.update.loss_scale and checkpoint.state["loss_scale"]:
            self.update.loss_scale = LossScale(**checkpoint.state["loss_scale"])
