"""Which examples a step has, and which of its micro-batches each worker takes.

A worker never looks at the whole global batch, so its work does not grow with the cluster. The
batch is divided into windows of a fixed number of micro-batches. Rows are sorted by length within a
window, which saves padding. A worker examines only the windows that hold its micro-batches.
"""

import heapq
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pretrain.data.examples.base import Draws, ExampleSet
from pretrain.data.sampler.order import DataOrder

WINDOW_MICRO_BATCHES = 16


class Assignment(NamedTuple):
    """One micro-batch, before any text is read."""

    number: int  # This is its index in the step, whichever worker has it.
    rows: NDArray[np.int64]  # These are the positions of its examples in the global batch.
    draws: Draws


@dataclass(frozen=True)
class Sampler:
    """The global batch of one step."""

    order: DataOrder
    first_row: int  # The number of rows that the run has drawn or skipped before this batch.
    batch_size: int
    micro_batch_size: int
    sorts_by_length: bool
    examples: ExampleSet

    def draws(self, rows: range | None = None) -> Draws:
        """The global batch, or some consecutive rows of it."""
        rows = range(self.batch_size) if rows is None else rows
        return self.order.draws(self.first_row + rows.start, len(rows))

    def assignments(self, rank: int, worker_count: int) -> list[Assignment]:
        count = math.ceil(self.batch_size / self.micro_batch_size)
        if count <= WINDOW_MICRO_BATCHES:
            assignments, costs = self._window(0)
            return [assignments[number] for number in assign_to_workers(costs, worker_count)[rank]]
        # Each worker takes consecutive micro-batches. They alternate between long and short ones,
        # so that all workers have about the same load.
        first, end = (math.ceil(count * r / worker_count) for r in (rank, rank + 1))
        share = []
        for window in range(first // WINDOW_MICRO_BATCHES, math.ceil(end / WINDOW_MICRO_BATCHES)):
            assignments, offset = self._window(window)[0], window * WINDOW_MICRO_BATCHES
            for position in range(max(first - offset, 0), min(end - offset, len(assignments))):
                share.append(assignments[-1 - position // 2 if position % 2 else position // 2])
        return share

    def _window(self, window: int) -> tuple[list[Assignment], list[int]]:
        """Return the window's micro-batches, longest first, and their padded token counts."""
        size = WINDOW_MICRO_BATCHES * self.micro_batch_size
        rows = range(window * size, min((window + 1) * size, self.batch_size))
        draws = self.draws(rows)
        lengths = getattr(self.examples, "estimate_lengths", self.examples.lengths)(draws)
        micro_batches = split_micro_batches(lengths, self.micro_batch_size, self.sorts_by_length)
        assignments = [
            Assignment(number, rows.start + chosen, draws[chosen])
            for number, chosen in enumerate(micro_batches, window * WINDOW_MICRO_BATCHES)
        ]
        return assignments, [len(chosen) * int(lengths[chosen].max()) for chosen in micro_batches]


def split_micro_batches(
    lengths: NDArray[np.int64], micro_batch_size: int, by_length: bool
) -> list[NDArray[np.int64]]:
    """This never sees the worker count, so padding and dropout are the same on any cluster."""
    order = np.argsort(-lengths, kind="stable") if by_length else np.arange(len(lengths))
    return np.split(order, range(micro_batch_size, len(order), micro_batch_size))


def assign_to_workers(costs: list[int], worker_count: int) -> list[list[int]]:
    """Give each micro-batch, from the most expensive down, to the least loaded worker."""
    assigned: list[list[int]] = [[] for _ in range(worker_count)]
    loads = [(0, rank) for rank in range(worker_count)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, rank = loads[0]
        assigned[rank].append(index)
        heapq.heapreplace(loads, (load + costs[index], rank))
    return assigned
