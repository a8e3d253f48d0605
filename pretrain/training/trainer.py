"""One worker's replica of the model and the optimizer, and one training step on it."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from pretrain.checkpoint.migrate import upgrade_optimizer
from pretrain.checkpoint.store import OPTIMIZER_FILE, Checkpoint, Weights
from pretrain.config.schema import ExecutionConfig
from pretrain.distributed.group import Group, WorkerLostError
from pretrain.errors import InputError, first_line
from pretrain.models.encoder import EncoderOptions, attach_encoder
from pretrain.models.resize import adapt_network, vocabulary_axes
from pretrain.objectives.base import Batch, CoupledObjective, Objective, Outcome
from pretrain.optim.averaging import WeightAverage
from pretrain.optim.registry import build_optimizer, grow_state, restore_optimizer
from pretrain.randomness import torch_seed
from pretrain.training.batches import MicroBatch, StepBatches, prefetch_process_count
from pretrain.training.evaluation import gather_extras
from pretrain.training.hardware import GpuTimer, GpuTiming, claim_hardware, overlaps_allreduce
from pretrain.training.plan import Plan
from pretrain.update.coupled import CoupledLoss
from pretrain.update.loss_scale import LossScale
from pretrain.update.step import StepResult, Update

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)  # Reports compare by the loss, the counts and the norm alone.
class StepReport(StepResult):
    """The result of the update, and what else is known about the step."""

    learning_rate: float
    loss_scale: float | None
    epoch: float
    token_count: int  # The real tokens in the global batch.
    flops: float  # Of the global batch too.
    started_at: float  # By `time.perf_counter`.
    data_wait_seconds: float
    gpu_timing: GpuTiming | None
    # The step's values of those settings that change in the course of the run.
    settings: Mapping[str, float]

    def metrics(self) -> dict[str, float]:
        return {
            "epoch": self.epoch,
            "loss": self.loss,
            **{f"loss/{term}": loss for term, loss in self.term_losses.items()},
            "grad_norm": self.grad_norm,
            "lr": self.learning_rate,
            **self.settings,
            **({"loss_scale": self.loss_scale} if self.loss_scale else {}),
        }


class Trainer:
    def __init__(
        self,
        plan: Plan,
        group: Group,
        also_reduce: Callable[[], Mapping[str, Tensor]] = dict,
        prefetch: bool = True,
        objective: Objective | None = None,
    ) -> None:
        """`also_reduce` returns small tensors that are summed over the workers in every step.

        `objective` is the plan's, if the caller has built it already.
        """
        config = plan.config
        self.plan = plan
        self.group = group
        self.hardware = claim_hardware(config.execution, group)
        device = self.hardware.device
        self.objective = (objective or plan.inputs.build_objective()).to(device).train()
        self.batches = StepBatches(plan.timeline, self.objective, group)
        if prefetch:
            self.batches.prefetch(prefetch_process_count(config.execution, device))
        attach_encoders(self.objective, config.execution)
        self.optimizer = build_optimizer(config.optimizer, self.objective, group)
        self.average = WeightAverage(config.optimizer.averaging, self.objective, plan.step_count)
        # The real tokens and the FLOPs of the current step, on this worker and on all workers.
        self._local_work, self._work = torch.zeros(2, 2, dtype=torch.float64)
        self._also_reduce = also_reduce
        self._gpu_timer = GpuTimer(device) if device.type == "cuda" else None
        self.update = self._build_update(LossScale() if self.hardware.precision == "fp16" else None)
        self.after_forward: Callable[[MicroBatch, Outcome], None] | None = None  # For `verify`.
        self.model_config = plan.inputs.source.config  # A later stage may replace it.
        self._stage_start: int | None = None
        self._frozen: list[torch.nn.Parameter] = []
        self.step = self.token_count = 0  # The last step that was taken, and the tokens up to it.
        if plan.checkpoint:
            self._restore(plan.checkpoint)

    def _build_update(self, loss_scale: LossScale | None) -> Update:
        config = self.plan.config
        update = Update(
            self.objective.parameters(),
            self.group,
            self.objective.term_weights,
            max_norm=config.train.max_grad_norm,
            normalization=config.train.loss_normalization,
            loss_scale=loss_scale,
            bitwise=config.execution.bitwise,
            overlap=overlaps_allreduce(config.execution, self.group, self.hardware.device),
            also_reduce=lambda: {"work": self._work.copy_(self._local_work), **self._also_reduce()},
        )
        if self._gpu_timer:
            update.after_backward = self._gpu_timer.note_launched
        return update

    def prepare_for(self, step: int) -> None:
        """Give the model the objective, positions, RoPE and frozen weights that this step needs."""
        self._freeze_layers(step <= self.plan.config.train.embeddings_only_steps)
        start = self.plan.timeline.stage_at(step).first_step
        if start == self._stage_start:
            return
        self._stage_start, wanted = start, self.plan.model_config_at(step)
        self.objective.switch_to(self.plan.objective_at(step))
        if self.objective.term_weights != self.update.term_weights:
            self._rebuild_update()
        if wanted.to_dict() == self.model_config.to_dict():
            return
        self.model_config = wanted
        grown: dict[torch.nn.Parameter, Tensor] = {}
        for network in self.objective.networks().values():
            grown |= adapt_network(network, wanted)
        for table, rows in grown.items():
            grow_state(self.optimizer, table, rows)
            self.average.grow(table, rows)
        if grown:  # The gradient is one flat buffer, which must grow too.
            self._rebuild_update()

    def _freeze_layers(self, is_frozen: bool) -> None:
        """A frozen weight has no gradient, so the clip and the optimizer both leave it out."""
        if is_frozen == bool(self._frozen):
            return
        changed = self._frozen or all_but_embeddings(self.objective)
        for parameter in changed:
            parameter.requires_grad_(not is_frozen)
        self._frozen = changed if is_frozen else []
        self._rebuild_update()

    def _rebuild_update(self) -> None:
        self.update.gradients.detach()
        self.update = self._build_update(self.update.loss_scale)

    def close(self) -> None:
        """End the thread or processes that build batches. A further step starts them again."""
        self.batches.close()

    def take_step(self) -> StepReport:
        """A step in which a worker is lost has not been taken."""
        before = self.step, self.token_count, copy(self.update.loss_scale)
        report = self.begin_step()
        try:
            self.apply_update()
        except WorkerLostError:
            # An optimizer that communicates does so before it changes anything.
            self.step, self.token_count, self.update.loss_scale = before
            raise
        return report

    def begin_step(self) -> StepReport:
        """The next step, up to the point where the optimizer would move the weights."""
        report = self.compute_step(self.step + 1)
        self.step, self.token_count = self.step + 1, self.token_count + report.token_count
        return report

    def apply_update(self, learning_rate: float | None = None) -> None:
        """After a step that was not finite there is no `.grad`, so no weight moves."""
        if learning_rate is None:
            learning_rate = self.plan.learning_rate(self.step)
        for parameter_group in self.optimizer.param_groups:
            parameter_group["lr"] = learning_rate
        self.optimizer.step()
        self.average.add(self.step)

    def compute_step(self, step: int) -> StepReport:
        """Leave the clipped mean gradient of `step` in `.grad`. `self.step` stays."""
        self.prepare_for(step)
        started_at, planned = time.perf_counter(), self.plan.step(step)
        local = self.batches.for_step(step)
        self._local_work = torch.tensor([local.token_count, local.flops], dtype=torch.float64)
        if self._gpu_timer:
            self._gpu_timer.start(local.seconds_waited)
        result = self.update.compute(local.micro_batches, self._loss_function(local.micro_batches))
        token_count, flops = self._work.tolist()
        return StepReport(
            **vars(result),
            learning_rate=self.plan.learning_rate(step),
            loss_scale=self.update.loss_scale.scale if self.update.loss_scale else None,
            epoch=self.plan.epochs_after(step),
            token_count=round(token_count),
            flops=flops,
            started_at=started_at,
            data_wait_seconds=local.seconds_waited,
            gpu_timing=self._gpu_timer.read() if self._gpu_timer else None,
            settings={name: planned.settings[name] for name in self.plan.timeline.varying},
        )

    def summed_losses(self, micro_batch: MicroBatch) -> dict[str, Tensor]:
        outcome = self._run_model(self.objective.forward, micro_batch, micro_batch.dropout_seed)
        if self.after_forward:
            self.after_forward(micro_batch, outcome)
        return outcome.summed_losses

    def _loss_function(
        self, micro_batches: Sequence[MicroBatch]
    ) -> Callable[[MicroBatch], dict[str, Tensor]] | CoupledLoss:
        objective, device = self.objective, self.hardware.device
        if not isinstance(objective, CoupledObjective):
            return self.summed_losses
        batches = {micro_batch.index: micro_batch.batch for micro_batch in micro_batches}
        extras, _ = gather_extras(objective, batches, self.group, torch.device("cpu"))
        extras = Batch({}, {}, extras).to(device).extras

        def encode(micro_batch: MicroBatch, view: str) -> Tensor:
            seed = torch_seed(micro_batch.dropout_seed, view)
            return self._run_model(lambda batch: objective.encode(batch, view), micro_batch, seed)

        def summed_losses(
            micro_batch: MicroBatch, embeddings: Mapping[str, Tensor], rows: Mapping[str, slice]
        ) -> dict[str, Tensor]:
            # This runs twice for each micro-batch, and any dropout in it must draw the same masks.
            self.hardware.seed_dropout(torch_seed(micro_batch.dropout_seed, "coupled loss"))
            batch = micro_batch.batch.to(device)
            return objective.loss(batch, {**embeddings, **extras}, rows).summed_losses

        # The worker count decides which graphs are kept, so bitwise mode keeps none.
        keeps_one_graph = not self.plan.config.execution.bitwise
        return CoupledLoss(objective.views, encode, summed_losses, keeps_one_graph)

    def _run_model(
        self, run: Callable[[Batch], Result], micro_batch: MicroBatch, seed: int
    ) -> Result:
        self.hardware.seed_dropout(seed)
        with self.hardware.autocast():
            return run(micro_batch.batch.to(self.hardware.device))

    def exported_weights(self) -> AbstractContextManager[None]:
        """Within the block, the objective has the weights that an export of this step would."""
        is_averaged = self.average.is_exported(self.step)
        return self.average.swapped_in() if is_averaged else nullcontext()

    @contextmanager
    def stored_weights(self, weights: Weights | None) -> Iterator[None]:
        """Within the block, every worker has these weights, which only worker 0 gives."""
        live = {name: t.to("cpu", copy=True) for name, t in self.objective.state_dict().items()}
        source = self.plan.inputs.with_weights(weights).build_objective() if weights else None
        stored = source.state_dict() if source else {n: t.clone() for n, t in live.items()}
        for name in live:
            self.group.broadcast(name, stored[name].view(-1).view(torch.uint8))
        self.objective.load_state_dict(stored)
        try:
            yield
        finally:
            self.objective.load_state_dict(live)

    def _restore(self, checkpoint: Checkpoint) -> None:
        """The weights were already loaded from the checkpoint when the objective was built."""
        path = checkpoint.folder / OPTIMIZER_FILE
        try:
            tensors = upgrade_optimizer(self.plan.config.optimizer.name, load_file(path))
            restore_optimizer(self.optimizer, self.objective, tensors)
        except (ValueError, SafetensorError) as error:
            raise InputError(
                f"{path} is not the optimizer state of this run ({first_line(error)}). Restore "
                "it, or move that checkpoint away."
            ) from error
        if self.average.record(checkpoint.step):
            inputs = self.plan.inputs.with_weights(checkpoint.weights(averaged=True))
            self.average.restore(inputs.build_objective())
        if self.update.loss_scale and checkpoint.state.loss_scale:
            self.update.loss_scale = LossScale(**dict(checkpoint.state.loss_scale))
        self.step, self.token_count = checkpoint.step, checkpoint.state.tokens


def attach_encoders(objective: Objective, execution: ExecutionConfig) -> None:
    """Make the objective's networks use the forward pass in `models/encoder.py`."""
    options = EncoderOptions(
        execution.compile is True,
        execution.activation_checkpointing,
        execution.vocabulary_chunk_size,
        execution.bitwise,
    )
    for subfolder, network in objective.networks().items():
        attach_encoder(network, options, [] if subfolder else objective.extra_heads())
        if objective.allows_sparse_gradients and network.device.type == "cpu":
            network.get_input_embeddings().sparse = True
    for network in objective.frozen_networks():
        attach_encoder(network, replace(options, activation_checkpointing=False))


def all_but_embeddings(objective: Objective) -> list[torch.nn.Parameter]:
    """The trained parameters other than the token embeddings, the output layer and its bias."""
    embeddings: set[torch.nn.Parameter] = set()
    for network in objective.networks().values():
        names = vocabulary_axes(type(network), network.config)
        named = network.named_parameters(remove_duplicate=False)
        embeddings.update(parameter for name, parameter in named if name in names)
    return [p for p in objective.parameters() if p.requires_grad and p not in embeddings]
