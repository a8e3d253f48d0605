"""Numbered examples as padded rows: [CLS] text [SEP]."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pretrain.data.corpus import Corpus
from pretrain.data.layouts import LAYOUTS, Layout
from pretrain.data.order import Draws
from pretrain.data.tokenizer import Vocabulary
from pretrain.randomness import Keys


@dataclass(frozen=True)
class Rows:
    """Examples, one a row, padded to the longest. `keys` holds each row's source of randomness."""

    input_ids: NDArray[np.int64]
    attention_mask: NDArray[np.int64]
    word_starts: NDArray[np.bool_]
    keys: Keys


class Examples:
    def __init__(
        self, corpus: Corpus, vocabulary: Vocabulary, layout: str, max_length: int
    ) -> None:
        self.corpus = corpus
        self.vocabulary = vocabulary
        self.layout: Layout = LAYOUTS[layout](corpus, max_length - 2)

    def __len__(self) -> int:
        return self.layout.span_count

    def lengths(self, draws: Draws) -> NDArray[np.int64]:
        """Real tokens in each example, without reading any."""
        starts, ends = self.layout.bounds(draws.indices)
        return ends - starts + 2

    def rows(self, draws: Draws) -> Rows:
        starts, ends = self.layout.bounds(draws.indices)
        lengths = ends - starts + 2
        shape = (len(draws), int(lengths.max()))
        input_ids = np.full(shape, self.vocabulary.pad_id, np.int64)
        word_starts = np.ones(shape, bool)
        input_ids[:, 0] = self.vocabulary.cls_id
        for row, length in enumerate(lengths):
            span = self.corpus.read(int(starts[row]), int(ends[row]))
            input_ids[row, 1 : length - 1] = span.tokens
            word_starts[row, 1 : length - 1] = span.word_starts
            input_ids[row, length - 1] = self.vocabulary.sep_id
        attention_mask = (np.arange(shape[1]) < lengths[:, None]).astype(np.int64)
        return Rows(input_ids, attention_mask, word_starts, draws.keys)
