"""The learning rate as a function of the step. It equals that of transformers' schedules."""

import math
from collections.abc import Callable
from fractions import Fraction

from pretrain.config.schema import ScheduleConfig

DEFAULT_DECAY_RATIO = DEFAULT_WARMUP_RATIO = 0.1
LONGEST_DEFAULT_WARMUP = 10_000
# Each shape maps the part of the decay that is still to come, from 1 down to 0, to a factor.
_DECAY_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda remaining: remaining,
    "cosine": lambda remaining: math.sin(remaining * math.pi / 2) ** 2,
    "one_minus_sqrt": lambda remaining: 1 - math.sqrt(1 - remaining),
}


def continuing_rate(layer_count: int, width: int, is_embedding_model: bool) -> float:
    """The default peak for trained weights. docs/measurements.md has the runs that it fits."""
    rate = min(3e-4, 5e-5 * (12 * 768) / (layer_count * width))
    return float(f"{rate / 4 if is_embedding_model else rate:.0e}")


def default_warmup(total_steps: int) -> int:
    return min(_warmup_share(DEFAULT_WARMUP_RATIO, total_steps), LONGEST_DEFAULT_WARMUP)


def warmup_length(schedule: ScheduleConfig) -> int:
    if schedule.warmup_ratio is None:
        return schedule.warmup_steps or 0
    return _warmup_share(schedule.warmup_ratio, schedule.total_steps or 0)


def _warmup_share(ratio: float, total_steps: int) -> int:
    """The first step of a warm-up has a rate of 0, so a run of one step gets none."""
    return _steps_in(ratio, total_steps) if total_steps > 1 else 0


def _steps_in(ratio: float, total_steps: int) -> int:
    return math.ceil(Fraction(str(ratio)) * total_steps)


def _decay_length(schedule: ScheduleConfig) -> int:
    assert schedule.total_steps is not None
    after_warmup = max(1, schedule.total_steps - warmup_length(schedule))
    if schedule.name != "wsd":
        return after_warmup
    decay_ratio = schedule.decay_ratio or DEFAULT_DECAY_RATIO
    return min(after_warmup, schedule.decay_steps or _steps_in(decay_ratio, schedule.total_steps))


def first_different_rate(one: ScheduleConfig, other: ScheduleConfig, last_step: int) -> int | None:
    """A step up to `last_step` at which the two rates differ, or None if there is no such step.

    Between the steps where a warm-up or a decay begins or ends, each schedule is one smooth
    curve. Two such curves that agree on several steps at both ends are the same.
    """
    corners = {0, last_step}
    for schedule in (one, other):
        total = schedule.total_steps or 0
        corners |= {warmup_length(schedule), total - _decay_length(schedule), total}
    steps = {corner + offset for corner in corners for offset in range(-3, 5)}
    taken = sorted(step for step in steps if 1 <= step <= last_step)
    return next((s for s in taken if rate_factor(one, s) != rate_factor(other, s)), None)


def rate_factor(schedule: ScheduleConfig, step: int) -> float:
    """The learning rate at `step` as a fraction of the peak. With a warm-up, it is 0 at step 1."""
    assert schedule.total_steps is not None
    done, warmup = step - 1, warmup_length(schedule)
    if done < warmup:
        return done / warmup
    if schedule.name == "constant":
        return 1.0
    decay_steps = _decay_length(schedule)
    remaining = min(1.0, max(0.0, (schedule.total_steps - done) / decay_steps))
    shape = (schedule.decay_shape or "linear") if schedule.name == "wsd" else schedule.name
    factor = _DECAY_SHAPES[shape](remaining)
    # In this form the floor changes no bit of the rate before the decay.
    return factor + (schedule.final_ratio or 0) * (1 - factor)
