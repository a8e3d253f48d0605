"""A step's token counts and logged losses, over all workers."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from pretrain.distributed.group import Group
from pretrain.errors import InputError


class StepTotals:
    def __init__(
        self, terms: Iterable[str], local_counts: Sequence[Mapping[str, int]], group: Group
    ) -> None:
        self.terms = list(terms)
        self.local_counts = local_counts
        for counts in local_counts:
            self._check_terms("counts", counts)
        # One allreduce sums each term's count, then each worker's number of micro-batches.
        message = [sum(int(counts[term]) for counts in local_counts) for term in self.terms]
        message += [len(local_counts) * (rank == group.rank) for rank in range(group.size)]
        totals = torch.tensor(message, dtype=torch.int64)
        group.sum_in_place({"counts": totals})
        self.counts = dict(zip(self.terms, totals.tolist(), strict=False))
        micro_batches_by_rank = totals[len(self.terms) :].tolist()
        self.micro_batch_count: int = sum(micro_batches_by_rank)
        self._first_row: int = sum(micro_batches_by_rank[: group.rank])
        self._cells: dict[tuple[int, int], Tensor] = {}
        self._on_host: HostCopy | None = None
        row_count = max(1, self.micro_batch_count)
        self._table = torch.zeros(row_count, len(self.terms), dtype=torch.float64)

    def divisors(self, index: int, normalization: str) -> dict[str, int]:
        """Return what a single device would divide micro-batch `index`'s summed losses by."""
        counts = {term: count for term, count in self.counts.items() if count}
        if normalization == "global":
            return counts
        # An empty sum is kept as a zero, because its backward pass may contain a collective.
        local = self.local_counts[index]
        return {term: self.micro_batch_count * max(1, int(local[term])) for term in counts}

    def _check_terms(self, kind: str, given: Mapping[str, object]) -> None:
        if given.keys() != set(self.terms):
            raise InputError(
                f"the objective has weights for {self.terms}, and {kind} for {list(given)}. "
                "Give every term a weight, a count and a summed loss."
            )

    def record(self, index: int, sums: Mapping[str, Tensor], divisors: Mapping[str, int]) -> None:
        self._check_terms("losses", sums)
        for term, divisor in divisors.items():
            if sums[term].ndim:
                shape = list(sums[term].shape)
                raise InputError(f"the loss '{term}' has shape {shape}. Return its sum.")
            cell = self._first_row + index, self.terms.index(term)
            self._cells[cell] = sums[term].detach().double() / divisor

    def start_host_copy(self) -> None:
        """Start copying the recorded losses from the device, without waiting for it."""
        if self._cells and not self._on_host:
            self._on_host = HostCopy(torch.stack(list(self._cells.values())))

    def losses(self) -> Tensor:
        """Return a row per micro-batch. Other workers' rows are zero, so the allreduce is exact."""
        self.start_host_copy()
        if self._on_host:
            rows, columns = map(list, zip(*self._cells, strict=True))
            self._table[rows, columns] = self._on_host.value()
        return self._table

    def term_losses(self) -> dict[str, float]:
        """Call this after summing `losses()`. `fsum` is exact, so row order does not matter."""
        return {
            term: math.fsum(column) if all(map(math.isfinite, column)) else math.nan
            for term, column in zip(self.terms, self._table.T.tolist(), strict=True)
        }


class HostCopy:
    """Copies a few numbers from the device without blocking. If the copy starts before the step's
    one synchronization, it needs no further wait."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=not tensor.is_cpu, copy=True)
        stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
        self._done = None if stream is None else stream.record_event()

    def value(self) -> Tensor:
        if self._done and not self._done.query():
            self._done.synchronize()
        return self._copy
