"""One split's files, ready to be tokenized and cut into examples."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from pretrain.config.schema import DataConfig
from pretrain.data.corpus import Corpus
from pretrain.data.examples import Examples
from pretrain.data.files import cache_dir, find_files
from pretrain.data.records import holds_records
from pretrain.data.segments import SegmentPairs
from pretrain.data.tokenizer import Tokenizer
from pretrain.data.tokenizing import shard_of
from pretrain.errors import SettingError


@dataclass(frozen=True)
class Split:
    name: str  # "train" or "eval".
    data: DataConfig
    tokenizer: Tokenizer

    def files(self) -> list[Path]:
        return find_files(self.data, self.name)

    def corpus(self, records: bool = False, run_lines_on: bool = False) -> Corpus:
        """Tokenizes the files that need it. They must all be of pairs, or all plain text."""
        key, files = f"data.{self.name}", self.files()
        for path in files:
            if holds_records(path) and not records:
                raise SettingError(
                    key,
                    f"{path} is JSONL, and only plain text is read here. Save its text as .txt; "
                    "for pairs, use the contrastive objective with objective.pairs: records.",
                )
            if records and not holds_records(path):
                raise SettingError(key, f"{path} is no .jsonl file of pairs. Leave it out.")
        cache = cache_dir(self.data)
        corpus = Corpus([shard_of(path, self.tokenizer, cache, run_lines_on) for path in files])
        if not corpus.length:
            raise SettingError(key, "these files hold no text. Name files that do.")
        return corpus

    def examples(self, sentence_task: str | None = None) -> Examples:
        """Rows of text, as the `data` section describes them. Held-out ones are never shortened."""
        data = self.data
        corpus = self.corpus(run_lines_on=data.layout != "lines")
        short_prob = data.short_sequence_prob if self.name == "train" else 0.0
        layout = (corpus, self.tokenizer.vocabulary, data.layout, data.max_length, short_prob)
        if data.segments == 1:
            return Examples(*layout)
        if sentence_task == "nsp" and corpus.counts["documents"] < 2:
            raise SettingError(
                f"data.{self.name}",
                "next-sentence prediction needs several documents. Part them with blank lines.",
            )
        return SegmentPairs(*layout, sentence_task)
