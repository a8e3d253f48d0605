"""Training a WordPiece, byte-level BPE, Unigram or character tokenizer, repeatably."""

import io
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from pretrain.config.tokenizer import SMALLEST_BPE, TokenizerConfig
from pretrain.data.tokenizer.base import SPECIAL_TOKENS, Tokenizer, cached_tokenizer
from pretrain.data.tokenizer.pruning import without_rare_tokens
from pretrain.data.tokenizer.sample import (
    Sample,
    WeightedFiles,
    no_text_error,
    sample_identity,
    sample_of,
)
from pretrain.errors import SettingError, first_line

log = logging.getLogger(__name__)

# The trainers need about 90 bytes of memory for each symbol of text without spaces.
UNSPACED_SYMBOLS = 10_000_000
UNIGRAM_THREADS = 8  # The result depends on the thread count, so it is the same on all hosts.
TURKISH_FRACTION = 0.01  # About 4% of Turkish and Azerbaijani text is the dotless i.
LONGEST_WORDPIECE_WORD = 100  # The library takes a longer word for unknown.
_ROLES = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")
# This changes no id. It marks the words for masking, each with the space before it.
_WORD = r" ?\w+| ?\S|\s"
# These are GPT-2's words, except that marks such as Hindi's vowel signs stay with their letters.
_BPE_WORD = r"'(?:[stmd]|re|ve|ll)| ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


@dataclass(frozen=True)
class _Options:
    vocab_size: int
    min_count: int
    lowercase: bool
    strip_accents: bool
    is_turkish: bool

    @property
    def size_before_pruning(self) -> int:
        """The spare tokens take the places of those that turn out to be rare."""
        return self.vocab_size * 5 // 4 if self.min_count > 1 else self.vocab_size

    def turkish_steps(self) -> list[Any]:
        """Turkish has an i with a dot and one without, and each has its own capital."""
        small_letters = {"İ|I\N{COMBINING DOT ABOVE}": "i", "I": "\N{LATIN SMALL LETTER DOTLESS I}"}
        steps = [normalizers.Replace(Regex(big), small) for big, small in small_letters.items()]
        return steps if self.is_turkish else []

    def normalizer(self, *last_steps: Any) -> Any:
        """Strip the same accents as BERT does. `StripAccents` would also remove Indic vowels."""
        steps = self.turkish_steps()
        if self.strip_accents:
            steps += [normalizers.NFD(), normalizers.Replace(Regex(r"\p{Mn}"), "")]
        steps += [normalizers.Lowercase()] * self.lowercase
        return normalizers.Sequence([*steps, normalizers.NFC(), *last_steps])


def train_on_corpora(
    config: TokenizerConfig, corpora: WeightedFiles, cache: Path, model_lowercases: bool = False
) -> Tokenizer:
    assert config.train is not None
    algorithm, size = config.train.algorithm, config.train.vocab_size
    megabytes = config.train.sample_megabytes
    if algorithm == "bpe":
        size = max(size, SMALLEST_BPE)
    lowercase = model_lowercases if config.lowercase is None else config.lowercase
    settings = size, config.min_count, lowercase, bool(config.strip_accents)

    def train(folder: Path) -> None:
        log.info("Training a %s vocabulary of up to %d entries.", algorithm, size)
        with sample_of(corpora, megabytes * 1e6, cache) as texts:
            if algorithm in ("wordpiece", "bpe"):
                _limit_memory(texts, algorithm, megabytes)
            options = _Options(*settings, is_turkish=lowercase and _is_turkish(texts))
            if algorithm == "character":
                is_fasta = all(file.format == "fasta" for files, _ in corpora for file in files)
                trained = _train_characters(texts, options, is_fasta)
            else:
                trained = _TRAINERS[algorithm](texts, options)
                if config.min_count > 1:
                    trained = without_rare_tokens(trained, texts, config.min_count, size)
        _for_transformers(trained).save_pretrained(folder)

    identity = [algorithm, megabytes, settings, sample_identity(corpora, cache)]
    return cached_tokenizer(cache, identity, train)


