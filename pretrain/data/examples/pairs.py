"""Examples of pairs: an anchor, its positive, and any hard negatives."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property

import numpy as np

from pretrain.data.examples.base import Draws, Examples, PairRows, Rows, as_bounds, assemble_rows
from pretrain.data.examples.layouts import Indices, count_long_texts, open_layout
from pretrain.data.examples.prompts import SPARE_TOKENS, RowFormat
from pretrain.data.store.corpus import Bounds, Corpus
from pretrain.data.tokenizer.base import Vocabulary
from pretrain.randomness import Keys, below, branch, derive, uniform


class Pairs(ABC):
    are_excerpts = True  # Whether a text may begin in the middle of a document.
    formats: tuple[RowFormat, RowFormat] | None = None  # These are the anchors' and candidates'.

    def __init__(self, corpus: Corpus, vocabulary: Vocabulary) -> None:
        self.corpus = corpus
        self.vocabulary = vocabulary

    @cached_property
    def notes(self) -> dict[str, int]:
        return {}

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def segments(self, draws: Draws) -> list[list[Bounds]]:
        """The bounds of each example's anchor, its positive, and then its negatives."""

    def use_formats(self, anchor: RowFormat, candidate: RowFormat) -> None:
        """Give the rows prompts, or the anchors a different length."""
        self.formats = anchor, candidate

    def lengths(self, draws: Draws) -> Indices:
        if self.formats:
            rows = self.rows(draws)
            candidates = np.add.reduceat(rows.candidates.sequence_lengths(), rows.positive_rows)
            return rows.anchors.sequence_lengths() + candidates
        examples = self.segments(draws)
        return np.array([sum(end - start + 2 for start, end in texts) for texts in examples])

    def rows(self, draws: Draws) -> PairRows:
        examples = self.segments(draws)
        counts = np.array([len(texts) - 1 for texts in examples])
        anchors = [texts[0] for texts in examples]
        candidates = [text for texts in examples for text in texts[1:]]
        anchor_format, candidate_format = self.formats or (None, None)
        return PairRows(
            self._assemble(anchors, draws.keys, anchor_format),
            self._assemble(candidates, draws.keys.repeat(counts), candidate_format),
            np.cumsum(counts) - counts,
            scores=self.corpus.scores_of(candidates)
            if self.corpus.counts["scored_records"]
            else None,
        )

    def _assemble(self, texts: list[Bounds], keys: Keys, row_format: RowFormat | None) -> Rows:
        rows = assemble_rows(self.corpus, self.vocabulary, [[text] for text in texts], keys)
        return row_format.apply(rows, self.vocabulary, self.are_excerpts) if row_format else rows


