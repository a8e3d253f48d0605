"""What both kinds of distillation have: a teacher that is run, and never trained or saved.

The teacher is itself an objective, so probes score it as they would in a run of its own.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from pretrain.data.tokenizer.base import Tokenizer
from pretrain.objectives.base import Objective

TEACHER_KEY = "objective.teacher"


class Distillation(Objective):
    teacher_tokenizer: Tokenizer
    # The teacher's time is added to this unless it is None. Measuring it makes the host wait.
    teacher_seconds: float | None = None

    @property
    def teacher(self) -> Any:
        return self.frozen["teacher"]

    def frozen_networks(self) -> list[Any]:
        return [self.teacher.networks()[""]]

    def stored_bytes(self) -> int:
        """The size of what the teacher computes only once for an example, or else 0."""
        return 0

    def store_targets(self, folder: Path, is_bitwise: bool) -> None:
        """From now on, keep that in `folder`, which belongs to this teacher and this precision."""

    @contextmanager
    def teaching(self) -> Iterator[None]:
        """The teacher runs only within this block."""
        started = self._now()
        with torch.no_grad():
            yield
        if self.teacher_seconds is not None:
            self.teacher_seconds += self._now() - started

    def _now(self) -> float:
        if self.teacher_seconds is not None and next(self.parameters()).is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()
