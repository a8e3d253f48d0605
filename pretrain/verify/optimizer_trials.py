"""Checks of the optimizer and the schedule that do not depend on the first steps' learning rate.

Under a long warm-up the first steps move the weights by less than rounding does, and biases start
at zero, where weight decay has no effect. So after the real steps, the trainer's optimizer also
takes a few made-up steps in which every setting shows. The trainer cannot be used afterwards.
"""

import math
from collections.abc import Callable, Iterator

import torch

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
from pretrain.verify.reference_optimizer import magnified_rounding
from pretrain.verify.reference_schedule import needs_plan_for_lengths, planned_steps, stock_schedule
from pretrain.verify.report import Check

TRIAL_RATE = 0.5
# A trial adds noise of this size to the weights. The first one keeps matrices that are near zero.
WEIGHT_NOISE = (0.0, 1.0, 1.0)
TRIAL_TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-10}
RATE_TOLERANCE = 1e-9  # It is relative to the peak learning rate.
EVENLY_SPACED_RATES = 100

# Takes weights, a gradient and a learning rate, and returns the weights after one optimizer step.
ApplyTrial = Callable[[Tensors, Tensors, float], Tensors]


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
    if not all(map(math.isfinite, errors.values())):
        return Check("weights", step, None, tolerance, "not finite in a trial of the optimizer")
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] <= tolerance:
        return Check("weights", step, errors[worst], tolerance)
    moved, right = (gaps(after, {worst: before[worst]})[worst] for after in (actual, expected))
    detail = (
        f"in a trial of the optimizer at a learning rate of {TRIAL_RATE}, worst tensor {worst} "
        f"moved by {moved:.6g} where {right:.6g} is right"
    )
    if math.isclose(moved, right, rel_tol=1e-3):
        detail += ", but in another direction"
    return Check("weights", step, errors[worst], tolerance, detail, worst)


def check_schedule(trainer: Trainer, config: Config) -> Check:
    """Compare the rate that the optimizer is given, at steps throughout the run."""
    if needs_plan_for_lengths(config):
        config = trainer.plan.config
    total = planned_steps(config, len(trainer.plan.train_examples))
    expected, corners = stock_schedule(config, total)
    steps = {corner + offset for corner in corners for offset in range(-2, 4)}
    steps |= {total * n // EVENLY_SPACED_RATES for n in range(EVENLY_SPACED_RATES)}
    trainer.objective.zero_grad()  # Without gradients, the optimizer only takes the rate.
    checks = []
    for step in sorted(step for step in steps if 1 <= step <= total):
        trainer.step = step
        trainer.apply_update()
        for rate in {group["lr"] for group in trainer.optimizer.param_groups}:
            error = abs(rate - expected(step)) / (config.optimizer.lr or 1)
            detail = f"{rate:.6g} where {expected(step):.6g} is right"
            shown = error if math.isfinite(error) else None
            checks.append(
                Check(
                    "lr", step, shown, RATE_TOLERANCE, None if error <= RATE_TOLERANCE else detail
                )
            )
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
