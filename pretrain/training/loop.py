"""A run from start to export, on one worker of a group."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, closing

from pretrain.config.schema import Config
from pretrain.distributed.group import Group
from pretrain.errors import PretrainError
from pretrain.training import reports
from pretrain.training.agreement import agree_on_checkpoint, check_replicas
from pretrain.training.checkpoints import is_due
from pretrain.training.evaluation import evaluate, warning_about
from pretrain.training.hardware import explaining_out_of_memory
from pretrain.training.output_folder import claim_output_folder
from pretrain.training.preparation import plan_run
from pretrain.training.recorder import Recorder
from pretrain.training.schedules import warmup_length
from pretrain.training.speed import SpeedMeter, tracing
from pretrain.training.trainer import Trainer
from pretrain.update.step import StepResult

log = logging.getLogger(__name__)

MAX_SKIPPED_IN_A_ROW = 5
_AFTER_DIVERGENCE = (
    "Earlier checkpoints are kept. Try execution.precision=fp32, or a new phase from one of them "
    "with a lower optimizer.lr."
)


def train(config: Config, group: Group) -> Trainer:
    """Train, or resume, to the end. Every worker of `group` calls this with the same config."""
    config.require_length()
    with ExitStack() as stack:
        stack.enter_context(explaining_out_of_memory(config.execution))
        if group.rank == 0:
            stack.enter_context(claim_output_folder(config))
        trainer = Trainer(plan_run(config, agree_on_checkpoint(config, group)), group)
        check_replicas(trainer)
        recorder = None
        if group.rank == 0:
            reports.opening(trainer)
            recorder = stack.enter_context(closing(Recorder(trainer)))
        with tracing(trainer) as after_step:
            held_out = _take_steps(trainer, recorder, after_step)
        if recorder:
            digests = recorder.export()
            recorder.progress.close()
            reports.closing(trainer, held_out, digests)
        # A worker that exits takes the group down, so none may before worker 0 has finished.
        group.gather_values("finished", None)
    return trainer


def _take_steps(
    trainer: Trainer, recorder: Recorder | None, after_step: Callable[[], object]
) -> dict[str, float]:
    """Returns the last held-out metrics."""
    execution, last_step = trainer.plan.config.execution, trainer.plan.step_count
    held_out = _evaluate(trainer) if trainer.step == 0 else {}
    if recorder and held_out:
        recorder.record(held_out)
    speed = SpeedMeter(trainer)
    skipped_in_a_row = 0
    while trainer.step < last_step:
        result = trainer.take_step()
        after_step()
        step, is_last = trainer.step, trainer.step == last_step
        skipped_in_a_row = 0 if result.is_finite else skipped_in_a_row + 1
        if skipped_in_a_row:
            _report_skipped(trainer, result, skipped_in_a_row)

        evaluates = trainer.plan.eval_examples and (is_last or is_due(step, execution.eval_every))
        metrics = {}
        if step == 1 or is_last or evaluates or is_due(step, execution.log_every):
            metrics = trainer.step_metrics(result) | speed.since_last()
        if evaluates:
            metrics |= (held_out := _evaluate(trainer))
            is_warm = step > warmup_length(trainer.plan.config.schedule)
            if is_warm and (warning := warning_about(trainer.objective, held_out)):
                log.warning("step %d: %s", step, warning)
        intervals = (execution.checkpoint_every, execution.keep_checkpoints_every)
        # One skipped step may be a bad batch. Two, or the held-out loss, show bad weights.
        if is_last and (skipped_in_a_row > 1 or not math.isfinite(held_out.get("eval/loss", 0))):
            raise PretrainError(
                f"the run has diverged by its last step, {step}. {_AFTER_DIVERGENCE}"
            )
        # A skipped step's weights are suspect, and must not push a good checkpoint out.
        saves = is_last or (result.is_finite and any(is_due(step, n) for n in intervals))
        if saves:
            check_replicas(trainer)
        if recorder:
            recorder.record(metrics)
            if saves:
                recorder.save()
    return held_out


def _evaluate(trainer: Trainer) -> dict[str, float]:
    plan = trainer.plan
    if plan.eval_examples is None:
        return {}
    return evaluate(
        plan.config, trainer.objective, plan.eval_examples, trainer.hardware, trainer.group
    )


def _report_skipped(trainer: Trainer, result: StepResult, skipped_in_a_row: int) -> None:
    terms = [f"loss/{term}" for term, loss in result.term_losses.items() if not math.isfinite(loss)]
    cause = f"step {trainer.step}: {' and '.join(terms) or 'the gradient'} is not finite"
    if skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
        raise PretrainError(f"{cause}, for {skipped_in_a_row} steps in a row. {_AFTER_DIVERGENCE}")
    log.warning("%s, so the step is skipped.", cause)
