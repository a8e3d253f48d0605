"""The run's tokenizer, from whichever source, kept in the cache as a transformers folder."""

from __future__ import annotations

import json
import logging
import os
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray
from transformers import AutoTokenizer, BertTokenizer

from pretrain.config.schema import TokenizerConfig
from pretrain.data import subwords, wordpiece
from pretrain.data.files import content_digest
from pretrain.data.records import holds_records
from pretrain.data.sample import Sample
from pretrain.data.source import Source
from pretrain.errors import SettingError, first_line
from pretrain.storage import build_once, value_digest

log = logging.getLogger(__name__)

TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "sentencepiece.bpe.model")
_SETTINGS_FILES = ("tokenizer_config.json", "config.json", "special_tokens_map.json")


@dataclass(frozen=True)
class Vocabulary:
    """What masking needs to know of a tokenizer."""

    size: int
    cls_id: int
    sep_id: int
    pad_id: int
    mask_id: int
    special_ids: tuple[int, ...]

    @cached_property
    def ordinary_ids(self) -> NDArray[np.int64]:
        return np.setdiff1d(np.arange(self.size), self.special_ids)


class Encoded(NamedTuple):
    """Several texts' tokens, one text after the other."""

    tokens: NDArray[np.int64]
    word_starts: NDArray[np.bool_]  # Not yet set at the start of each text.
    lengths: NDArray[np.int64]


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stock: Any = AutoTokenizer.from_pretrained(folder)
        self.token_ids: dict[str, int] = self.stock.get_vocab()
        added = self.stock.added_tokens_decoder
        special_ids = {*self.stock.all_special_ids, *(i for i in added if added[i].special)}
        self.vocabulary = Vocabulary(
            size=max(self.token_ids.values()) + 1,
            cls_id=self.stock.cls_token_id,
            sep_id=self.stock.sep_token_id,
            pad_id=self.stock.pad_token_id,
            mask_id=self.stock.mask_token_id,
            special_ids=tuple(sorted(special_ids)),
        )
        # A copy, so that these settings do not reach the export.
        self.encoder = tokenizers.Tokenizer.from_str(self.stock.backend_tokenizer.to_str())
        self.encoder.no_truncation()
        self.encoder.no_padding()
        self.encoder.encode_special_tokens = True  # "[MASK]" in a corpus is text.
        self.unknown_id: int | None = self.stock.unk_token_id

    @cached_property
    def encoder_digest(self) -> str:
        """Changes with anything that could change how a text is encoded."""
        return value_digest([json.loads(self.encoder.to_str()), self.vocabulary.sep_id])

    @cached_property
    def vocabulary_digest(self) -> str:
        """Changes only with what the ids mean, and so survives a library upgrade."""
        return value_digest([self.token_ids, self.vocabulary.special_ids])

    @cached_property
    def encodes_spaces(self) -> bool:
        """Byte-level BPE does: "word" and " word" are different tokens."""
        return self.encoder.encode("a").ids != self.encoder.encode(" a").ids

    @cached_property
    def _splits_words(self) -> bool:
        return len(set(self.encoder.encode("a b", add_special_tokens=False).word_ids)) > 1

    def word_ids(self, encoding: tokenizers.Encoding) -> Sequence[int | None]:
        """For each token a number that changes where a word begins."""
        if self._splits_words:
            return encoding.word_ids
        # Some SentencePiece conversions take a whole text as one word, and mark spaces in tokens.
        return list(accumulate(int(token.startswith(("▁", " "))) for token in encoding.tokens))

    @cached_property
    def _starts_word(self) -> NDArray[np.bool_] | None:
        """By id, for BERT's kind of tokenizer, in which the token itself tells."""
        parts = json.loads(self.encoder.to_str())
        splitter, model = parts["pre_tokenizer"] or {}, parts["model"]
        prefix = model.get("continuing_subword_prefix")
        if (splitter.get("type"), model["type"], prefix) != ("BertPreTokenizer", "WordPiece", "##"):
            return None
        starts = np.ones(self.vocabulary.size, bool)
        starts[[id_ for token, id_ in model["vocab"].items() if token.startswith("##")]] = False
        return starts

    def encode_batch(self, texts: list[str]) -> list[tokenizers.Encoding]:
        """On every core. Where `as_arrays` can do without offsets, they are not worked out."""
        if self._starts_word is not None:
            return list(self.encoder.encode_batch_fast(texts, add_special_tokens=False))
        return list(self._bare_encoder.encode_batch(texts, add_special_tokens=False))

    @cached_property
    def _bare_encoder(self) -> tokenizers.Tokenizer:
        """Without the pass in which RoBERTa's kind trims offsets, which nothing here reads."""
        if not getattr(self.encoder.post_processor, "trim_offsets", False):
            return self.encoder
        bare = tokenizers.Tokenizer.from_str(self.encoder.to_str())
        bare.post_processor, bare.encode_special_tokens = None, True
        return bare

    def as_arrays(self, encodings: Sequence[tokenizers.Encoding]) -> Encoded:
        lengths = np.fromiter(map(len, encodings), np.int64)
        tokens, roles = _joined(e.ids for e in encodings), self.vocabulary
        if self._starts_word is not None:
            return Encoded(tokens, self._starts_word[tokens], lengths)
        if self.unknown_id is not None:  # Some models find "<mask>" in a text among their entries.
            special = [roles.cls_id, roles.sep_id, roles.pad_id, roles.mask_id]
            tokens[np.isin(tokens, special)] = self.unknown_id
        words = _joined(map(self.word_ids, encodings))
        return Encoded(tokens, np.diff(words, prepend=-1) != 0, lengths)


