"""`tokenizer.add_tokens` and `learn_tokens`: choosing the new words, and caching the result."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

import tokenizers
from transformers import PreTrainedTokenizerFast

from pretrain.config.tokenizer import TokenizerConfig
from pretrain.data.readers.formats import plain_lines
from pretrain.data.readers.input_file import Place
from pretrain.data.tokenizer.added_words import WORD_CHARACTER, NewWord, with_words
from pretrain.data.tokenizer.base import Tokenizer, cached_tokenizer
from pretrain.data.tokenizer.folders import ROLES
from pretrain.data.tokenizer.sample import Sample, WeightedFiles, sample_identity, sample_of
from pretrain.data.tokenizer.spelling import Speller, Spelling
from pretrain.errors import InputError, SettingError, first_line

log = logging.getLogger(__name__)

RECORD_FILE = "new_words.json"
SAMPLE_BYTES = 20e6  # Words are counted in an even sample of the training text of about this size.
MEASURED_CHARACTERS = 1_000_000
LONGEST_LEARNED_WORD = 40
WORDS_SHOWN = 8
_WORDS_KEY = "tokenizer.add_tokens"
LONGEST_WORD = 100
_QUOTED = re.compile(r"""(["'])((?:(?!\1[,;]\1).)+)\1,?""")
# Chemical names such as 2,4-D and N,N-dimethylamine have commas too, but not in these positions.
_COLUMNS = re.compile(r"""[^\W\d]\w+'?[,;]|"[,;]|^[,;]|[,;]$""")
_SUBWORD_MARK = re.compile(r"(##|▁)(?=.)")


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
            _write_extended(base, listed, config.learn_tokens or 0, sample, folder)

    identity = [
        base.folder.name,
        list(listed),
        config.learn_tokens,
        sample_identity(corpora, cache),
    ]
    return cached_tokenizer(cache, identity, build)


def read_words(given: Sequence[str] | str | None) -> dict[str, str]:
    """Each distinct word, in order, with the place that an error about it should name."""
    if isinstance(given, str):
        entries: Iterable[tuple[str, str]] = _entries_of_file(Path(given))
    else:
        entries = [
            (f"{_WORDS_KEY}.{number}", word.strip()) for number, word in enumerate(given or ())
        ]
        for place, word in entries:
            if word.endswith(".txt") and Path(word).is_file():
                raise InputError(
                    f"{place}: {word} is a file. To read it, write {_WORDS_KEY}={word}."
                )
    words: dict[str, str] = {}
    for place, word in entries:
        _check_word(word, place)
        words.setdefault(word, place)
    if isinstance(given, str) and not words:
        raise SettingError(_WORDS_KEY, f"{given} holds no word. Write one word on each line.")
    return words


def _entries_of_file(path: Path) -> Iterator[tuple[str, str]]:
    if not path.is_file():
        raise SettingError(
            _WORDS_KEY,
            f"{path} is not a file. Name a file with one word on each line, or write a list in "
            "brackets, such as [overdraft, iban].",
        )
    if path.suffix.lower() == ".json":
        yield from _entries_of_json("\n".join(line for _, line in plain_lines(path)), path)
        return
    for number, line in plain_lines(path):
        place, word = str(Place(path, number)), line.strip()
        if not word.strip('",;'):  # A spreadsheet writes an empty row like this.
            continue
        if quoted := _QUOTED.fullmatch(word):
            word = quoted[2].strip()
        elif _COLUMNS.search(word) and not word.startswith("# "):
            raise InputError(
                f"{place}: {word[:40]!r} looks like several words or columns. Write one word on "
                "each line. If it is one word, put it in double quotes."
            )
        if word and not word.startswith("# "):
            yield place, word


def _entries_of_json(text: str, path: Path) -> Iterator[tuple[str, str]]:
    """The words are the items of a list, or the keys of an object such as added_tokens.json."""
    remedy = 'Save a list of words, such as ["overdraft", "iban"].'
    try:
        words = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({first_line(error)}). {remedy}") from error
    is_flat = isinstance(words, dict) and all(isinstance(v, int | float) for v in words.values())
    if not (is_flat or (isinstance(words, list) and all(isinstance(w, str) for w in words))):
        raise InputError(f"{path} holds something other than words. {remedy}")
    for number, word in enumerate(words, 1):
        yield f"{path}, entry {number}", word.strip()


def _check_word(word: str, place: str) -> None:
    shown = repr(word[:40])
    if len(word.split()) != 1:
        raise InputError(
            f"{place}: expected one word without spaces, got {shown}. Give each word by itself."
        )
    if len(word) > LONGEST_WORD:
        raise InputError(f"{place}: {shown}... has over {LONGEST_WORD} characters. Remove it.")
    if not re.sub("[\u200c\u200d]", "", word).isprintable():  # Persian words contain joiners.
        raise InputError(f"{place}: {shown} has an invisible character. Remove that character.")
    if mark := _SUBWORD_MARK.match(word):
        raise InputError(
            f"{place}: {shown} is written as a subword, and only whole words can be "
            f"added. Write it as it stands in a text, without {mark[0]!r}."
        )


def _write_extended(
    base: Tokenizer, listed: dict[str, str], learn_count: int, sample: Sample, folder: Path
) -> None:
    settings = json.loads(base.transformers.backend_tokenizer.to_str())
    before = after = Speller(settings)
    key = "tokenizer.add_tokens" if listed else "tokenizer.learn_tokens"
    if before.family == "other":
        raise SettingError(
            key,
            "words can be added only to a WordPiece, byte-level BPE or Unigram tokenizer. Remove "
            "this key. To replace the whole vocabulary, set model.new_vocabulary=true.",
        )
    words, places = {}, {}
    for text, place in listed.items():
        if text in base.transformers.all_special_tokens:
            raise InputError(f"{place}: {text} is one of the special tokens. Remove it.")
        if not before.normalized(text):
            raise InputError(f"{place}: this tokenizer deletes {text!r} from a text. Remove it.")
        word = _new_word(before, text, base.unknown_id)
        if word.lacks_spaced_form or word.lacks_bare_form:
            words[word.text], places[word.text] = word, place
    candidates = _most_useful_words(before, sample, base.unknown_id) if learn_count else []
    learned = list(islice((text for text in candidates if text not in words), learn_count))
    words |= {text: _new_word(before, text, base.unknown_id) for text in learned}

    if words:
        settings = with_words(before, settings, list(words.values()))
        after = Speller(settings)
        _check_extended(after, base, {text: places.get(text, key) for text in words})
        _for_transformers(settings, base).save_pretrained(folder)
    else:
        base.transformers.save_pretrained(folder)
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


def _new_word(speller: Speller, given: str, unknown_id: int | None) -> NewWord:
    text = speller.normalized(given)
    if speller.family == "wordpiece" and " " in text:
        text = given  # BERT puts spaces around Chinese characters, and must do so only once.
    lacks_spaced = not _is_one_token(speller.ids_of(Spelling(text, True)), unknown_id)
    if speller.family == "wordpiece":
        return NewWord(text, lacks_spaced, False)
    lacks_bare = not _is_one_token(speller.ids_of(Spelling(text, False)), unknown_id)
    return NewWord(text, lacks_spaced, lacks_bare)


def _most_useful_words(speller: Speller, texts: Iterable[str], unknown_id: int | None) -> list[str]:
    """The repeated words that are not one token yet, by the number of tokens that each saves."""
    stretches: Counter[str] = Counter()
    for text in texts:
        stretches.update(text.split())
    pattern = tokenizers.Regex(f"{WORD_CHARACTER}+")
    finder = tokenizers.pre_tokenizers.Split(pattern, "removed", invert=True)
    counts: Counter[str] = Counter()
    for stretch, count in stretches.items():
        for word, _ in finder.pre_tokenize_str(speller.normalized(stretch)):
            counts[word] += count
    savings = {}
    for word, count in counts.items():
        if count > 1 and len(word) <= LONGEST_LEARNED_WORD and any(map(str.isalpha, word)):
            ids = speller.ids_of(Spelling(word, True))
            # An unknown word saves nothing, but the model cannot read it at all without a token.
            savings[word] = count * (len(ids) - 1 + (unknown_id in ids))
    return sorted((w for w in savings if savings[w] > 0), key=lambda word: (-savings[word], word))


def _check_extended(extended: Speller, base: Tokenizer, places: dict[str, str]) -> None:
    """A tokenizer with unusual steps could defeat those that were added to it."""
    remedy = "To replace the whole vocabulary instead, set model.new_vocabulary=true."
    if not base.token_ids.items() <= extended.encoder.get_vocab().items():
        raise SettingError(
            "tokenizer", f"its ids have gaps, so adding words would move old tokens. {remedy}"
        )
    for text, place in places.items():
        if not _is_one_token(extended.ids_of(Spelling(text, True)), base.unknown_id):
            raise InputError(
                f"{place}: this tokenizer splits {text!r} before it looks the word up, so the word "
                f"cannot be one token. Remove it. {remedy}"
            )


def _for_transformers(settings: dict[str, object], base: Tokenizer) -> PreTrainedTokenizerFast:
    """Classes such as `RobertaTokenizer` build their steps anew, and would drop the added ones."""
    original = base.transformers
    roles = {f"{role}_token": getattr(original, f"{role}_token") for role in ROLES}
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(settings)),
        model_input_names=original.model_input_names,
        clean_up_tokenization_spaces=original.clean_up_tokenization_spaces,
        extra_special_tokens=[t for t in original.all_special_tokens if t not in roles.values()],
        **{name: token for name, token in roles.items() if token},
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
    for line in _report_lines(extension, tokenizer.vocabulary.size):
        log.info("%s", line, extra={"workers_repeat_it": True})
    if len(extension.learned) < (config.learn_tokens or 0):
        log.warning(
            "tokenizer.learn_tokens is %d, but the training text repeats only %d words that the "
            "tokenizer lacks.",
            *(config.learn_tokens, len(extension.learned)),
        )


def _report_lines(extension: Extension, size: int) -> Iterator[str]:
    def some_of(words: list[str]) -> str:
        return ", ".join([*words[:WORDS_SHOWN], *["..."] * (len(words) > WORDS_SHOWN)])

    if extension.listed:
        counts = f"{len(extension.added):,} of the {len(extension.listed):,}"
        is_all = len(extension.added) == len(extension.listed)
        others = "" if is_all else " The others are one token already."
        yield f"Added {counts} words in tokenizer.add_tokens.{others}"
    if extension.learned:
        yield f"Learned {len(extension.learned):,} words: {some_of(extension.learned)}"
    before, after = extension.tokens_per_word
    yield (
        f"The vocabulary grows from {extension.first_new_id:,} to {size:,} tokens. Tokens per word "
        f"of the training text: {before:.3f} before, {after:.3f} after."
    )
