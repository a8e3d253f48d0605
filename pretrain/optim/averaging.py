"""An average of the weights, which a run exports in place of its last weights.

Training never reads the average. Every worker keeps it, so that any of them can evaluate or save.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from pretrain.config.optimizers import AverageRecord, AveragingConfig


class WeightAverage:
    """With `options` of None it holds nothing, and its methods do nothing."""

    def __init__(
        self, options: AveragingConfig | None, module: torch.nn.Module, step_count: int
    ) -> None:
        self._options, self._module, self._step_count = options, module, step_count
        # It is allocated now, so that a lack of memory shows at the start of the run, even if the
        # first weights are averaged near its end.
        self._averages: dict[Tensor, Tensor] = {
            parameter: parameter.detach().clone()
            for parameter in module.parameters()
            if options and parameter.requires_grad
        }

    def record(self, step: int) -> AverageRecord | None:
        return self._options.record(self._step_count, step) if self._options else None

    def is_exported(self, step: int) -> bool:
        return bool(self._options and self._options.is_exported(self._step_count, step))

    @torch.no_grad()
    def add(self, step: int) -> None:
        """Take in the weights after `step`, if it is one of the sampled steps."""
        if self._options is None:
            return
        steps = self._options.sampled_steps(self._step_count)
        if step not in steps:
            return
        count, decay = steps.index(step) + 1, self._options.ema_decay
        weights, averages = list(self._averages), list(self._averages.values())
        if count == 1:
            torch._foreach_copy_(averages, weights)
            return
        # Like Adam's moments, the moving average is debiased, so the initial weights have no part.
        fraction = 1 / count if decay is None else (1 - decay) / (1 - decay**count)
        torch._foreach_lerp_(averages, weights, fraction)

    def grow(self, table: Tensor, rows: Tensor) -> None:
        """Each row of `table` is now a copy of one of its old `rows`, and takes its average."""
        if table in self._averages:
            self._averages[table] = self._averages[table][rows]

    @torch.no_grad()
    def restore(self, averaged: torch.nn.Module) -> None:
        """`averaged` is a second copy of the module, whose weights are the stored average."""
        stored = dict(averaged.named_parameters())
        for name, parameter in self._module.named_parameters():
            if parameter in self._averages:
                self._averages[parameter].copy_(stored[name])

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Within the block, the module has the averaged weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for parameter, average in self._averages.items():
            weights = parameter.clone()
            parameter.copy_(average)
            average.copy_(weights)
