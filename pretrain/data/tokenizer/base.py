"""The run's tokenizer. It is always loaded from a transformers folder, wherever it came from."""

import copy
import json
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray
from pydantic import BaseModel
from transformers.convert_slow_tokenizer import bytes_to_unicode

from pretrain.data.checksums import (
    cache_entry,
    check_digests,
    digests_of_files,
    open_or_build,
    read_header,
    write_header,
)
from pretrain.data.tokenizer import esm
from pretrain.data.tokenizer.export import fit_mask_token, pre_tokenizer_with_one_prefix
from pretrain.data.tokenizer.folders import (
    UnusableTokenizerError,
    library_errors,
    read_stored,
    reserved_ids,
    steps_of,
)
from pretrain.data.tokenizer.word_boundaries import correct_word_starts, needs_correction
from pretrain.errors import InputError
from pretrain.files import value_digest

UNKNOWN_WORD_TOKENS = "tokens_in_unknown_words"  # This is the name of one of a shard's counts.
# A byte-level tokenizer writes each byte as a letter.
BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}
SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")  # A trained tokenizer has these.
_DIGESTS_FILE = ".digests.json"


@dataclass(frozen=True)
class Vocabulary:
    """The size and the special ids of a tokenizer, which is all that masking needs."""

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
    """The concatenated tokens of several texts."""

    tokens: NDArray[np.int64]
    word_starts: NDArray[np.bool_]  # The shard writer sets it for each text's first token.
    lengths: NDArray[np.int64]


