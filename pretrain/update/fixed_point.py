"""Gradients summed as integers, whose sum does not depend on the order of addition.

Every micro-batch is a virtual worker: its gradient is computed alone and rounded to int64. How the
micro-batches are spread over real workers then changes no bit of the result.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from pretrain.distributed.group import Group
from pretrain.distributed.shared_memory import SumBuffer
from pretrain.update.gradients import GradientSum, chunk_size
from pretrain.update.totals import HostCopy

FRACTION_BITS = 40
BITS_DROPPED_PER_RETRY = 16


class FixedPointSum(GradientSum):
    def __init__(self, parameters: Iterable[Parameter], group: Group, name: str = "") -> None:
        super().__init__(parameters, group, name)
        self.total = self._buffer.tensor
        size = chunk_size(self.flat)
        self._chunks = list(zip(self.flat.split(size), self.total.split(size), strict=True))
        self._rounded = torch.empty_like(self._chunks[0][1])
        self._fraction_bits = FRACTION_BITS
        self._entry_limit = 0
        # Entry 0 counts the micro-batches whose gradient was not finite. Entry 1 also counts those
        # that were out of range. This worker's counts are on the device, the sums on the host.
        self._local_overflows = self.total.new_zeros(2)
        self._summed_overflows = [0, 0]
        self._is_nested = False

    def _allocate(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        self._buffer = SumBuffer(size, torch.int64, device, self.group)
        return torch.zeros(size, dtype=dtype, device=device)

    def overlap_with_backward(self) -> None:
        raise ValueError("In bitwise mode a gradient is rounded first, so it cannot be sent early.")

    def nested(self, parameters: Iterable[Parameter], name: str) -> GradientSum:
        """The inner sum adds to our overflow counts, so the host need not read them mid-step."""
        inner = FixedPointSum(parameters, self.group, name)
        inner._fraction_bits, inner._local_overflows = self._fraction_bits, self._local_overflows
        inner._is_nested = True
        return inner

    def tries(self) -> Iterator[None]:
        """If a finite gradient is out of range, the step is repeated with fewer fraction bits."""
        self._fraction_bits = FRACTION_BITS
        yield
        while self._summed_overflows[1] and not self._summed_overflows[0]:
            self._fraction_bits -= BITS_DROPPED_PER_RETRY
            yield

    def begin(self, micro_batch_count: int, local_count: int = 0) -> int:
        super().begin(micro_batch_count, local_count)
        self.total.zero_()
        if not self._is_nested:
            self._local_overflows.zero_()
        virtual_worker_count = max(1, micro_batch_count)
        self._entry_limit = 2**63 // virtual_worker_count  # Below this, no sum can overflow.
        return virtual_worker_count

    def add(
        self, terms: Sequence[Tensor], scale: float, only_these_parameters: bool = False
    ) -> None:
        super().add(terms, scale, only_these_parameters)
        factor = 2.0**self._fraction_bits / scale  # It is a power of two, so scaling is exact.
        peak = torch.stack(torch.aminmax(self.flat)).abs().max().double()
        is_in_range = peak * factor < float(self._entry_limit)
        self._local_overflows += ~torch.stack([peak.isfinite(), is_in_range])
        if self._is_nested:
            # The rest of the step uses this sum, and wrapped integers could make it overflow.
            self.flat.masked_fill_(~is_in_range, 0)
        # After an overflow the total is wrong, which `confirm` reports.
        for gradient, total in self._chunks:
            total += self._rounded[: len(total)].copy_(gradient.mul_(factor).round_())
            gradient.zero_()

    def reduce(self, scale: float) -> Tensor:
        self._buffer.sum_in_place(self.name + "fixed point")
        self._overflows_on_host = HostCopy(self._local_overflows)
        for gradient, total in self._chunks:
            gradient.copy_(total).mul_(2.0**-self._fraction_bits)
        return self.flat

    def confirm(self, statistics: Mapping[str, Tensor]) -> bool:
        overflows = self._overflows_on_host.value()
        super().confirm({**statistics, "overflows": overflows})
        self._summed_overflows = overflows.tolist()
        if any(self._summed_overflows):
            self.flat.fill_(math.nan)
        return not any(self._summed_overflows)