def _limit_memory(texts: Sample, algorithm: str, sample_megabytes: float) -> None:
    """A user who raises the sample above its default of 100 MB raises this limit with it."""
    fraction = texts.limit_unspaced_text(
        algorithm, UNSPACED_SYMBOLS * max(1, sample_megabytes / 100)
    )
    if fraction < 1:
        log.info(
            "Text without spaces takes much memory to train on, so %.0f%% of the sample is used. "
            "To use more, raise tokenizer.train.sample_megabytes above 100.",
            100 * fraction,
        )


def _is_turkish(texts: Sample) -> bool:
    count = sum(text.count("\N{LATIN SMALL LETTER DOTLESS I}") for text in texts)
    return count > TURKISH_FRACTION * sum(map(len, texts))


def _train_wordpiece(texts: Iterable[str], options: _Options) -> Any:
    """Run the library's trainer with its two kinds of randomness removed.

    It numbers the `##x` tokens in hash order, and breaks ties between merges by those numbers. It
    also breaks ties between rare characters in hash order. So it is given those tokens, and the
    alphabet, in a fixed order.
    """
    strips = options.strip_accents
    bert = normalizers.BertNormalizer(lowercase=options.lowercase, strip_accents=strips)
    # Stripping accents already makes their composed and decomposed forms equal.
    steps = [*options.turkish_steps(), bert, *[normalizers.NFC()] * (not strips)]
    normalizer, splitter = normalizers.Sequence(steps), pre_tokenizers.BertPreTokenizer()
    frequency, inside_words = Counter[str](), set[str]()
    spaced = Counter(part for text in _with_short_words(texts) for part in text.split(" "))
    while spaced:  # Emptying it frees the memory for the trainer.
        part, count = spaced.popitem()
        for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(part)):
            inside_words.update(word[1:])
            for character in word:
                frequency[character] += count
    if not frequency:
        raise no_text_error()
    alphabet: list[str] = []
    inner_tokens: list[str] = []
    room = options.vocab_size - len(SPECIAL_TOKENS)
    for character in sorted(frequency, key=lambda c: (-frequency[c], c)):
        inner = [f"##{character}"] if character in inside_words else []
        if len(alphabet) + len(inner_tokens) + 1 + len(inner) > room:
            break
        alphabet.append(character)
        inner_tokens += inner
    trainer = trainers.WordPieceTrainer(
        vocab_size=options.size_before_pruning,
        min_frequency=options.min_count,
        special_tokens=[*SPECIAL_TOKENS, *sorted(inner_tokens)],
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    trained = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
    trained.normalizer, trained.pre_tokenizer = normalizer, splitter
    trained.train_from_iterator(_with_short_words(texts), trainer)
    tokenizer = tokenizers.Tokenizer(trained.model)  # In `trained`, the `##x` tokens are special.
    tokenizer.normalizer, tokenizer.decoder = normalizer, decoders.WordPiece()
    short_words = pre_tokenizers.Split(Regex(f".{{{LONGEST_WORDPIECE_WORD}}}"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([splitter, short_words])
    return tokenizer


def _train_bpe(texts: Iterable[str], options: _Options) -> Any:
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.normalizer = options.normalizer()
    # `ByteLevel` would also add its space after a mask token, as in "[MASK].".
    first_space = pre_tokenizers.Metaspace(" ", prepend_scheme="first", split=False)
    words = pre_tokenizers.Split(Regex(_BPE_WORD), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([first_space, words, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=options.size_before_pruning,
        min_frequency=options.min_count,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_with_short_words(texts), trainer)
    return tokenizer


def _train_unigram(texts: Iterable[str], options: _Options) -> Any:
    """Use SentencePiece, as the `tokenizers` trainer sums in hash order and is not repeatable."""
    import sentencepiece

    normalizer, model = options.normalizer(), io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(
                " ".join(normalizer.normalize_str(text).split())
                for text in _with_short_words(texts)
            ),
            model_writer=model,
            vocab_size=options.vocab_size - len(SPECIAL_TOKENS) + 1,  # It adds an unknown token.
            hard_vocab_limit=False,
            character_coverage=0.9999,
            normalization_rule_name="identity",
            max_sentence_length=1 << 21,
            num_threads=UNIGRAM_THREADS,
            bos_id=-1,
            eos_id=-1,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        cause = first_line(error).rpartition("] ")[2].partition(". Increase")[0]
        raise SettingError(
            "tokenizer.train.vocab_size",
            f"no unigram vocabulary of this size fits the text ({cause}). Raise it, or use bpe.",
        ) from error
    trained = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    scored_tokens = [(trained.id_to_piece(n), trained.get_score(n)) for n in range(1, len(trained))]
    entries = [*((token, 0.0) for token in SPECIAL_TOKENS), *scored_tokens]
    tokenizer = tokenizers.Tokenizer(models.Unigram(entries, SPECIAL_TOKENS.index("[UNK]")))
    # Any whitespace becomes one space. Splitting at it would start a word after "[MASK]" too.
    one_space = normalizers.Replace(Regex(r"\s+▁|\s{2,}|[^\S ]"), " ")
    no_last_space = normalizers.Strip(left=False, right=True)
    tokenizer.normalizer = options.normalizer(no_last_space, one_space)
    # Splitting at "[" keeps the model from reading the text "[MASK]" as that entry.
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Split("[", "isolated")]
    )
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


_TRAINERS = {"wordpiece": _train_wordpiece, "bpe": _train_bpe, "unigram": _train_unigram}


def _train_characters(texts: Iterable[str], options: _Options, is_fasta: bool) -> Any:
    """`is_fasta` says that all of the texts are sequences, in capitals and without whitespace."""
    normalizer, lowercase = options.normalizer(), options.lowercase
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(normalizer.normalize_str(text))
    # A line break is read as a space, so the space needs a token even if no line has one.
    separators = [] if is_fasta or " " in counts else [" "]
    by_frequency = sorted(counts, key=lambda character: (-counts[character], character))
    alphabet = sorted(by_frequency[: options.vocab_size - len(SPECIAL_TOKENS) - len(separators)])
    entries = {token: id_ for id_, token in enumerate([*SPECIAL_TOKENS, *separators, *alphabet])}

    tokenizer = tokenizers.Tokenizer(models.BPE(entries, merges=[], unk_token="[UNK]"))
    # A space that only separates lines is special, so it is never masked or drawn as a replacement.
    tokenizer.add_special_tokens([*SPECIAL_TOKENS, *separators])
    tokenizer.decoder = decoders.Fuse()
    if is_fasta:
        # The export then reads a sequence as the FASTA reader does: in either case, and wrapped.
        tokenizer.normalizer = normalizers.Lowercase() if lowercase else _to_capitals(alphabet)
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    else:
        tokenizer.normalizer = normalizer
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_WORD), "isolated")
    return tokenizer


def _to_capitals(alphabet: Iterable[str]) -> Any:
    """The library has a normalizer for lower case only."""
    letters = [letter for letter in alphabet if letter in ascii_uppercase]
    return normalizers.Sequence([normalizers.Replace(each.lower(), each) for each in letters])


def _for_transformers(tokenizer: Any) -> Any:
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[(token, SPECIAL_TOKENS.index(token)) for token in ("[CLS]", "[SEP]")],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
        **dict(zip(_ROLES, SPECIAL_TOKENS, strict=True)),
    )


def _with_short_words(texts: Iterable[str]) -> Iterator[str]:
    """Split very long words. Training on them is slow, and teaches no more than their parts."""
    for text in texts:
        words = text.split(" ") if len(text) > 1000 else [text]
        yield " ".join(word if len(word) <= 1000 else _spaced(word) for word in words)


def _spaced(word: str) -> str:
    return " ".join(word[start : start + 100] for start in range(0, len(word), 100))
