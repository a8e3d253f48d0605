"""The keys that say which tokenizer is loaded or trained, and which words it gains."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from pretrain.config.values import (
    Count,
    CountOrZero,
    Fixed,
    HubNameOrPath,
    Integer,
    LocalPath,
    Positive,
    Section,
    Text,
)
from pretrain.errors import SettingError

UNIGRAM_MEGABYTES = 20.0
SMALLEST_BPE = 256 + 5  # It has a token for each byte, and the special tokens.


class TokenizerTraining(Section):
    algorithm: Literal["wordpiece", "bpe", "unigram", "character"] = "bpe"
    """`bpe` works on bytes, so it loses no text. The others have an unknown token for characters
    that their sample lacked. `character` has one token for each character, as proteins need. If
    `vocab_size` has no room for the 261 tokens that `bpe` starts with, the default is
    `wordpiece`."""
    vocab_size: Annotated[Integer, Field(ge=16, le=2**24)] = 30522
    """The largest number of tokens in the vocabulary, including the special tokens."""
    sample_megabytes: Positive = 100.0
    """A larger corpus is sampled evenly down to about this size. The default for `unigram` is 20,
    because its trainer needs over 20 times the sample's size in memory."""

    @model_validator(mode="before")
    @classmethod
    def _sample_less_for_unigram(cls, given: Any) -> Any:
        is_unigram = isinstance(given, dict) and given.get("algorithm") == "unigram"
        return {"sample_megabytes": UNIGRAM_MEGABYTES, **given} if is_unigram else given

    @model_validator(mode="after")
    def _fit_algorithm_to_size(self) -> Self:
        is_too_small = self.vocab_size < SMALLEST_BPE and "algorithm" not in self.model_fields_set
        return self.with_values({"algorithm": "wordpiece"}) if is_too_small else self


def _form_of_words(value: object) -> str:
    if not isinstance(value, str | list):
        raise SettingError(
            "tokenizer.add_tokens", "expected a list such as [overdraft, iban], or a file's name."
        )
    return "<file>" if isinstance(value, str) else "<list>"


WordsOrFile = Annotated[
    Annotated[list[Text], Tag("<list>")] | Annotated[LocalPath, Tag("<file>")],
    Discriminator(_form_of_words),
]


class TokenizerConfig(Section):
    source: HubNameOrPath | None = None
    """An existing tokenizer: a folder, a `vocab.txt` file, or a Hugging Face Hub name, which may
    end in `@REVISION`."""
    train: TokenizerTraining | None = None
    """Train a new tokenizer on `data.train`, instead of loading `tokenizer.source`."""
    lowercase: bool | None = None
    """Lowercase the text. By default, `tokenizer.train` does so only if `model.init_from` does, and
    a `vocab.txt` if it has no capital letters. The key does not apply to other tokenizers."""
    strip_accents: bool | None = None
    """Remove accents. The default is false for `tokenizer.train`, and true for a `vocab.txt` that
    has neither capital letters nor accents. The key does not apply to other tokenizers."""
    add_tokens: Fixed[WordsOrFile | None] = None
    """[Add these words](adapting.md#add-your-fields-words) to the tokenizer: a list, or a file with
    one word on each line."""
    learn_tokens: Fixed[CountOrZero | None] = None
    """Also add this many words of `data.train`: those that save the most tokens."""
    min_count: Count = 5
    """A trained or learned token must occur in this many different lines, so that no password or
    rare name enters the vocabulary. `1` turns that check off."""

    @property
    def adds_words(self) -> bool:
        return bool(self.add_tokens or self.learn_tokens)
