"""Which examples a step takes. The shuffle is computed, so it needs no memory and no state."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pretrain.randomness import Keys, derive, stream

FEISTEL_ROUNDS = 8


@dataclass(frozen=True)
class Draws:
    """Examples by number, each with the key from which all its randomness derives."""

    indices: NDArray[np.int64]
    keys: Keys

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: NDArray[np.int64] | slice) -> Draws:
        return Draws(self.indices[rows], self.keys[rows])


def training_draws(seed: int, step: int, batch_size: int, example_count: int) -> Draws:
    """The next `batch_size` of an endless run of shuffled epochs. Steps count from 1."""
    positions = np.arange((step - 1) * batch_size, step * batch_size, dtype=np.int64)
    epochs, places = np.divmod(positions, example_count)
    indices = shuffle(places, example_count, derive(stream(seed, "order"), epochs))
    return Draws(indices, derive(stream(seed, "examples"), epochs, indices))


def evaluation_draws(seed: int, example_count: int, limit: int | None) -> Draws:
    """Each example once, or an evenly spaced `limit` of them, with the same keys every time."""
    count = min(example_count, limit or example_count)
    indices = np.arange(count, dtype=np.int64) * example_count // count
    return Draws(indices, derive(stream(seed, "evaluation"), indices))


def shuffle(places: NDArray[np.int64], size: int, keys: Keys) -> NDArray[np.int64]:
    """The element at each place of the permutation of range(size) that its key selects.

    A Feistel network permutes the numbers of a fixed bit width. Applying it again to any result
    that is out of range leaves a permutation of the range.
    """
    half_bits = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    half_mask = (np.uint64(1) << half_bits) - np.uint64(1)
    values = places.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half_bits, values[pending] & half_mask
        for round_number in range(FEISTEL_ROUNDS):
            left, right = right, left ^ (derive(keys[pending], round_number, right) & half_mask)
        values[pending] = (left << half_bits) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)
