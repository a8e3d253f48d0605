"""The batch size as a function of the step: a constant, or a ramp with its length in steps."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pretrain.config.values import Ramp
from pretrain.data.sampler.single_corpus import EqualBatches


@dataclass(frozen=True)
class BatchSizes:
    start: int
    end: int
    first_step: int = 1
    length: int = 1  # The value is `end` from step `first_step + length` on.

    @classmethod
    def of(cls, setting: int | Ramp, first_step: int) -> "BatchSizes":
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
