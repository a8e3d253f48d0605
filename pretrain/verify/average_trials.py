"""Checks of `optimizer.averaging`, against its definition. They share no code with `optim/`.

A mean may begin near the end of the run, and the first real steps hardly move the weights. So the
trainer jumps to the steps that matter, and takes each from made-up weights. Every trial starts from
the average that the trainer has, so the steps between two trials can be left out.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict

import torch

from pretrain.config.optimizers import AveragingConfig
from pretrain.training.trainer import Trainer
from pretrain.verify.observation import Tensors, copy_weights, gaps, norm, trained_dtype
from pretrain.verify.optimizer_trials import TRIAL_RATE, apply_trial
from pretrain.verify.report import Check

TOLERANCES = {torch.float32: 2e-6, torch.float64: 1e-12}


def check_average(trainer: Trainer) -> list[Check]:
    """Every worker checks its own average, and gets the checks of all. The trainer is spoiled."""
    options = trainer.plan.config.optimizer.averaging
    if options is None:
        return []
    own = [asdict(check) for check in _trials(trainer, options)]
    by_rank = trainer.group.gather_values("average checks", own)
    return [Check(**check) for checks in by_rank for check in checks]


def _trials(trainer: Trainer, options: AveragingConfig) -> Iterator[Check]:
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
        yield _compare(step, average, expected, f"the average, in which this step is {share:.6g},")
        is_ready = options.ema_decay is not None or step == last_step
        with trainer.exported_weights():
            exported = copy_weights(module)
        yield _compare(step, exported, average if is_ready else weights, "the export")
        yield _compare(step, copy_weights(module), weights, "the model that goes on training")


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


def _compare(step: int, actual: Tensors, expected: Tensors, subject: str) -> Check:
    tolerance = TOLERANCES[trained_dtype(actual)]
    # A trial moves each entry by about 1, so a smaller result has the rounding of that size.
    errors = {
        name: gap / max(norm({name: expected[name]}), math.sqrt(expected[name].numel()), 1)
        for name, gap in gaps(actual, expected).items()
    }
    if not all(map(math.isfinite, errors.values())):
        return Check("average", step, None, tolerance, "not finite in a trial of the average")
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] <= tolerance:
        return Check("average", step, errors[worst], tolerance)
    detail = f"in a trial from made-up weights, {subject} is wrong, worst tensor {worst}"
    return Check("average", step, errors[worst], tolerance, detail, worst)
