"""Which examples a step has, and which of its micro-batches each worker takes.

Each corpus goes through endless shuffled epochs, and the corpora are drawn from by weight. The
order is a pure function of the seed and a row's number, so any step's batch is computed directly.

A worker never looks at the whole global batch, so its work does not grow with the cluster. The
batch is divided into windows of a fixed number of micro-batches. Rows are sorted by length within a
window, which saves padding. A worker examines only the windows that hold its micro-batches.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pretrain.data.examples.base import Draws, ExampleSet
from pretrain.randomness import Keys, branch, derive, stream, uniform

FEISTEL_ROUNDS = 8
FRACTION_BITS = 40  # Fractions are fixed-point numbers, so the arithmetic is exact at any step.
WINDOW_MICRO_BATCHES = 16


class MixComponent(NamedTuple):
    name: str
    example_count: int
    weight: float


class Stream(NamedTuple):
    """The endless shuffled epochs of one corpus, or of all corpora if they have no weights."""

    name: str  # It is empty if the corpora have no weights.
    weight: float
    size: int  # The examples in one epoch.
    offset: int  # The index of the first of them.
    start: int = 0  # The position in the epochs at which the stream begins.
    # After the text has been cut anew, the examples that complete the interrupted epoch come
    # before all others. These are their count, and the index of the first of them.
    unseen_count: int = 0
    unseen_offset: int = 0


def streams_of(example_count: int, mix: Sequence[MixComponent]) -> list[Stream]:
    """An empty mix means a single stream. Examples are numbered in the order of `mix`."""
    offsets = accumulate((component.example_count for component in mix), initial=0)
    streams = [
        Stream(c.name, c.weight, c.example_count, n) for c, n in zip(mix, offsets, strict=False)
    ]
    return streams or [Stream("", 1.0, example_count, 0)]


class DataOrder:
    """Which example each row of the run has, from `first_row` on.

    The rows are divided among the streams as evenly as whole numbers allow, so every batch has
    nearly the exact proportions.
    """

    def __init__(self, seed: int, streams: Sequence[Stream], first_row: int = 0) -> None:
        self.seed, self.streams, self.first_row = seed, streams, first_row
        weights = [Fraction(each.weight) for each in streams]
        # Each stream takes this fraction of the rows that the streams before it have left.
        remaining = zip(weights, list(accumulate(reversed(weights)))[::-1], strict=True)
        self._fractions = [round(weight / rest * 2**FRACTION_BITS) for weight, rest in remaining]
        self._table = np.array([each[2:] for each in streams], np.int64)
        names = [f" of {each.name}" if each.name else "" for each in streams]
        self._order_keys = np.concatenate([stream(seed, f"order{name}") for name in names])
        self._example_keys = np.concatenate([stream(seed, f"examples{name}") for name in names])

    def draws(self, first: int, count: int) -> Draws:
        first -= self.first_row
        if len(self.streams) == 1:
            return self.draws_from(np.zeros(count, np.int64), first + np.arange(count))
        return self.draws_from(*_assign_to_corpora(first, count, self._fractions))

    def drawn_before(self, row: int) -> list[int]:
        """How many examples each stream has supplied, from `first_row` up to `row`."""
        return self.shares_of(row - self.first_row)

    def shares_of(self, turn_count: int) -> list[int]:
        """How many of the first turns each stream takes."""
        counts, left = [], turn_count
        for fraction in self._fractions:
            counts.append(_rounded_share(left, fraction)[0])
            left -= counts[-1]
        return counts

    def draws_from(self, streams: NDArray[np.int64], positions: NDArray[np.int64]) -> Draws:
        """A position counts from the stream's beginning. One below 0 lies before that."""
        sizes, offsets, starts, unseen_counts, unseen_offsets = self._table[streams].T
        order_keys, example_keys = self._order_keys[streams], self._example_keys[streams]
        is_unseen = (positions >= 0) & (positions < unseen_counts)
        in_epochs = np.where(is_unseen, 0, starts + positions - unseen_counts)
        draws = draws_at(in_epochs, sizes, order_keys, example_keys)
        indices, keys = offsets + draws.indices, draws.keys
        if is_unseen.any():
            counts, starts = unseen_counts[is_unseen], starts[is_unseen]
            order_keys = derive(branch(order_keys[is_unseen], "unseen"), starts, counts)
            shuffled = shuffle(positions[is_unseen], counts, order_keys)
            indices[is_unseen] = unseen_offsets[is_unseen] + shuffled
            keys[is_unseen] = derive(
                branch(example_keys[is_unseen], "unseen"), starts, counts, shuffled
            )
        return Draws(indices, keys)


def _rounded_share(row_count: int, fraction: int) -> tuple[int, int]:
    """Return the rounded product, and the remainder that the rounding leaves."""
    return divmod(row_count * fraction + (1 << FRACTION_BITS - 1), 1 << FRACTION_BITS)


