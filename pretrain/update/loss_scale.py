"""The factor that keeps small fp16 gradients from flushing to zero.

Every worker sees the same summed gradient and so makes the same changes: no message is needed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

GROWTH_INTERVAL_STEPS = 2000
MIN_SCALE = 2.0**-8
MAX_SCALE = 2.0**24


@dataclass
class LossScale:
    scale: float = 2.0**16  # A power of two, so that applying and removing it rounds nothing.
    steps_since_change: int = 0

    def halvings(self) -> Iterator[float]:
        """The scales at which to try a step, until one does not overflow."""
        scale = self.scale
        yield scale
        while (scale := scale / 2) >= MIN_SCALE:
            yield scale

    def record_success(self, scale: float) -> None:
        self.steps_since_change = self.steps_since_change + 1 if scale == self.scale else 0
        self.scale = scale
        if self.steps_since_change >= GROWTH_INTERVAL_STEPS:
            self.scale, self.steps_since_change = min(2 * scale, MAX_SCALE), 0
