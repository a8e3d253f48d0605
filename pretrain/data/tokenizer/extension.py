"""`tokenizer.add_tokens` and `learn_tokens`: choosing the new words, and caching the result."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from itertools import islice
from pathlib import Path

import tokenizers

from pretrain.config.tokenizer import TokenizerConfig
from pretrain.data.tokenizer.added_words import (
    WORD_CHARACTER,
    NewWord,
    is_like_bytes,
    keeps_class,
    needs_guard,
    with_words,
)
from pretrain.data.tokenizer.base import Tokenizer, cached_tokenizer
from pretrain.data.tokenizer.sample import (
    Sample,
    WeightedFiles,
    distinct_passages,
    sample_identity,
    sample_of,
)
from pretrain.data.tokenizer.spelling import Speller, Spelling
from pretrain.data.tokenizer.word_lists import read_words
from pretrain.errors import InputError, SettingError

log = logging.getLogger(__name__)

RECORD_FILE = "new_words.json"
SAMPLE_BYTES = 20e6  # Words are counted in an even sample of the training text of about this size.
MEASURED_CHARACTERS = 1_000_000
LONGEST_LEARNED_WORD = 40
WORDS_SHOWN = 8


@dataclass(frozen=True)
class Extension:
    """What was added to a tokenizer. It is stored in the folder of the extended tokenizer."""

    base_digest: str
    first_new_id: int
    listed: list[str]  # These are all the words of `add_tokens`, as they were given.
    added: list[str]
    learned: list[str]
    tokens_per_word: list[float]  # This is measured before and after.

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Extension | None":
        path = tokenizer.folder / RECORD_FILE
        try:
            return cls(**json.loads(path.read_bytes())) if path.is_file() else None
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged. Copy its folder again.") from error


def extend_tokenizer(
    base: Tokenizer, config: TokenizerConfig, corpora: WeightedFiles, cache: Path
) -> Tokenizer:
    listed = read_words(config.add_tokens)

    def build(folder: Path) -> None:
        with sample_of(corpora, SAMPLE_BYTES, cache) as sample:
            _write_extended(base, listed, config, sample, folder)

    identity = [
        base.folder.name,
        list(listed),
        config.learn_tokens,
        config.min_count,
        sample_identity(corpora, cache),
    ]
    return cached_tokenizer(cache, identity, build)


def _write_extended(
    base: Tokenizer, listed: dict[str, str], config: TokenizerConfig, sample: Sample, folder: Path
) -> None:
    before = Speller(json.loads(base.transformers.backend_tokenizer.to_str()))
    key = "tokenizer.add_tokens" if listed else "tokenizer.learn_tokens"
    if before.family == "other":
        raise SettingError(
            key,
            "words can be added only to a WordPiece, byte-level BPE or Unigram tokenizer. Remove "
            "this key. To replace the whole vocabulary, set model.new_vocabulary=true.",
        )
    words, places, is_stock = {}, {}, keeps_class(base.transformers, listed)
    for text, place in listed.items():
        if text in base.transformers.all_special_tokens:
            raise InputError(f"{place}: {text} is one of the special tokens. Remove it.")
        if not before.normalized(text):
            raise InputError(f"{place}: this tokenizer deletes {text!r} from a text. Remove it.")
        word = _new_word(before, text, base.unknown_id, is_stock)
        if word.lacks_spaced_form or word.lacks_bare_form:
            words[word.text], places[word.text] = word, place
    count = config.learn_tokens or 0
    candidates = (
        _most_useful_words(before, sample, base, config.min_count, is_stock) if count else []
    )
    learned = list(islice((text for text in candidates if text not in words), count))
    words |= {text: _new_word(before, text, base.unknown_id, is_stock) for text in learned}

    extended = with_words(base.transformers, before, list(words.values()), is_stock)
    after = Speller(json.loads(extended.backend_tokenizer.to_str()))
    _check_extended(after, base, {text: places.get(text, key) for text in words})
    extended.save_pretrained(folder)
    record = Extension(
        base.vocabulary_digest,
        base.vocabulary.size,
        list(listed),
        list(places),
        learned,
        _tokens_per_word([before, after], sample),
    )
    text = json.dumps(asdict(record), ensure_ascii=False, indent=2)
    (folder / RECORD_FILE).write_text(text, encoding="utf-8")


def _is_one_token(ids: Sequence[int], unknown_id: int | None) -> bool:
    return len(ids) == 1 and ids[0] != unknown_id


def _new_word(speller: Speller, given: str, unknown_id: int | None, is_stock: bool) -> NewWord:
    text = speller.normalized(given)
    if speller.family == "wordpiece" and " " in text:
        text = given  # BERT puts spaces around Chinese characters, and must do so only once.
    lacks_spaced = not _is_one_token(speller.ids_of(Spelling(text, True)), unknown_id)
    if is_stock or (speller.family == "wordpiece" and needs_guard(text)):
        return NewWord(text, lacks_spaced, False)
    lacks_bare = not _is_one_token(speller.ids_of(Spelling(text, False)), unknown_id)
    return NewWord(text, lacks_spaced, lacks_bare)


def _most_useful_words(
    speller: Speller, texts: Iterable[str], base: Tokenizer, min_count: int, is_stock: bool
) -> list[str]:
    """The frequent words that are not one token yet, by the number of tokens that each saves."""
    pattern = tokenizers.Regex(f"{WORD_CHARACTER}+")
    finder = tokenizers.pre_tokenizers.Split(pattern, "removed", invert=True)

    @cache
    def words_in(stretch: str) -> list[str]:
        return [word for word, _ in finder.pre_tokenize_str(speller.normalized(stretch))]

    counts: Counter[str] = Counter()
    passage_counts: Counter[str] = Counter()
    for passage in distinct_passages(texts) if min_count > 1 else texts:
        words = [word for stretch in passage.split() for word in words_in(stretch)]
        counts.update(words)
        passage_counts.update(set(words))
    savings, length_after = {}, 2 if is_stock else 1  # The space may stay a token.
    for word, count in counts.items():
        is_frequent = count > 1 and passage_counts[word] >= min_count
        is_usable = len(word) <= LONGEST_LEARNED_WORD and not (is_stock and is_like_bytes(word))
        if is_frequent and is_usable and any(map(str.isalpha, word)):
            ids = speller.ids_of(Spelling(word, True))
            # An unknown word saves nothing, but the model cannot read it at all without a token.
            savings[word] = count * (len(ids) - length_after + (base.unknown_id in ids))
    return sorted((w for w in savings if savings[w] > 0), key=lambda word: (-savings[word], word))


def _check_extended(extended: Speller, base: Tokenizer, places: dict[str, str]) -> None:
    """A tokenizer with unusual steps could defeat those that were added to it."""
    remedy = "To replace the whole vocabulary instead, set model.new_vocabulary=true."
    if not base.token_ids.items() <= extended.encoder.get_vocab().items():
        raise SettingError(
            "tokenizer", f"its ids have gaps, so adding words would move old tokens. {remedy}"
        )
    for text, place in places.items():
        if not _is_one_token(extended.encoder.encode(text).ids, base.unknown_id):
            raise InputError(
                f"{place}: this tokenizer splits {text!r} before it looks the word up, so the word "
                f"cannot be one token. Remove it. {remedy}"
            )


def _tokens_per_word(versions: Sequence[Speller], sample: Sample) -> list[float]:
    """Here a word is a stretch between spaces."""
    stride = sum(map(len, sample)) // MEASURED_CHARACTERS + 1
    texts = list(islice(sample, 0, None, stride))
    word_count = max(1, sum(len(text.split()) for text in texts))
    return [sum(map(len, p.encoder.encode_batch_fast(texts))) / word_count for p in versions]


def check_prepared_words(
    extension: Extension, config: TokenizerConfig, source: Tokenizer | None
) -> None:
    """Compare a prepared tokenizer with the files that it was made from, if they are here."""
    is_missing = isinstance(config.add_tokens, str) and not Path(config.add_tokens).exists()
    has_other_words = not is_missing and list(read_words(config.add_tokens)) != extension.listed
    if has_other_words or (source and source.vocabulary_digest != extension.base_digest):
        key = "tokenizer.add_tokens" if has_other_words else "tokenizer.source"
        raise SettingError(
            "data.prepared",
            f"it was prepared with another {key}. Prepare it again from this config: "
            "pretrain prepare CONFIG --out DIR",
        )


def report_extension(tokenizer: Tokenizer, config: TokenizerConfig) -> None:
    if not (extension := Extension.of(tokenizer)):
        return
    for line in _report_lines(extension, tokenizer.vocabulary.size, config):
        log.info("%s", line, extra={"workers_repeat_it": True})


def _report_lines(extension: Extension, size: int, config: TokenizerConfig) -> Iterator[str]:
    if extension.listed:
        counts = f"{len(extension.added):,} of the {len(extension.listed):,}"
        is_all = len(extension.added) == len(extension.listed)
        others = "" if is_all else " The others are one token already."
        yield f"Added {counts} words in tokenizer.add_tokens.{others}"
    if config.learn_tokens:
        words = extension.learned
        shown = ", ".join([*words[:WORDS_SHOWN], *["..."] * (len(words) > WORDS_SHOWN)])
        none = f"no new word is in tokenizer.min_count={config.min_count} different lines."
        yield f"Learned {len(words):,} words: {shown or none}"
    before, after = extension.tokens_per_word
    yield (
        f"The vocabulary grows from {extension.first_new_id:,} to {size:,} tokens. Tokens per word "
        f"of the training text: {before:.3f} before, {after:.3f} after."
    )
