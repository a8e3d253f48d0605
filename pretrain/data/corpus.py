"""Several shards, read as one stream of tokens."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pretrain.data.shard import Shard
from pretrain.storage import value_digest


class Span(NamedTuple):
    tokens: NDArray[np.int64]
    word_starts: NDArray[np.bool_]


class Corpus:
    def __init__(self, shards: Sequence[Shard]) -> None:
        self.counts: Counter[str] = Counter(files=len(shards))
        for shard in shards:
            self.counts.update(shard.counts)
        self.shards = [shard for shard in shards if shard.length]
        self.shard_starts = np.cumsum([0, *(shard.length for shard in self.shards)])
        self.length = int(self.shard_starts[-1])
        # Of the tokens, not the paths: a corpus that was moved or re-saved is the same corpus.
        self.digest = value_digest([shard.digest for shard in self.shards])

    def read(self, start: int, end: int) -> Span:
        first = int(np.searchsorted(self.shard_starts, start, side="right")) - 1
        last = int(np.searchsorted(self.shard_starts, end, side="left"))
        tokens, word_starts = [], []
        for index in range(first, last):
            shard, offset = self.shards[index], int(self.shard_starts[index])
            bounds = max(start - offset, 0), min(end - offset, shard.length)
            tokens.append(shard.tokens(*bounds))
            word_starts.append(shard.word_starts(*bounds))
        return Span(np.concatenate(tokens), np.concatenate(word_starts))
