"""Several shards, read as one stream of tokens."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pretrain.data.store.shard import Shard
from pretrain.files import value_digest

Bounds = tuple[int, int]  # These are a start and an end position in the stream.


class Span(NamedTuple):
    tokens: NDArray[np.int64]
    word_starts: NDArray[np.bool_]


class PairRecord(NamedTuple):
    anchor: Bounds
    positives: list[Bounds]
    negatives: list[Bounds]


class Corpus:
    def __init__(self, shards: Sequence[Shard], shard_counts: Sequence[int] = ()) -> None:
        """If this joins several named corpora, `shard_counts` is the number of shards of each."""
        self.counts: Counter[str] = Counter(files=len(shards))
        for shard in shards:
            self.counts.update(shard.counts)
        self.shards = [shard for shard in shards if shard.length]
        self.shard_starts = np.cumsum([0, *(shard.length for shard in self.shards)])
        self.length = int(self.shard_starts[-1])
        firsts = np.cumsum([0, *(shard_counts or [len(shards)])])
        self.corpus_starts = np.cumsum([0, *(shard.length for shard in shards)])[firsts]
        self.first_documents = np.cumsum([0, *(shard.counts["documents"] for shard in self.shards)])
        # Searching for a single number is much faster in a list than in an array.
        self._starts: list[int] = self.shard_starts.tolist()
        self._first_documents: list[int] = self.first_documents.tolist()
        # This covers tokens and not paths, so moving or re-saving a corpus does not change it.
        self.digest = value_digest([shard.digest for shard in self.shards])

    def named_corpora(self) -> Iterator[tuple[int, "Corpus"]]:
        """Each of the joined corpora that has any text, with the position at which it starts."""
        for first, end in pairwise(np.searchsorted(self.shard_starts, self.corpus_starts).tolist()):
            if first < end:
                yield self._starts[first], Corpus(self.shards[first:end])

    def overlaps(self, start: int, end: int) -> Iterator[tuple[Shard, int, Bounds]]:
        """Each shard that the range touches, with its offset and the range within it."""
        for index in range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, end)):
            shard, offset = self.shards[index], self._starts[index]
            yield shard, offset, (max(start - offset, 0), min(end - offset, shard.length))

    def shard_at(self, position: int) -> Shard:
        return self.shards[bisect_right(self._starts, position) - 1]

    def read(self, start: int, end: int) -> Span:
        spans = [Span(s.tokens(*b), s.word_starts(*b)) for s, _, b in self.overlaps(start, end)]
        return spans[0] if len(spans) == 1 else Span(*map(np.concatenate, zip(*spans, strict=True)))

    def word_starts_inside(self, start: int, end: int) -> NDArray[np.int64]:
        """The positions at which words begin, after `start` and before `end`."""
        flags = [shard.word_starts(*bounds) for shard, _, bounds in self.overlaps(start, end)]
        return start + 1 + np.concatenate(flags)[1:].nonzero()[0]

    def line_starts_inside(self, start: int, end: int) -> NDArray[np.int64]:
        """The positions at which lines begin, after `start` and before `end`."""
        found: list[int] = []
        for shard, offset, _ in self.overlaps(start, end):
            first, last = (shard.line_bounds.count_up_to(at - offset) for at in (start, end - 1))
            bounds = shard.line_bounds.read(first, last).tolist()
            if bounds and not start < offset + min(bounds) <= offset + max(bounds) < end:
                raise shard.line_bounds.error("its lines are not in order")
            found += [offset + bound for bound in bounds[first % 2 :: 2]]  # Ends lie between.
        return np.array(found, np.int64)

    def document_at(self, position: int) -> int:
        index = bisect_right(self._starts, position) - 1
        shard = self.shards[index]
        line = shard.line_at(position - self._starts[index])
        return self._first_documents[index] + shard.document_array.count_up_to(line)

    def in_same_document(self, first: int, second: int) -> bool:
        """No document spans two shards, so most answers need no file to be opened."""
        if bisect_right(self._starts, first) != bisect_right(self._starts, second):
            return False
        return self.document_at(first) == self.document_at(second)

    def lines_of(self, document: int) -> list[Bounds]:
        index = bisect_right(self._first_documents, document) - 1
        shard, offset = self.shards[index], self._starts[index]
        number = document - self._first_documents[index]
        first, end = [0, *shard.document_array.read(max(0, number - 1), number + 1).tolist()][-2:]
        lines = shard.lines_between(first, end).tolist()
        if not lines or not all(0 <= start < end <= shard.length for start, end in lines):
            raise shard.line_bounds.error("a document has no line, or one outside the tokens")
        return [(offset + start, offset + end) for start, end in lines]

    def scores_of(self, texts: Sequence[Bounds]) -> NDArray[np.float64]:
        """A reranker's score of each of these texts of pairs, or NaN."""
        scores = np.full(len(texts), np.nan)
        for row, (start, end) in enumerate(texts):
            ((shard, _, (position, _)),) = self.overlaps(start, end)
            if shard.scores:
                line = shard.line_at(position)
                scores[row] = shard.scores.read(line, line + 1).item()
        return scores

    def record_of(self, document: int) -> PairRecord:
        """The texts of a document that was read from a file of pairs."""
        anchor, *candidates = self.lines_of(document)
        index = bisect_right(self._first_documents, document) - 1
        count = 1
        if others := self.shards[index].other_positives:
            number = document - self._first_documents[index]
            count += others.read(number, number + 1).item()
            if not 1 <= count <= len(candidates):
                raise others.error("a record has no positive, or more positives than texts")
        return PairRecord(anchor, candidates[:count], candidates[count:])
