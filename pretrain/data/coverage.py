"""Refuses text that the tokenizer would lose."""

from pretrain.data.readers.discovery import CorpusFiles
from pretrain.data.store.shard import Shard
from pretrain.data.tokenizer.base import Tokenizer
from pretrain.errors import SettingError


def check_has_known_tokens(corpus: CorpusFiles, shards: list[Shard]) -> None:
    tokens, unknown = (
        sum(s.counts.get(n, 0) for s in shards) for n in ("tokens", "unknown_tokens")
    )
    if tokens and unknown == tokens:
        raise SettingError(
            corpus.key,
            "every token of this text is the unknown token, so there is nothing to predict. Use a "
            "tokenizer made for it. tokenizer.train.algorithm=bpe makes one that has no unknowns, "
            "and character makes one for proteins or DNA.",
        )


def check_encodes_newlines(tokenizer: Tokenizer) -> None:
    broken, *others = (tokenizer.encoder.encode(text).ids for text in ("a\nb", "a b", "ab"))
    if broken in others or tokenizer.unknown_id in tokenizer.encoder.encode("\n").ids:
        raise SettingError(
            "data.keep_newlines",
            "this tokenizer has no token for a line break. Use a byte-level one, as "
            "tokenizer.train.algorithm=bpe makes, or drop this key.",
        )
