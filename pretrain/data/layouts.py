"""Cutting a corpus into numbered spans, each of which becomes one example."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pretrain.data.corpus import Corpus
from pretrain.data.shard import Shard, map_array
from pretrain.storage import build_once

Indices = NDArray[np.int64]
_LINES_AT_ONCE = 1 << 20


class Layout(Protocol):
    span_count: int
    split_line_count: int

    def bounds(self, indices: Indices) -> tuple[Indices, Indices]:
        """Where in the corpus each of these spans starts and ends."""


class Blocks:
    """Spans of equal length, across line, document and file ends. Only the last may be short."""

    split_line_count = 0

    def __init__(self, corpus: Corpus, capacity: int) -> None:
        self.capacity = capacity
        self.end = corpus.length - 1  # The row supplies the last document's separator.
        self.span_count = -(-self.end // capacity)

    def bounds(self, indices: Indices) -> tuple[Indices, Indices]:
        starts = indices * self.capacity
        return starts, np.minimum(starts + self.capacity, self.end)


class Lines:
    """A span for each line, and as many as it takes for a long one."""

    def __init__(self, corpus: Corpus, capacity: int) -> None:
        self.corpus = corpus
        self.capacity = capacity
        self.indexes = [self._index(shard) for shard in corpus.shards]
        self.first_spans = np.cumsum([0, *(self._span_ends(i)[-1] for i in self.indexes)])
        self.span_count = int(self.first_spans[-1])
        self.split_line_count = sum(int((i / "split_lines").read_text()) for i in self.indexes)

    def _index(self, shard: Shard) -> Path:
        """Store the running count of spans by line, so that a start costs the same at any size."""

        def write(folder: Path) -> None:
            totals: Counter[str] = Counter()
            with (folder / "span_ends.bin").open("wb") as file:
                for first in range(0, len(shard.lines), _LINES_AT_ONCE):
                    starts, ends = shard.lines[first : first + _LINES_AT_ONCE].T
                    spans = -((starts - ends) // self.capacity)
                    file.write((totals["spans"] + np.cumsum(spans)).astype("<i8").tobytes())
                    totals.update(spans=int(spans.sum()), split=int((spans > 1).sum()))
            (folder / "split_lines").write_text(str(totals["split"]))

        return build_once(shard.folder / f"lines-of-{self.capacity}", write)

    @staticmethod
    def _span_ends(index: Path) -> Indices:
        return map_array(index / "span_ends.bin", "<i8")

    def bounds(self, indices: Indices) -> tuple[Indices, Indices]:
        starts, ends = np.empty_like(indices), np.empty_like(indices)
        shard_numbers = np.searchsorted(self.first_spans, indices, side="right") - 1
        for number in np.unique(shard_numbers):
            here = shard_numbers == number
            spans = indices[here] - self.first_spans[number]
            span_ends = self._span_ends(self.indexes[number])
            lines = np.searchsorted(span_ends, spans, side="right")
            part = spans - np.where(lines > 0, span_ends[lines - 1], 0)
            offset = self.corpus.shard_starts[number]
            line_starts, line_ends = (self.corpus.shards[number].lines[lines] + offset).T
            starts[here] = line_starts + part * self.capacity
            ends[here] = np.minimum(starts[here] + self.capacity, line_ends)
        return starts, ends


LAYOUTS: dict[str, type[Blocks | Lines]] = {"blocks": Blocks, "lines": Lines}
