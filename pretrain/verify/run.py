"""Comparing the workers' steps with those of the reference, and with those of one worker.

Worker 0 computes each expected step beside the real one, so no tensor is written to disk and the
hosts need share nothing. Both sides start every step from the same weights: rounding does not
build up, and one tolerance serves any number of steps.
"""

import dataclasses
import gc
import logging
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, pairwise
from typing import Any

import torch

from pretrain.config.schema import Config
from pretrain.distributed.group import Group, SingleWorker
from pretrain.models.export import weights_digest
from pretrain.training.hardware import claim_hardware, explaining_out_of_memory
from pretrain.training.plan import Plan, plan_run
from pretrain.training.replicas import buffers_that_differ
from pretrain.training.trainer import Trainer
from pretrain.verify.observation import (
    Observation,
    Rounding,
    SampleWatcher,
    StepObserver,
    Tensors,
    copy_buffers,
    copy_weights,
    load_weights,
    micro_batch_count,
    norm,
    weights_after,
)
from pretrain.verify.reference_run import ReferenceRun
from pretrain.verify.report import Check, join_summaries, summarize
from pretrain.verify.tolerances import StepChecker, usual_factors
from pretrain.verify.trials import (
    apply_trial,
    check_average,
    check_optimizer,
    check_schedule,
    notes_on_optimizer,
)

log = logging.getLogger(__name__)

COARSE_ROUNDING = 0.01
# The other side's step, and a function from an update to the weights that its optimizer then gives.
Expected = tuple[Observation, Callable[[Tensors], Tensors]]


def verify(config: Config, group: Group, step_count: int) -> dict[str, Any]:
    """The results for the first `step_count` steps of each stage. Every worker gets the same."""
    # The tolerances follow the precision, so `auto` is settled first.
    precision = claim_hardware(config.execution, group).precision
    notes: list[str] = []
    if config.execution.precision == "auto" and precision != "fp32":
        # The rounding of 16 bits could hide a small fault.
        sharper = config.with_values({"execution.precision": "fp32", "execution.compile": False})
        if not (result := verify(sharper, group, step_count))["passed"]:
            return result
        notes.append("The same checks have passed in fp32, with its far smaller tolerances.")
    config = config.with_values({"execution.precision": precision})
    plan = plan_run(config)
    references, one_workers, schedules = [], [], []
    with explaining_out_of_memory(plan.config.execution):
        for steps in _steps_to_compare(plan, step_count):
            where = f", from step {steps[0]}" * (len(plan.timeline.stages) > 1 or steps[0] > 1)
            log.info("%d workers: comparing with the reference%s.", group.size, where)
            trainer = _trainer_before(steps[0], plan, group)
            references.append(_against_reference(trainer, steps[-1], notes))
            schedules.append(check_schedule(trainer, plan.inputs.config))
            del trainer
            gc.collect()  # A trainer and its hooks refer to each other.
            log.info("%d workers: comparing with 1 worker%s.", group.size, where)
            rounding = references[-1]["rounding"]
            one_workers.append(
                _against_one_worker(_trainer_before(steps[0], plan, group), steps[-1], rounding)
            )
            gc.collect()
    with_reference, with_one_worker = join_summaries(references), join_summaries(one_workers)
    schedule = max(schedules, key=lambda check: check.severity)
    result = {
        "workers": group.size,
        "passed": with_reference["passed"] and with_one_worker["passed"] and schedule.passed,
        "steps": step_count,
        "precision": config.execution.precision,
        "bitwise": config.execution.bitwise,
        "reference": with_reference,
        "one_worker": with_one_worker,
        "schedule": schedule.as_json(),
        "notes": list(dict.fromkeys(notes)),
    }
    return dict(group.gather_values("verdict", result)[0])


def _steps_to_compare(plan: Plan, step_count: int) -> list[range]:
    """The step in which the layers begin to train counts as the start of a stage."""
    first_steps = {steps[0] for _, steps in plan.timeline.spans()}
    starts = sorted(first_steps | {plan.config.train.embeddings_only_steps + 1})
    spans = pairwise([*starts, starts[-1] + step_count])
    return [range(start, end)[:step_count] for start, end in spans if start <= plan.step_count]


def _trainer_before(step: int, plan: Plan, group: Group) -> Trainer:
    """It has the run's initial weights, in the model that this step needs."""
    trainer = Trainer(plan, group)
    trainer.step = step - 1
    trainer.prepare_for(step)
    return trainer


