"""Stops all workers after the same step, when any of them has a reason to."""

import math
import os
import time
from pathlib import Path

import torch
from torch import Tensor

from pretrain.checkpoint.output_folder import STOP_FILE
from pretrain.config.schema import Config
from pretrain.distributed.group import Group
from pretrain.distributed.slurm import allocation_end
from pretrain.signals import StopRequest

HOSTS_CHANGED = "a change of hosts"
_REASONS = ("a signal", "the stop file", "the time limit", "the allocation's end", HOSTS_CHANGED)


class EvaluationStoppedError(Exception):
    pass


class StopControl:
    def __init__(
        self, config: Config, group: Group, request: StopRequest, started_at: float
    ) -> None:
        self.group = group
        self.request = request
        self.stop_file = Path(config.output_dir) / STOP_FILE
        # No deadline counts before the first step, or a run with a short limit would never end.
        self.has_progressed = False
        self._flags = torch.zeros(len(_REASONS), dtype=torch.int64)
        execution = config.execution
        self._time_limit = execution.deadline(started_at)
        self._allocation_limit = math.inf
        if group.rank == 0 and (end := allocation_end()):
            margin = min(execution.stop_margin_seconds, (end - time.time()) / 2)
            self._allocation_limit = end - margin

    def stop_flags(self) -> dict[str, Tensor]:
        """One flag for each reason. After they are summed over the workers, all have `reason`."""
        is_first = self.group.rank == 0  # Only worker 0 looks at the disk and the clock.
        now = time.time() if is_first and self.has_progressed else -math.inf
        flags = [
            self.request.is_set,
            is_first and os.path.exists(self.stop_file),
            now > self._time_limit,
            now > self._allocation_limit,
            self.group.hosts_have_changed,
        ]
        self._flags = torch.tensor(flags, dtype=torch.int64) + (self._flags > 0)
        return {"stop": self._flags}

    @property
    def reason(self) -> str | None:
        counts = self._flags.tolist()
        return next((reason for reason, n in zip(_REASONS, counts, strict=True) if n), None)

    def interrupt_evaluation(self) -> None:
        """Every worker must call this at the same point of the evaluation."""
        self.group.sum_in_place(self.stop_flags())
        if self.reason:
            raise EvaluationStoppedError
