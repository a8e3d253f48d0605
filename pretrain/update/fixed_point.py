"""Gradients summed as integers, whose sum does not depend on the order of addition.

Every micro-batch is a virtual worker: its gradient is computed alone and rounded to int64. How the
micro-batches are spread over real workers then changes no bit of the result.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from pretrain.distributed.group import Group
from pretrain.update.gradients import GradientSum, chunk_size

FRACTION_BITS = 40
BITS_GIVEN_UP_PER_TRY = 16


class FixedPointSum(GradientSum):
    def __init__(self, parameters: Iterable[Parameter], group: Group, name: str = "") -> None:
        super().__init__(parameters, group, name)
        self.total = torch.zeros_like(self.flat, dtype=torch.int64)
        size = chunk_size(self.flat)
        self._chunks = list(zip(self.flat.split(size), self.total.split(size), strict=True))
        self._rounded = torch.empty_like(self._chunks[0][1])
        self._fraction_bits = FRACTION_BITS
        self._entry_limit = 0
        # How many micro-batches had a gradient that was not finite, and how many a too large one.
        self._faults = torch.zeros(2, dtype=torch.int64)

    def tries(self) -> Iterator[None]:
        """A finite gradient that is out of range is replayed with fewer bits after the point."""
        self._fraction_bits = FRACTION_BITS
        yield
        while self._faults[1] and not self._faults[0]:
            self._fraction_bits -= BITS_GIVEN_UP_PER_TRY
            yield

    def begin(self, micro_batch_count: int) -> int:
        super().begin(micro_batch_count)
        self.total.zero_()
        self._faults.zero_()
        virtual_worker_count = max(1, micro_batch_count)
        self._entry_limit = 2**63 // virtual_worker_count  # Below this, no sum can wrap round.
        return virtual_worker_count

    def add(self, terms: Sequence[Tensor], scale: float, only_own_parameters: bool = False) -> None:
        super().add(terms, scale, only_own_parameters)
        factor = 2.0**self._fraction_bits / scale  # A power of two: multiplying rounds nothing.
        peak = torch.stack(torch.aminmax(self.flat)).abs().max().item()
        if not peak * factor < self._entry_limit:
            self._faults[int(math.isfinite(peak))] += 1
            self.flat.zero_()
            return
        for gradient, total in self._chunks:
            total += self._rounded[: len(total)].copy_(gradient.mul_(factor).round_())
            gradient.zero_()

    def _sum_over_workers(self, scale: float, alongside: Mapping[str, Tensor]) -> None:
        self._sum_in_place({"fixed point": self.total, "faults": self._faults, **alongside})
        if self._faults.any():
            self.flat.fill_(math.nan)  # From here on, as a non-finite sum of floats.
            return
        for gradient, total in self._chunks:
            gradient.copy_(total).mul_(2.0**-self._fraction_bits)
