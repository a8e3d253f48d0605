"""An even, repeatable sample of a corpus, for training a tokenizer in bounded memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from pretrain.data.records import read_source
from pretrain.data.source import Reading, Source


def sample_sources(sources: Sequence[Source], budget_bytes: float) -> list[str]:
    """Pieces taken at even intervals, about `budget_bytes` in all."""
    share = min(1.0, budget_bytes / max(1, sum(source.path.stat().st_size for source in sources)))
    sample: list[str] = []
    size, credit = 0, 0.0
    for source in sources:
        reading = Reading(source, Counter())
        reading.is_quiet = True  # Tokenizing will say it all.
        for piece in read_source(reading):
            credit += share * len(piece.text)
            if credit > 0:
                credit -= len(piece.text)
                sample.append(piece.text)
                size += len(piece.text)
                if size > 1.25 * budget_bytes and len(sample) > 16:  # The files were compressed.
                    sample, share = sample[::2], share / 2
                    size = sum(map(len, sample))
    return sample


def with_short_words(texts: Iterable[str]) -> Iterator[str]:
    """Merging inside a very long word is slow, and teaches nothing that its parts do not."""
    for text in texts:
        words = text.split(" ") if len(text) > 1000 else [text]
        yield " ".join(word if len(word) <= 1000 else _spaced(word) for word in words)


def _spaced(word: str) -> str:
    return " ".join(word[start : start + 100] for start in range(0, len(word), 100))