def _against_reference(trainer: Trainer, last_step: int, notes: list[str]) -> dict[str, Any]:
    trainer.objective.eval()
    config, first_step = trainer.plan.config, trainer.step + 1
    count = micro_batch_count(trainer)
    # This limit is so low that wrongly clipping one worker's own gradient would change it too.
    low_limit = trainer.compute_step(first_step).grad_norm / (4 * trainer.group.size)
    limit = config.train.max_grad_norm
    if low_limit > 0 and (limit is None or low_limit < limit):
        trainer.update.max_norm = low_limit
        notes.append(
            f"Against the reference, step {first_step} is clipped at {low_limit:.3g} to test the "
            "clip."
        )
    samples = SampleWatcher(trainer)
    reference = ReferenceRun(trainer) if trainer.group.rank == 0 else None

    def expected_step(before: Tensors) -> Expected | None:
        sampled = samples.gather()
        expected = (reference.follow(before, sampled), reference.apply) if reference else None
        trainer.update.max_norm = limit
        return expected

    trial = reference.apply_trial if reference else None
    trials = chain(check_optimizer(trainer, trial, exact=False), check_average(trainer))
    summary = _compare_steps(trainer, last_step, expected_step, trials, False, Rounding())
    notes += notes_on_optimizer(config, not reference or reference.has_own_optimizer)
    if config.train.loss_normalization == "local" and not summary["passed"]:
        notes.append(_local_note(summary))
    if summary["rounding"] > COARSE_ROUNDING:
        finer = "fp64" if config.execution.precision == "fp32" else "fp32"
        notes.append(
            f"{config.execution.precision} alone moves this gradient by {summary['rounding']:.1%}. "
            f"For a sharper check, add execution.precision={finer}."
        )
    if not summary["has_gradient"]:
        notes.append(
            "The gradient was zero in every step: nothing is learned, and little is proved."
        )
    if reference and reference.dtype == torch.float32:
        notes.append("The objective does not run in float64, so the reference ran in float32.")
    if count < trainer.group.size:
        notes.append(f"Only {count} of the workers had work. Lower execution.micro_batch_size.")
    return summary


def _local_note(summary: dict[str, Any]) -> str:
    errors = {check["quantity"]: 100 * (check["error"] or 0) for check in summary["checks"]}
    return (
        "train.loss_normalization is local: here the mean of means is off the token mean by "
        f"{errors['loss']:.2g}% in the loss and {errors['gradient']:.2g}% in the gradient. "
        "Set it to global for the single-device update."
    )


def _against_one_worker(trainer: Trainer, last_step: int, rounding: float) -> dict[str, Any]:
    single = None
    if trainer.group.rank == 0:
        single = _trainer_before(trainer.step + 1, _single_plan(trainer), SingleWorker())

    def expected_step(before: Tensors) -> Expected | None:
        if single is None:
            return None
        load_weights(single.objective, before)
        torch.set_num_threads(single.hardware.threads)
        expected = StepObserver(single).observe(single.begin_step())
        torch.set_num_threads(trainer.hardware.threads)
        expected.buffers = copy_buffers(single.objective)
        return expected, lambda update: weights_after(single.objective, update, single.apply_update)

    torch.set_num_threads(trainer.hardware.threads)
    exact = trainer.plan.config.execution.bitwise
    trials = check_optimizer(trainer, partial(apply_trial, single) if single else None, exact)
    return _compare_steps(trainer, last_step, expected_step, trials, exact, Rounding(0, rounding))


def _single_plan(trainer: Trainer) -> Plan:
    """One worker gets the same thread count, so that it rounds and samples like the others."""
    config = trainer.plan.config
    if config.execution.bitwise:  # Bitwise mode must get this right without our help.
        return trainer.plan
    threads = {"execution.threads": trainer.hardware.threads}
    return dataclasses.replace(trainer.plan, config=config.with_values(threads))


def _compare_steps(
    trainer: Trainer,
    last_step: int,
    expected_step: Callable[[Tensors], Expected | None],
    trials: Iterator[Check],  # They are taken after the last step.
    exact: bool,
    rounding: Rounding,
) -> dict[str, Any]:
    group = trainer.group
    observer = StepObserver(trainer)
    checks, replicas_identical, has_gradient = [], True, False
    first_buffers = copy_buffers(trainer.objective)
    unequal_buffers: set[str] = set()
    while trainer.step < last_step:
        before = copy_weights(trainer.objective) if group.rank == 0 else {}
        actual = observer.observe(trainer.take_step())
        if other_side := expected_step(before):
            expected, apply = other_side
            rounding = rounding.widened(expected.rounding)
            has_gradient |= norm(expected.gradient) != 0
            factors = usual_factors(group.size, trainer.plan.step(trainer.step).micro_batch_count)
            checker = StepChecker(trainer.plan.config, trainer.step, exact, rounding, factors)
            checks.extend(checker.compare(actual, expected, before, apply))
            buffers = copy_buffers(trainer.objective)
            checks.extend(checker.compare_buffers(buffers, expected.buffers, first_buffers))
            del expected, apply
        del before, actual, other_side  # Each holds copies of the whole model.
        digests = group.gather_values("weights", weights_digest(trainer.objective))
        unequal_buffers.update(buffers_that_differ(trainer.objective, group))
        replicas_identical &= len(set(digests)) == 1 and not unequal_buffers
    checks.extend(trials)
    summary = summarize(checks, replicas_identical) | {
        "rounding": rounding.gradient,
        "has_gradient": has_gradient,
        "unequal_buffers": sorted(unequal_buffers),
    }
    return dict(group.gather_values("summary", summary)[0])
