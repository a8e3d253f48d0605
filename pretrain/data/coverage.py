"""Refuses text that the tokenizer would lose, or whose meaning is in doubt."""

from collections import Counter
from collections.abc import Sequence

from pretrain.config.schema import DataConfig
from pretrain.data.readers.fragments import Fragment
from pretrain.data.store.writer import WITH, CoverageCounter
from pretrain.data.tokenizer.base import Tokenizer
from pretrain.errors import SettingError

# A special token's text is a stray one in up to this many lines or documents, plus this share.
STRAY_COUNT, STRAY_SHARE = 2, 0.05
TEXTS_SAMPLED, CHARACTERS_SAMPLED = 1000, 2000


def sample_of(texts: Sequence[str]) -> list[str]:
    return [text[:CHARACTERS_SAMPLED] for text in texts[:: 1 + len(texts) // TEXTS_SAMPLED]]


def check_texts(key: str, texts: Sequence[str], tokenizer: Tokenizer, data: DataConfig) -> None:
    """`check_coverage` on a sample of texts that are in no shard."""
    sample = sample_of(texts)
    counts = Counter(lines=len(sample), documents=len(sample))
    fragments = [Fragment(text.replace("\n", " "), n, n, 0) for n, text in enumerate(sample)]
    encoded = tokenizer.as_arrays(tokenizer.encode_batch(sample))
    CoverageCounter(tokenizer, counts).add(fragments, encoded)
    check_coverage(key, counts, data)


def check_coverage(key: str, counts: Counter[str], data: DataConfig) -> None:
    """`key` is that of the corpus whose shards have these counts."""
    for name, count in counts.items():
        unit, _, token = name.partition(WITH)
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