class RecordPairs(Pairs):
    """Pairs from files. Each record is stored as a document with a line for each text.

    An example has one of its record's positives, and at most `max_negatives` of its negatives. The
    example's key chooses them, so they change with the epoch.
    """

    def __init__(
        self,
        corpus: Corpus,
        vocabulary: Vocabulary,
        max_length: int,
        max_negatives: int | None = None,
        with_all_positives: bool = False,
    ) -> None:
        super().__init__(corpus, vocabulary)
        self.max_negatives = max_negatives
        self.capacity = max_length - 2
        self.records = open_layout("records", corpus, self.capacity)
        self.with_all_positives = with_all_positives and corpus.counts["other_positives"] > 0

    @cached_property
    def notes(self) -> dict[str, int]:
        other_positives = self.corpus.counts["other_positives"]
        notes = {
            "further positives to draw from": other_positives,
            "hard negatives": self.corpus.counts["lines"] - 2 * len(self) - other_positives,
            "records with scores": self.corpus.counts["scored_records"],
        }
        if not self.formats:
            return notes | {"texts cut to data.max_length": self.records.split_line_count}
        anchor, candidate = (row_format.capacity for row_format in self.formats)
        count = sum(count_long_texts(shard, anchor, candidate) for shard in self.corpus.shards)
        return notes | {"texts cut to fit their rows": count}

    def __len__(self) -> int:
        return self.corpus.counts["documents"]

    def use_formats(self, anchor: RowFormat, candidate: RowFormat) -> None:
        super().use_formats(anchor, candidate)
        self.are_excerpts = False
        self.capacity = candidate.max_length + SPARE_TOKENS  # The formats truncate the rows.

    def estimate_lengths(self, draws: Draws) -> Indices:
        starts, ends = self.records.bounds(draws.indices)
        return ends - starts

    def segments(self, draws: Draws) -> list[list[Bounds]]:
        return list(map(self._truncated, self._drawn_texts(draws)))

    def rows(self, draws: Draws) -> PairRows:
        rows = super().rows(draws)
        if not self.with_all_positives:
            return rows
        by_record = [self.corpus.record_of(index).positives for index in draws.indices.tolist()]
        anchor_rows = np.arange(len(draws)).repeat([len(texts) for texts in by_record])
        texts = self._truncated([text for texts in by_record for text in texts])
        row_format = self.formats[1] if self.formats else None
        positives = self._assemble(texts, draws.keys[anchor_rows], row_format)
        return replace(rows, all_positives=(positives, anchor_rows))

    def _truncated(self, texts: list[Bounds]) -> list[Bounds]:
        return [(start, min(end, start + self.capacity)) for start, end in texts]

    def _drawn_texts(self, draws: Draws) -> list[list[Bounds]]:
        records = list(map(self.corpus.record_of, draws.indices.tolist()))
        choices = below(branch(draws.keys, "positive"), [len(r.positives) for r in records])
        keys = branch(draws.keys, "negatives")
        return [
            [
                anchor,
                positives[choices[row]],
                *self._drawn_negatives(negatives, keys[row : row + 1]),
            ]
            for row, (anchor, positives, negatives) in enumerate(records)
        ]

    def _drawn_negatives(self, negatives: list[Bounds], key: Keys) -> list[Bounds]:
        """They keep the order that they have in the record."""
        if self.max_negatives is None or len(negatives) <= self.max_negatives:
            return negatives
        shuffled = np.argsort(derive(key, np.arange(len(negatives))))
        return [negatives[index] for index in sorted(shuffled[: self.max_negatives])]


class SpanPairs(Pairs):
    """Two neighbouring spans of a document, split at a new position in each epoch."""

    def __init__(self, corpus: Corpus, vocabulary: Vocabulary, max_length: int) -> None:
        super().__init__(corpus, vocabulary)
        self.capacity = max_length - 2
        self.windows = open_layout("documents", corpus, 2 * self.capacity)

    def __len__(self) -> int:
        return self.windows.span_count

    def estimate_lengths(self, draws: Draws) -> Indices:
        starts, ends = self.windows.bounds(draws.indices)
        return ends - starts + 4

    def segments(self, draws: Draws) -> list[list[Bounds]]:
        fractions = 0.25 + 0.5 * uniform(branch(draws.keys, "cut"))
        swapped = uniform(branch(draws.keys, "is swapped")) < 0.5
        capacities = [each.capacity for each in self.formats or ()] or [self.capacity] * 2
        examples = []
        for row, (start, end) in enumerate(as_bounds(*self.windows.bounds(draws.indices))):
            cuts = self.corpus.word_starts_inside(start, end)
            if not len(cuts):  # A single word cannot be split, so it is its own positive.
                examples.append([(start, min(end, start + self.capacity))] * 2)
                continue
            cut = int(cuts[int(fractions[row] * len(cuts))])
            before, after = capacities[::-1] if swapped[row] else capacities
            texts = [(max(start, cut - before), cut), (cut, min(end, cut + after))]
            examples.append(texts[::-1] if swapped[row] else texts)
        return examples


class DropoutPairs(Pairs):
    """Each row is its own positive, and only dropout makes the two views differ (SimCSE)."""

    def __init__(self, examples: Examples) -> None:
        super().__init__(examples.corpus, examples.vocabulary)
        self.examples = examples
        self.notes = examples.notes

    def __len__(self) -> int:
        return len(self.examples)

    def estimate_lengths(self, draws: Draws) -> Indices:
        return 2 * self.examples.estimate_lengths(draws)

    def segments(self, draws: Draws) -> list[list[Bounds]]:
        return [[bounds, bounds] for bounds in as_bounds(*self.examples.bounds(draws))]
