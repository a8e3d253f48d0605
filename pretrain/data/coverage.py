"""Refuses text that the tokenizer would lose, or whose meaning is in doubt."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from pretrain.config.schema import DataConfig
from pretrain.data.readers.fragments import Fragment
from pretrain.data.store.shard import Shard
from pretrain.data.tokenizer.base import Encoded, Tokenizer
from pretrain.data.tokenizer.folders import reserved_ids
from pretrain.errors import SettingError

# A special token's text is a stray one in up to this many lines or documents, plus this share.
STRAY_COUNT, STRAY_SHARE = 2, 0.05
_WITH = "_with_"  # A shard has counts such as "lines_with_[SEP]".


class CoverageCounter:
    """Adds what `check_coverage` needs to the counts of a shard that is being written."""

    def __init__(self, tokenizer: Tokenizer, counts: Counter[str]) -> None:
        self.tokenizer, self.counts = tokenizer, counts
        special = map(tokenizer.encoder.id_to_token, sorted(reserved_ids(tokenizer.transformers)))
        self.special_text = re.compile("|".join(map(re.escape, special)))
        self.last_documents: dict[str, int] = {}

    def add(self, fragments: Sequence[Fragment], encoded: Encoded) -> None:
        texts = [fragment.text for fragment in fragments]
        joined = " ".join(texts)
        self.counts["characters"] += len(joined) - joined.count(" ")
        unknown = np.flatnonzero(encoded.tokens == self.tokenizer.unknown_id)
        numbers = np.unique(np.searchsorted(np.cumsum(encoded.lengths), unknown, side="right"))
        lossy = [texts[number] for number in numbers]
        self.counts["unknown_characters"] += self.tokenizer.unknown_characters(lossy)
        for token in sorted(set(self.special_text.findall(joined))):
            for fragment in (each for each in fragments if token in each.text):
                lines, document = fragment.text.split("\n"), fragment.document_number
                self.counts[f"lines{_WITH}{token}"] += sum(token in line for line in lines)
                self.counts[f"documents{_WITH}{token}"] += (
                    self.last_documents.get(token) != document
                )
                self.last_documents[token] = document


def check_coverage(key: str, shards: list[Shard], data: DataConfig) -> None:
    """`key` is that of the corpus to which the shards belong."""
    counts: Counter[str] = Counter()
    for shard in shards:
        counts.update(shard.counts)
    for name, count in counts.items():
        unit, _, token = name.partition(_WITH)
        if token and not data.special_tokens and count > STRAY_COUNT + STRAY_SHARE * counts[unit]:
            raise SettingError(
                key,
                f"{count:,} of its {counts[unit]:,} {unit} contain {token}, which is also a "
                "special token. To read it as that token, as transformers does, set "
                "data.special_tokens=token. If it is ordinary text, set data.special_tokens=text.",
            )
    unit = "characters" if counts["characters"] else "tokens"  # Earlier shards count only tokens.
    share = counts[f"unknown_{unit}"] / max(1, counts[unit])
    is_all_unknown = 0 < counts["tokens"] == counts["unknown_tokens"]
    if is_all_unknown or share > data.max_unknown_share:
        cause = f"{share:.1%} of the {unit} of this text become the unknown token"
        allowance = " To accept the loss, set data.max_unknown_share=1."
        if is_all_unknown:
            cause, allowance = "every token of this text is the unknown token", ""
        raise SettingError(
            key,
            f"{cause}. Use a tokenizer made for it: tokenizer.train.algorithm=bpe makes one that "
            "loses nothing, and a trained model takes it with model.new_vocabulary=true."
            + allowance,
        )


def check_encodes_newlines(tokenizer: Tokenizer) -> None:
    broken, *others = (tokenizer.encoder.encode(text).ids for text in ("a\nb", "a b", "ab"))
    if broken in others or tokenizer.unknown_id in tokenizer.encoder.encode("\n").ids:
        raise SettingError(
            "data.keep_newlines",
            "this tokenizer has no token for a line break. Use a byte-level one, as "
            "tokenizer.train.algorithm=bpe makes, or drop this key.",
        )
