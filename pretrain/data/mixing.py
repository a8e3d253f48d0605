"""Drawing from several corpora by weight, as a function of the step alone.

The run's examples are dealt to the corpora as evenly as whole numbers allow, so every batch has
nearly the exact shares. Each corpus goes through shuffled epochs of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from pretrain.data.order import Draws, shuffle, training_draws
from pretrain.randomness import derive, stream

SHARE_BITS = 40


class Ingredient(NamedTuple):
    name: str
    example_count: int
    weight: float


def mixed_draws(
    seed: int, step: int, batch_size: int, example_count: int, mix: Sequence[Ingredient] = ()
) -> Draws:
    """The corpora's examples are numbered on, in the order of `mix`. With none, there is one."""
    if not mix:
        return training_draws(seed, step, batch_size, example_count)
    draws = Draws(np.empty(batch_size, np.int64), np.empty(batch_size, np.uint64))
    rows, first, offset = np.arange(batch_size), (step - 1) * batch_size, 0
    for number, (name, size, weight) in enumerate(mix):
        # Of the examples that the corpora before it left, numbered from `first`, it takes a share.
        share = Fraction(weight) / sum(Fraction(other.weight) for other in mix[number:])
        numerator = round(share * 2**SHARE_BITS)
        taken, remainder = divmod(first * numerator + 2 ** (SHARE_BITS - 1), 2**SHARE_BITS)
        running = (remainder + np.arange(len(rows) + 1) * numerator) >> SHARE_BITS
        is_own = np.diff(running) > 0
        epochs, places = np.divmod(taken + running[:-1][is_own], size)
        indices = shuffle(places, size, derive(stream(seed, f"order of {name}"), epochs))
        draws.indices[rows[is_own]] = offset + indices
        draws.keys[rows[is_own]] = derive(stream(seed, f"examples of {name}"), epochs, indices)
        rows, first, offset = rows[~is_own], first - taken, offset + size
    return draws
