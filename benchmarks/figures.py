"""How the benchmarks print what they measured."""

from __future__ import annotations

import statistics
from collections.abc import Sequence


def spread(values: Sequence[float], style: str) -> str:
    """The median, and the quartiles."""
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{median:{style}} ({low:{style}} to {high:{style}})"
