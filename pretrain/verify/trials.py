"""Checks of the optimizer, the schedule and the average that do not depend on the first steps.

Under a long warm-up the first steps move the weights by less than rounding does, and biases start
at zero, where weight decay has no effect. So after the real steps, the trainer's optimizer also
takes a few made-up steps in which every setting shows. The trainer cannot be used afterwards.

A mean of the weights may begin near the end of the run. So the trainer jumps to the steps that
matter, and takes each from made-up weights. Every such trial starts from the average that the
trainer has, so the steps between two trials can be left out.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict

import torch

from pretrain.config.optimizers import AveragingConfig
from pretrain.config.schema import Config
from pretrain.training.trainer import Trainer
from pretrain.verify.observation import (
    Tensors,
    copy_weights,
    gaps,
    norm,
    trained_dtype,
    trial_weights,
)
from pretrain.verify.reference_optimizer import (
    magnified_rounding,
    needs_plan_for_lengths,
    planned_steps,
    transformers_schedule,
)
from pretrain.verify.report import Check

TRIAL_RATE = 0.5
# A trial adds noise of this size to the weights. The first one keeps matrices that are near zero.
WEIGHT_NOISE = (0.0, 1.0, 1.0)
TRIAL_TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-10}
RATE_TOLERANCE = 1e-9  # It is relative to the peak learning rate.
EVENLY_SPACED_RATES = 100

# Takes weights, a gradient and a learning rate, and returns the weights after one optimizer step.
ApplyTrial = Callable[[Tensors, Tensors, float], Tensors]
AVERAGE_TOLERANCES = {torch.float32: 2e-6, torch.float64: 1e-12}


def apply_trial(trainer: Trainer, weights: Tensors, update: Tensors, rate: float) -> Tensors:
    return trial_weights(trainer.objective, weights, update, lambda: trainer.apply_update(rate))


def check_optimizer(trainer: Trainer, expected: ApplyTrial | None, exact: bool) -> Iterator[Check]:
    """Every worker takes the trial steps. Only the one that has `expected` yields checks."""
    generator = torch.Generator().manual_seed(0)
    parameters = dict(trainer.objective.named_parameters())

    def noise(name: str) -> torch.Tensor:
        parameter = parameters[name]
        return torch.randn(parameter.shape, generator=generator, dtype=parameter.dtype)

    for size in WEIGHT_NOISE:
        weights = {
            name: tensor + size * noise(name) if tensor.is_floating_point() else tensor
            for name, tensor in copy_weights(trainer.objective).items()
        }
        # The sizes of the entries span many powers of ten, so that Adam's epsilon shows too.
        update = {
            name: noise(name) * (-12 * noise(name).abs()).exp()
            for name, parameter in parameters.items()
            if parameter.requires_grad
        }
        actual = apply_trial(trainer, weights, update, TRIAL_RATE)
        if expected:
            after = expected(weights, update, TRIAL_RATE)
            tolerance = 0.0 if exact else _tolerance(trainer.plan.config, trained_dtype(actual))
            yield _compare(trainer.step, weights, actual, after, tolerance)


def _tolerance(config: Config, dtype: torch.dtype) -> float:
    return TRIAL_TOLERANCES[dtype] + magnified_rounding(config.optimizer, dtype)


def _compare(
    step: int, before: Tensors, actual: Tensors, expected: Tensors, tolerance: float
) -> Check:
    """Each tensor is judged alone, so that a bias is not lost among the matrices."""
    errors = {
        name: gap / (max(norm({name: before[name]}), norm({name: expected[name]})) or 1)
        for name, gap in gaps(actual, expected).items()
    }

    def describe(worst: str) -> str:
        moved, right = (gaps(after, {worst: before[worst]})[worst] for after in (actual, expected))
        return (
            f"in a trial of the optimizer at a learning rate of {TRIAL_RATE}, worst tensor {worst} "
            f"moved by {moved:.6g} where {right:.6g} is right"
        ) + ", but in another direction" * math.isclose(moved, right, rel_tol=1e-3)

    return _worst("weights", step, errors, tolerance, describe)


def _worst(
    quantity: str,
    step: int,
    errors: dict[str, float],
    tolerance: float,
    describe: Callable[[str], str],
) -> Check:
    if not all(map(math.isfinite, errors.values())):
        return Check(quantity, step, None, tolerance, "not finite in a trial")
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] <= tolerance:
        return Check(quantity, step, errors[worst], tolerance)
    return Check(quantity, step, errors[worst], tolerance, describe(worst), worst)


def check_schedule(trainer: Trainer, config: Config) -> Check:
    """Compare the rate that the optimizer is given, at steps throughout the run."""
    if needs_plan_for_lengths(config):
        config = trainer.plan.config
    total = planned_steps(config, len(trainer.plan.train_examples))
    expected, corners = transformers_schedule(config, total)
    steps = {corner + offset for corner in corners for offset in range(-2, 4)}
    steps |= {total * n // EVENLY_SPACED_RATES for n in range(EVENLY_SPACED_RATES)}
    trainer.objective.zero_grad()  # Without gradients, the optimizer only takes the rate.
    checks = []
    for step in sorted(step for step in steps if 1 <= step <= total):
        trainer.step = step
        trainer.apply_update()
        for rate in {group["lr"] for group in trainer.optimizer.param_groups}:
            error = abs(rate - expected(step)) / (config.optimizer.lr or 1)
            is_right = error <= RATE_TOLERANCE
            detail = None if is_right else f"{rate:.6g} where {expected(step):.6g} is right"
            shown = error if math.isfinite(error) else None
            checks.append(Check("lr", step, shown, RATE_TOLERANCE, detail))
    return max(checks, key=lambda check: check.severity)


def notes_on_optimizer(config: Config, has_reference: bool) -> Iterator[str]:
    """Say what these checks cannot prove for this config."""
    options = config.optimizer
    if not has_reference:
        yield (
            f"The optimizer {options.name} has no second implementation, so the weights row shows "
            "that the workers agree, and proves nothing about the optimizer."
        )
    if not options.lr:
        yield "optimizer.lr is 0, so the learning rate row proves nothing."
    dtype = torch.float64 if config.execution.precision == "fp64" else torch.float32
    if 0 < TRIAL_RATE * getattr(options, "weight_decay", 0) < 4 * _tolerance(config, dtype):
        yield "The weight decay is too small to show, so the weights row proves nothing about it."


def check_average(trainer: Trainer) -> Iterator[Check]:
    """Every worker checks its average, and gets the checks of all."""
    if options := trainer.plan.config.optimizer.averaging:
        local = [asdict(check) for check in _average_trials(trainer, options)]
        for checks in trainer.group.gather_values("average checks", local):
            yield from (Check(**check) for check in checks)


def _average_trials(trainer: Trainer, options: AveragingConfig) -> Iterator[Check]:
    module, last_step = trainer.objective, trainer.plan.step_count
    generator = torch.Generator().manual_seed(0)
    trained = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
    with trainer.average.swapped_in():
        average = copy_weights(module)
    for step in _trial_steps(options, last_step):
        share = _share_of_step(options, step, last_step)
        weights = copy_weights(module)
        for name in trained:
            noise = torch.randn(weights[name].shape, generator=generator, dtype=weights[name].dtype)
            # The smaller the step's share, the further its weights must be away for it to show.
            weights[name] = average[name] + noise / (share or 1)
        # Moving the vectors is enough to show whether the average is taken after the optimizer.
        update = {name: weights[name].sign() for name in trained if weights[name].ndim < 2}
        trainer.step = step
        weights = apply_trial(trainer, weights, update, TRIAL_RATE)
        expected = {
            name: (1 - share) * average[name].double() + share * weights[name].double()
            for name in trained
        }
        with trainer.average.swapped_in():
            average = copy_weights(module)
        yield _compare_average(
            step, average, expected, f"the average, in which this step is {share:.6g},"
        )
        is_ready = options.ema_decay is not None or step == last_step
        with trainer.exported_weights():
            exported = copy_weights(module)
        yield _compare_average(step, exported, average if is_ready else weights, "the export")
        yield _compare_average(
            step, copy_weights(module), weights, "the model that goes on training"
        )


def _trial_steps(options: AveragingConfig, last_step: int) -> list[int]:
    """The steps around the first ones in the average, and the last step of the run."""
    every = options.every or 1
    count = min(options.last or last_step, math.ceil(last_step / every))
    first = last_step - (count - 1) * every
    steps = {first - every, first, first + 1, first + every, first + 2 * every, last_step}
    return sorted(step for step in steps if 1 <= step <= last_step)


def _share_of_step(options: AveragingConfig, step: int, last_step: int) -> float:
    """How much the weights after `step` count in the average up to that step."""
    if (decay := options.ema_decay) is not None:
        return 1 / (decay ** torch.arange(step, dtype=torch.float64)).sum().item()
    every = options.every or 1
    averaged = [last_step - n * every for n in range(min(options.last or 0, last_step))]
    return 1 / sum(1 <= other <= step for other in averaged) if step in averaged else 0.0


def _compare_average(step: int, actual: Tensors, expected: Tensors, subject: str) -> Check:
    tolerance = AVERAGE_TOLERANCES[trained_dtype(actual)]
    # A trial moves each entry by about 1, so a smaller result has the rounding of that size.
    errors = {
        name: gap / max(norm({name: expected[name]}), math.sqrt(expected[name].numel()), 1)
        for name, gap in gaps(actual, expected).items()
    }
    return _worst(
        "average",
        step,
        errors,
        tolerance,
        lambda worst: f"in a trial from made-up weights, {subject} is wrong, worst tensor {worst}",
    )
