"""Several shards, read as one stream of tokens."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pretrain.data.shard import Shard
from pretrain.storage import value_digest

Bounds = tuple[int, int]  # A start and an end in the stream.


class Span(NamedTuple):
    tokens: NDArray[np.int64]
    word_starts: NDArray[np.bool_]


class Corpus:
    def __init__(self, shards: Sequence[Shard], part_sizes: Sequence[int] = ()) -> None:
        """`part_sizes`, if it joins several corpora, is how many of the shards each one has."""
        self.counts: Counter[str] = Counter(files=len(shards))
        for shard in shards:
            self.counts.update(shard.counts)
        self.shards = [shard for shard in shards if shard.length]
        self.shard_starts = np.cumsum([0, *(shard.length for shard in self.shards)])
        self.length = int(self.shard_starts[-1])
        firsts = np.cumsum([0, *(part_sizes or [len(shards)])])
        self.part_starts = np.cumsum([0, *(shard.length for shard in shards)])[firsts]
        self.first_documents = np.cumsum([0, *(shard.counts["documents"] for shard in self.shards)])
        # Of the tokens, not the paths: a corpus that was moved or re-saved is the same corpus.
        self.digest = value_digest([shard.digest for shard in self.shards])

    def _parts(self, start: int, end: int) -> Iterator[tuple[Shard, int, Bounds]]:
        """Each shard that the range touches, with its offset and the range within it."""
        first = _shard_holding(self.shard_starts, start)
        for index in range(first, int(np.searchsorted(self.shard_starts, end, side="left"))):
            shard, offset = self.shards[index], int(self.shard_starts[index])
            yield shard, offset, (max(start - offset, 0), min(end - offset, shard.length))

    def read(self, start: int, end: int) -> Span:
        parts = [(s.tokens(*b), s.word_starts(*b)) for s, _, b in self._parts(start, end)]
        return Span(*map(np.concatenate, zip(*parts, strict=True)))

    def word_starts_inside(self, start: int, end: int) -> NDArray[np.int64]:
        """Where words begin, after `start` and before `end`."""
        return start + 1 + np.flatnonzero(self.read(start, end).word_starts[1:])

    def line_starts_inside(self, start: int, end: int) -> NDArray[np.int64]:
        """Where lines begin, after `start` and before `end`."""
        found = np.concatenate(
            [
                offset + shard.lines[shard.line_at(low) : shard.line_at(high) + 1, 0]
                for shard, offset, (low, high) in self._parts(start, end)
            ]
        )
        return found[(found > start) & (found < end)]

    def document_at(self, position: int) -> int:
        index = _shard_holding(self.shard_starts, position)
        shard = self.shards[index]
        line = shard.line_at(position - int(self.shard_starts[index]))
        return int(
            self.first_documents[index] + np.searchsorted(shard.document_ends, line, "right")
        )

    def lines_of(self, document: int) -> list[Bounds]:
        index = _shard_holding(self.first_documents, document)
        shard, own = self.shards[index], document - int(self.first_documents[index])
        first = shard.document_ends[own - 1] if own else 0
        lines = shard.lines[first : shard.document_ends[own]] + self.shard_starts[index]
        return [(start, end) for start, end in lines.tolist()]


def _shard_holding(firsts: NDArray[np.int64], number: int) -> int:
    """`firsts` holds each shard's first token or document, in the corpus's numbering."""
    return int(np.searchsorted(firsts, number, side="right")) - 1