class Tokenizer:
    def __init__(self, folder: Path, reads_special_tokens: bool = False) -> None:
        """Without `reads_special_tokens`, "[SEP]" in a corpus is ordinary text."""
        self.folder, self.reads_special_tokens = folder, reads_special_tokens
        try:
            self.transformers: Any = read_stored(folder)
        except UnusableTokenizerError as error:
            raise InputError(
                f"cannot load the tokenizer in {folder} ({error}). Copy that folder again. If it "
                "is in data.cache_dir, delete it, and it will be rebuilt."
            ) from error
        self.token_ids: dict[str, int] = self.transformers.get_vocab()
        added = self.transformers.added_tokens_decoder
        special_ids = {*self.transformers.all_special_ids, *(i for i in added if added[i].special)}
        self.vocabulary = Vocabulary(
            size=max(self.token_ids.values()) + 1,
            cls_id=self.transformers.cls_token_id,
            sep_id=self.transformers.sep_token_id,
            pad_id=self.transformers.pad_token_id,
            mask_id=self.transformers.mask_token_id,
            special_ids=tuple(sorted(special_ids)),
        )
        # The encoder is a copy, so that these settings do not reach the export.
        self.encoder = tokenizers.Tokenizer.from_str(self._encoder_settings())
        self.encoder.no_truncation()
        self.encoder.no_padding()
        self.encoder.encode_special_tokens = True  # Their text is cut like any other.
        self.unknown_id: int | None = self.transformers.unk_token_id
        # Without words, each token counts as one.
        self.has_words = not esm.is_converted(self.transformers)

    def without_words(self) -> "Tokenizer":
        """The same tokenizer, for proteins or DNA."""
        other = copy.copy(self)
        other.has_words = False
        return other

    def _encoder_settings(self) -> str:
        settings = json.loads(self.transformers.backend_tokenizer.to_str())
        reserved = reserved_ids(self.transformers)
        if self.reads_special_tokens:  # The text around them must then be read as the export does.
            reserved = set()
            fit_mask_token(self.transformers, settings)
            if splitter := pre_tokenizer_with_one_prefix(self.transformers, settings):
                settings["pre_tokenizer"] = splitter
        # A special token that the user added, such as "[URL]", is one token in a corpus too.
        for token in settings["added_tokens"]:
            token["special"] = token["id"] in reserved
        return json.dumps(settings)

    @cached_property
    def encoder_digest(self) -> str:
        """This changes with anything that could change how a text is encoded."""
        settings = json.loads(self.encoder.to_str())
        # A checkpoint's tokenizer differs in these parts, and a resume must find the same shards.
        settings["post_processor"] = None
        if splitter := pre_tokenizer_with_one_prefix(self.transformers, settings):
            settings["pre_tokenizer"] = splitter
        settings["added_tokens"] = [
            t["id"] if t["special"] else t for t in settings["added_tokens"]
        ]
        return value_digest([settings, self.vocabulary.sep_id, self.reads_special_tokens])

    @cached_property
    def vocabulary_digest(self) -> str:
        """This changes only with the meaning of the ids, so it survives a library upgrade."""
        return value_digest([self.token_ids, self.vocabulary.special_ids])

    @cached_property
    def encodes_spaces(self) -> bool:
        """Whether "word" and " word" are different tokens, as in byte-level BPE."""
        bare, spaced = self.encode_batch(["a", " a"])
        return bool(bare.ids != spaced.ids)

    @cached_property
    def _splits_words(self) -> bool:
        return len(set(self._encode(["a b"], with_offsets=True)[0].word_ids)) > 1

    def word_ids(self, encoding: tokenizers.Encoding) -> Sequence[int | None]:
        """Return a number for each token. It changes where a word begins."""
        if self._splits_words:
            return encoding.word_ids
        # Some SentencePiece conversions take a whole text as one word, and mark spaces in tokens.
        return list(accumulate(int(token.startswith(("▁", " "))) for token in encoding.tokens))

    @cached_property
    def _starts_word(self) -> NDArray[np.bool_] | None:
        """Whether each id starts a word. Only BERT-style tokenizers mark that in the token."""
        settings = json.loads(self.encoder.to_str())
        (splitter, *_), model = steps_of(settings["pre_tokenizer"]) or [{}], settings["model"]
        prefix = model.get("continuing_subword_prefix")
        if (splitter.get("type"), model["type"], prefix) != ("BertPreTokenizer", "WordPiece", "##"):
            return None
        starts = np.ones(self.vocabulary.size, bool)
        starts[[id_ for token, id_ in model["vocab"].items() if token.startswith("##")]] = False
        return starts

    def encode_batch(self, texts: list[str]) -> list[tokenizers.Encoding]:
        """Encode on every core, and skip the offsets where `as_arrays` does not need them."""
        if not self.has_words:
            return self._encode(texts, with_offsets=False)
        if self._starts_word is None:
            return self._encode(texts, with_offsets=True)
        flags = _need_correction(texts)
        with_offsets = iter(self._encode(list(compress(texts, flags)), with_offsets=True))
        others = iter(self._encode(list(compress(texts, ~flags)), with_offsets=False))
        return [next(with_offsets if flag else others) for flag in flags.tolist()]

    def _encode(self, texts: list[str], with_offsets: bool) -> list[tokenizers.Encoding]:
        encode = self._bare_encoder.encode_batch if with_offsets else self.encoder.encode_batch_fast
        try:
            with library_errors():
                return list(encode(texts, add_special_tokens=False))
        except UnusableTokenizerError as error:
            raise InputError(
                f"the tokenizer in {self.folder} cannot encode the text ({error}). Use a tokenizer "
                "that has its unknown token in its vocabulary."
            ) from error

    @cached_property
    def _bare_encoder(self) -> tokenizers.Tokenizer:
        """The encoder without RoBERTa's trimming of offsets, which is slow and hides spaces."""
        if type(self.encoder.post_processor).__name__ == "TemplateProcessing":
            return self.encoder
        bare = tokenizers.Tokenizer.from_str(self.encoder.to_str())
        bare.post_processor, bare.encode_special_tokens = None, True
        return bare

    def unknown_characters(self, texts: list[str]) -> int:
        """The number of characters that are lost. One unknown token may stand for a whole line."""
        lost = (
            text[start:end].strip()
            for text, encoding in zip(texts, self._encode(texts, with_offsets=True), strict=True)
            for id_, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
            if id_ == self.unknown_id
        )
        written_out = self.transformers.unk_token
        return sum(len(part) for part in lost if part != written_out)

    def as_arrays(
        self,
        encodings: Sequence[tokenizers.Encoding],
        texts: Sequence[str] = (),
        counts: Counter[str] | None = None,
    ) -> Encoded:
        """Without the `texts` that were encoded, the tokenizer alone marks the words."""
        lengths = np.fromiter(map(len, encodings), np.int64)
        tokens, roles = _concatenate(e.ids for e in encodings), self.vocabulary
        if not self.has_words:
            return Encoded(tokens, np.ones(len(tokens), bool), lengths)
        if self._starts_word is not None:
            word_starts = self._starts_word[tokens]
        else:
            # Some models encode the text "<mask>" as that token.
            if self.unknown_id is not None and not self.reads_special_tokens:
                special = [roles.cls_id, roles.sep_id, roles.pad_id, roles.mask_id]
                tokens[np.isin(tokens, special)] = self.unknown_id
            word_starts = np.diff(_concatenate(map(self.word_ids, encodings)), prepend=-1) != 0
        flags = _need_correction(texts)
        if flags.any() and lengths[flags].any():
            pairs = chain.from_iterable(e.offsets for e in compress(encodings, flags))
            offsets = np.fromiter(chain.from_iterable(pairs), np.int64).reshape(-1, 2)
            chosen = np.repeat(flags, lengths)
            word_starts[chosen], unknown_count = correct_word_starts(
                list(compress(texts, flags)), lengths[flags], offsets, word_starts[chosen]
            )
            if unknown_count and counts is not None:
                counts[UNKNOWN_WORD_TOKENS] += unknown_count
        return Encoded(tokens, word_starts, lengths)


def _need_correction(texts: Sequence[str]) -> NDArray[np.bool_]:
    return np.fromiter(map(needs_correction, texts), bool, len(texts))


def _concatenate(lists: Iterable[Any]) -> NDArray[np.int64]:
    numbers = array("I")
    for values in lists:
        numbers.fromlist(values)  # This is several times faster than NumPy's conversion.
    return np.array(numbers, np.int64)


class _Digests(BaseModel):
    digests: dict[str, str]


def cached_tokenizer(cache: Path, identity: object, save: Callable[[Path], object]) -> Tokenizer:
    """`save` writes the tokenizer that `identity` describes, if the cache has no intact copy."""

    def open_checked(folder: Path) -> Path:
        check_digests(folder, read_header(folder / _DIGESTS_FILE, _Digests)["digests"])
        return folder

    def write(folder: Path) -> None:
        save(folder)
        write_header(folder / _DIGESTS_FILE, {"digests": digests_of_files(folder)})

    return Tokenizer(
        open_or_build(cache_entry(cache / "tokenizers", identity), open_checked, write)
    )