def _assign_to_corpora(
    first: int, count: int, fractions: list[int]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the corpus of each of `count` examples from `first` on, and its position there."""
    corpora, positions, rows_left = [0] * count, [0] * count, list(range(count))
    for corpus, fraction in enumerate(fractions):
        # A corpus takes a row wherever its rounded running total rises by one.
        taken, remainder = _rounded_share(first, fraction)
        for rise in range((remainder + len(rows_left) * fraction) >> FRACTION_BITS, 0, -1):
            row = rows_left.pop(((rise << FRACTION_BITS) - remainder - 1) // fraction)
            corpora[row], positions[row] = corpus, taken + rise - 1
        first -= taken
    return np.array(corpora, np.int64), np.array(positions, np.int64)


class EqualBatches(NamedTuple):
    """Consecutive batches of one size."""

    size: int
    batch_count: int


class SingleCorpusOrder(DataOrder):
    """Draws each batch from one corpus, for `data.one_corpus_per_batch`.

    The corpora take turns by batch, in the way in which they otherwise take turns by row. Where a
    corpus stands then depends on the sizes of the batches that it has had. Batches of one size are
    counted together, so finding that position does not take longer as the run goes on.
    """

    def __init__(
        self,
        order: DataOrder,
        first_row: int,
        batches: Sequence[EqualBatches],
        first_batch: int = 0,
    ) -> None:
        """Go on from where `order` stands at `first_row`, which begins batch `first_batch`.

        The last of `batches` goes on without end.
        """
        super().__init__(order.seed, order.streams, first_row)
        self._drawn_at_start = order.drawn_before(first_row)
        self._sizes = [size for size, _ in batches]
        self._first_batches = list(accumulate((n for _, n in batches[:-1]), initial=first_batch))
        self._first_rows = list(accumulate((s * n for s, n in batches[:-1]), initial=first_row))

    def batch_at(self, row: int) -> int:
        """The number of the batch that has this row. Skipped batches count too."""
        return self._locate(row)[1]

    def draws(self, first: int, count: int) -> Draws:
        """The rows must be of one batch."""
        _, batch, position = self._locate(first)
        stream = int(np.argmax(np.subtract(self.shares_of(batch + 1), self.shares_of(batch))))
        start = self.drawn_before(first - position)[stream] + position
        return self.draws_from(np.full(count, stream), start + np.arange(count))

    def drawn_before(self, row: int) -> list[int]:
        """`row` must be the first of a batch."""
        group, batch, _ = self._locate(row)
        return self._advanced(self._drawn_before_groups[group], group, batch)

    def _locate(self, row: int) -> tuple[int, int, int]:
        """Return the row's group of equal batches, its batch, and its position in that batch."""
        group = bisect_right(self._first_rows, row) - 1
        batches, position = divmod(row - self._first_rows[group], self._sizes[group])
        return group, self._first_batches[group] + batches, position

    @cached_property
    def _drawn_before_groups(self) -> list[list[int]]:
        drawn = [self._drawn_at_start]
        for group, end in enumerate(self._first_batches[1:]):
            drawn.append(self._advanced(drawn[-1], group, end))
        return drawn

    def _advanced(self, drawn: list[int], group: int, end: int) -> list[int]:
        """Add to `drawn` the rows of a group's batches up to, but not including, batch `end`."""
        turns = zip(self.shares_of(self._first_batches[group]), self.shares_of(end), strict=True)
        return [
            count + (after - before) * self._sizes[group]
            for count, (before, after) in zip(drawn, turns, strict=True)
        ]


def training_draws(seed: int, step: int, batch_size: int, example_count: int) -> Draws:
    """A step's batch, if all batches have one size and there is no mix. Steps count from 1."""
    return DataOrder(seed, streams_of(example_count, [])).draws((step - 1) * batch_size, batch_size)


def draws_at(
    positions: NDArray[np.int64],
    example_count: int | NDArray[np.int64],
    order_key: Keys,
    example_key: Keys,
) -> Draws:
    """Each argument after `positions` is either a single value, or one value per position."""
    epochs, in_epoch = np.divmod(positions, example_count)
    indices = shuffle(in_epoch, example_count, derive(order_key, epochs))
    return Draws(indices, derive(example_key, epochs, indices))


def evaluation_draws(seed: int, example_count: int, limit: int | None) -> Draws:
    """Draw each example once, or `limit` evenly spaced ones, with the same keys every time."""
    count = min(example_count, limit or example_count)
    indices = np.arange(count, dtype=np.int64) * example_count // count
    return Draws(indices, derive(stream(seed, "evaluation"), indices))


def shuffle(
    positions: NDArray[np.int64], size: int | NDArray[np.int64], keys: Keys
) -> NDArray[np.int64]:
    """The element at each position of the permutation of range(size) that its key selects.

    A Feistel network permutes the numbers of a fixed bit width. Applying it again to any result
    that is out of range leaves a permutation of the range.
    """
    sizes = np.broadcast_to(size, positions.shape).astype(np.uint64)
    bit_counts = np.frexp(sizes - np.uint64(1))[1]
    half_bits = np.maximum(2, (bit_counts + 1) // 2).astype(np.uint64)
    round_keys = derive(keys[None, :], np.arange(FEISTEL_ROUNDS)[:, None])
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        bits = half_bits[pending]
        half_mask = (np.uint64(1) << bits) - np.uint64(1)
        left, right = values[pending] >> bits, values[pending] & half_mask
        for round_key in round_keys[:, pending]:
            left, right = right, left ^ (derive(round_key, right) & half_mask)
        values[pending] = (left << bits) | right
        pending = pending[values[pending] >= sizes[pending]]
    return values.astype(np.int64)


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
        draws = self.order.draws(self.first_row + rows.start, len(rows))
        return replace(draws, quantiles=self._quantiles(rows))

    def _quantiles(self, rows: range) -> NDArray[np.float64]:
        """A stride near the golden section spreads neighbouring rows out. The random offset makes
        each row's value uniform, and so independent of its corpus."""
        size = self.batch_size
        stride = next(n for n in range(round(0.618 * size), size + 1) if math.gcd(n, size) == 1)
        offset = uniform(derive(stream(self.order.seed, "quantiles"), self.first_row))
        return (np.arange(rows.start, rows.stop) * stride % size / size + offset) % 1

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
    """Give each task's index, from the most expensive down, to the least loaded worker."""
    assigned: list[list[int]] = [[] for _ in range(worker_count)]
    loads = [(0, rank) for rank in range(worker_count)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, rank = loads[0]
        assigned[rank].append(index)
        heapq.heapreplace(loads, (load + costs[index], rank))
    return assigned
