"""A stage of a run, in which the settings stay the same, and the plan of one of its steps."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal

import numpy as np

from pretrain.config.schema import Config
from pretrain.config.values import Ramp
from pretrain.data.examples.base import Draws, ExampleSet, with_scheduled
from pretrain.data.sampler.continuation import OrderedExamples
from pretrain.data.sampler.order import (
    DataOrder,
    EqualBatches,
    Sampler,
    SingleCorpusOrder,
    streams_of,
)
from pretrain.randomness import torch_seed
from pretrain.training.inputs import TrainingData

Unit = Literal["steps", "tokens", "epochs"]
MOST_STEPS = 2**62


@dataclass(frozen=True)
class BatchSizes:
    """The batch size as a function of the step: a constant, or a ramp with its length in steps."""

    start: int
    end: int
    first_step: int = 1
    length: int = 1  # The value is `end` from step `first_step + length` on.

    @classmethod
    def of(cls, setting: int | Ramp, first_step: int) -> BatchSizes:
        if not isinstance(setting, Ramp):
            return cls(setting, setting, first_step)
        assert setting.steps is not None
        return cls(int(setting.start), int(setting.to), first_step, setting.steps)

    def count(self, step: int) -> int:
        """The nearest whole number, in exact arithmetic."""
        done, rise = min(max(0, step - self.first_step), self.length), self.end - self.start
        moved = (2 * abs(rise) * done + self.length) // (2 * self.length)
        return self.start + (moved if rise > 0 else -moved)

    def equal_batches(self, first: int, end: int) -> list[EqualBatches]:
        """The batches of the steps from `first` up to, but not including, `end`."""
        groups = []
        while first < end:
            size = self.count(first)
            rest = range(first, min(end, self.first_step + self.length + 1))
            count = bisect_left(rest, True, key=lambda step: self.count(step) != size)
            groups.append(EqualBatches(size, end - first if size == self.end else count))
            first += groups[-1].batch_count
        return groups

    def total_before(self, step: int) -> int:
        """The sum of `count` over the steps from `first_step` up to, but not including, `step`."""
        steps, rise = step - self.first_step, self.end - self.start
        if not rise:
            return self.start * steps
        if steps < self.length:
            moved = self._moved_in(steps)
        else:
            moved = self._moved_in_ramp + abs(rise) * (steps - self.length)
        return self.start * steps + (moved if rise > 0 else -moved)

    @cached_property
    def _moved_in_ramp(self) -> int:
        return self._moved_in(self.length)

    def _moved_in(self, steps: int) -> int:
        """The sum of the distances from `start`, over the first `steps` steps of the ramp."""
        distance = abs(self.end - self.start)
        # Each change by one counts once for every step from the one in which it happens.
        happens_after = -(-np.arange(1, 2 * distance, 2) * self.length // (2 * distance))
        return int(np.maximum(0, steps - happens_after).sum())


@dataclass(frozen=True)
class Stage:
    """Consecutive steps with the same settings. `timeline.py` decides where each begins."""

    first_step: int
    config: Config  # The settings that hold in these steps.
    data: TrainingData
    period: OrderedExamples
    first_row: int  # The rows that the run has drawn or skipped before `first_step`.
    batch_sizes: BatchSizes
    # Each scheduled option of the objective, with the step in which its setting took effect.
    scheduled: Mapping[str, tuple[Any, int]]

    def rows_until(self, step: int) -> int:
        """The rows of this stage's steps before `step`."""
        return self.batch_sizes.total_before(step) - self.batch_sizes.total_before(self.first_step)

    def per_row(self, unit: Unit) -> Fraction:
        return self.data.mean_length if unit == "tokens" else Fraction(1, len(self.data.examples))

    def continued_at(self, step: int) -> Stage:
        return replace(self, first_step=step, first_row=self.first_row + self.rows_until(step))

    def with_fresh_order(self) -> Stage:
        """This stage, with every corpus at the start of its first epoch."""
        stage = replace(self, period=fresh_period(self.config, self.data, self.first_row))
        return stage.with_single_corpora() if self.config.data.one_corpus_per_batch else stage

    def with_single_corpora(self, first_batch: int = 0, skipped: int = 0) -> Stage:
        """This stage with one corpus in each batch. It begins with the batches that it skips."""
        step, sizes = self.first_step, self.batch_sizes
        batches = sizes.equal_batches(step, step + skipped) + sizes.equal_batches(step, MOST_STEPS)
        order = SingleCorpusOrder(self.period.order, self.first_row, batches, first_batch)
        return replace(self, period=replace(self.period, order=order))


def fresh_period(config: Config, data: TrainingData, first_row: int) -> OrderedExamples:
    streams = streams_of(len(data.examples), data.mix)
    return OrderedExamples(data.examples, DataOrder(config.seed, streams, first_row))


@dataclass(frozen=True)
class StepPlan:
    """The batch of one step. Nothing in it depends on the weights or on the workers."""

    number: int
    scheduled: Mapping[str, Any]  # The step's value of each scheduled option of the objective.
    sampler: Sampler
    stage: Stage

    @property
    def batch_size(self) -> int:
        return self.sampler.batch_size

    @property
    def max_length(self) -> int:
        return self.stage.config.data.max_length

    @property
    def settings(self) -> dict[str, float]:
        """The numbers that may change in the course of a run."""
        numbers = {key: v for key, v in self.scheduled.items() if isinstance(v, int | float)}
        return {"batch_size": self.batch_size, **numbers, "max_length": self.max_length}

    @property
    def examples(self) -> ExampleSet:
        return self.sampler.examples

    @property
    def micro_batch_count(self) -> int:
        return math.ceil(self.batch_size / self.sampler.micro_batch_size)

    def draws(self, rows: range | None = None) -> Draws:
        """The examples of the global batch, or of some consecutive rows of it."""
        return self.sampler.draws(rows)

    def rows(self, draws: Draws) -> Any:
        """The argument of the objective's `make_batch`."""
        return with_scheduled(self.examples.rows(draws), self.scheduled, draws)

    def dropout_seed(self, micro_batch_index: int) -> int:
        return torch_seed(self.stage.config.seed, "dropout", self.number, micro_batch_index)