def _joined(lists: Iterable[Any]) -> NDArray[np.int64]:
    numbers = array("I")
    for part in lists:
        numbers.fromlist(part)  # Several times as fast as numpy reads Python's integers.
    return np.array(numbers, np.int64)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in TOKENIZER_FILES)


def train_tokenizer(config: TokenizerConfig, files: Sequence[Path], cache: Path) -> Tokenizer:
    sources = [Source(path, is_pairs=holds_records(path)) for path in files]
    return train_on_corpora(config, [(sources, 1.0)], cache)


def train_on_corpora(
    config: TokenizerConfig, corpora: Sequence[tuple[Sequence[Source], float]], cache: Path
) -> Tokenizer:
    """Each corpus comes with its share of the sample."""
    assert config.train is not None
    training = config.train
    lowercase, strip_accents = config.lowercase is not False, bool(config.strip_accents)

    def train() -> Any:
        name, size = training.algorithm, training.vocab_size
        log.info("Training a %s vocabulary of up to %d entries.", name, size)
        with closing(Sample(cache)) as texts:
            for sources, share in corpora:
                texts.add(sources, share * training.sample_megabytes * 1e6)
            if not texts:
                raise SettingError("data.train", "these files hold no text. Name files that do.")
            if name != "wordpiece":
                trainer = subwords.train_bpe if name == "bpe" else subwords.train_unigram
                return trainer(texts, size, lowercase, strip_accents)
            entries = wordpiece.train_vocabulary(texts, size, lowercase, strip_accents)
        return BertTokenizer(vocab=entries, do_lower_case=lowercase, strip_accents=strip_accents)

    every = [source for sources, _ in corpora for source in sources]
    # The usual choices are left out, which keeps the names of vocabularies that are in caches.
    settings = training.model_dump(
        exclude={"algorithm"} if training.algorithm == "wordpiece" else None
    )
    identity = [[content_digest(s.path, cache) for s in every], settings, lowercase, strip_accents]
    variants = [source.variant() for source in every]
    if len(corpora) > 1 or any(variant not in ([], ["records"]) for variant in variants):
        identity += [variants, [[len(sources), share] for sources, share in corpora]]
    return _cached(cache, identity, train)


def load_tokenizer(config: TokenizerConfig, source: str, key: str, cache: Path) -> Tokenizer:
    """`source` is a hub name, a folder or a vocab.txt, and `key` is the setting that named it."""
    path = Path(source)
    if (path / "vocab.txt").exists() and not any((path / n).exists() for n in _SETTINGS_FILES[:2]):
        path = path / "vocab.txt"
    if path.is_file():
        if path.suffix == ".json":
            raise SettingError(key, f"{path} is one file of a tokenizer. Name its folder instead.")
        identity = [content_digest(path, cache), config.lowercase, config.strip_accents]
        return _cached(cache, identity, lambda: _from_vocabulary_file(path, config))
    for option in ("lowercase", "strip_accents"):
        if getattr(config, option) is not None:
            raise SettingError(
                f"tokenizer.{option}", f"'{source}' brings its own setting. Set this one to null."
            )
    if not path.is_dir():
        return _cached(cache, source, lambda: _from_pretrained(source, key))
    if not has_tokenizer(path):
        raise SettingError(key, f"{path} holds no tokenizer. Name one in tokenizer.source.")
    names = (*TOKENIZER_FILES, *_SETTINGS_FILES, "merges.txt", "added_tokens.json")
    digests = {name: content_digest(path / name, cache) for name in names if (path / name).exists()}
    return _cached(cache, digests, lambda: _from_pretrained(source, key))


def _cached(cache: Path, identity: object, make: Callable[[], Any]) -> Tokenizer:
    folder = cache / "tokenizers" / value_digest(identity)
    return Tokenizer(build_once(folder, lambda partial: make().save_pretrained(os.fspath(partial))))


def _from_vocabulary_file(path: Path, config: TokenizerConfig) -> Any:
    entries = wordpiece.read_vocabulary(path)
    lowercase, strip_accents = wordpiece.infer_normalization(entries)
    if config.lowercase is not None:
        lowercase, strip_accents = config.lowercase, strip_accents and config.lowercase
    if config.strip_accents is not None:
        strip_accents = config.strip_accents
    log.info("Reading %s with lowercase: %s, strip_accents: %s.", path, lowercase, strip_accents)
    return BertTokenizer(vocab=entries, do_lower_case=lowercase, strip_accents=strip_accents)


def _from_pretrained(source: str, key: str) -> Any:
    try:
        stock = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # The hub, JSON and tokenizers each raise types of their own.
        raise SettingError(
            key,
            f"cannot load a tokenizer from '{source}' ({first_line(error)}). Check the name or "
            "path; on a machine without internet, run 'pretrain prepare' where there is some.",
        ) from error
    roles = ("cls", "sep", "pad", "mask")
    if missing := [role for role in roles if getattr(stock, f"{role}_token_id") is None]:
        raise SettingError(
            key, f"'{source}' has no {', '.join(missing)} token. Use an encoder's tokenizer."
        )
    if not stock.is_fast or len(stock) <= len(stock.all_special_ids):
        raise SettingError(
            key, f"'{source}' has no vocabulary that the tokenizers library reads. Use another."
        )
    return stock
