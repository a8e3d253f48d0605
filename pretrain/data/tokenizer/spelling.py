"""Translating between text and tokens in the same way for every family of tokenizer.

WordPiece marks the tokens that continue a word, whereas byte-level BPE and SentencePiece mark those
that follow a space. A `Spelling` says the same without either notation. That is how a new token
finds the tokens of a trained model that its embedding starts from.
"""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import tokenizers

from pretrain.data.tokenizer.base import BYTE_OF_LETTER, Tokenizer
from pretrain.data.tokenizer.folders import ROLES, Settings, steps_of

# Unicode reserves this character for use inside programs, so text does not contain it.
# `added_words.py` marks the end of an added word with it.
END_MARK = "\ufdd0"
SPACE_MARK = "▁"


class Spelling(NamedTuple):
    text: str  # A byte that is only part of a character is a surrogate, as in `os.fsdecode`.
    follows_space: bool


class Speller:
    def __init__(self, settings: Settings) -> None:
        self.settings: Settings = settings | dict.fromkeys(
            ("padding", "truncation", "post_processor")
        )
        self._added = {token["id"]: token for token in settings["added_tokens"]}

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Speller":
        return cls(json.loads(tokenizer.encoder.to_str()))

    @cached_property
    def encoder(self) -> tokenizers.Tokenizer:
        return _encoder(self.settings)

    @cached_property
    def family(self) -> Literal["wordpiece", "byte-level", "unigram", "other"]:
        if any(step["type"] == "ByteLevel" for step in steps_of(self.settings["pre_tokenizer"])):
            return "byte-level"
        kind = self.settings["model"]["type"]
        return "wordpiece" if kind == "WordPiece" else "unigram" if kind == "Unigram" else "other"

    def normalized(self, text: str) -> str:
        """The text under the tokenizer's casing, without any space that the tokenizer adds."""
        normalizer = self.encoder.normalizer
        text = normalizer.normalize_str(text) if normalizer else text
        return text.replace(END_MARK, "").strip(f" {SPACE_MARK}")

    def ids_of(self, spelling: Spelling) -> list[int]:
        """The tokens that this text is cut into. There are none for part of a character."""
        text, encoder = spelling.text, self.encoder
        if re.search("[\udc80-\udcff]", text):
            if self.family != "byte-level":
                return []
            raw = b" " * spelling.follows_space + text.encode(errors="surrogateescape")
            written = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}
            return [token.id for token in encoder.model.tokenize("".join(written[b] for b in raw))]
        if spelling.follows_space:
            return list(encoder.encode(f" {text}").ids)
        return list(self._encoder_inside_word.encode(text).ids)

    def spelling_of(self, token: str, id_: int) -> Spelling:
        added = self._added.get(id_)
        if self.family == "wordpiece":
            if not added and token.startswith(self._prefix) and token != self._prefix:
                return Spelling(token.removeprefix(self._prefix), False)
            return Spelling(token, not self._stands_alone(token))
        if self.family != "byte-level":
            if byte := re.fullmatch("<0x([0-9A-F]{2})>", token):
                token = bytes.fromhex(byte[1]).decode(errors="surrogateescape")
            token = token.replace(SPACE_MARK, " ")
        elif not added and set(token) <= BYTE_OF_LETTER.keys():
            token = bytes(BYTE_OF_LETTER[c] for c in token).decode(errors="surrogateescape")
        token = token.replace(END_MARK, "")
        follows_space = token.startswith(" ") or bool(added and added["lstrip"])
        return Spelling(token.removeprefix(" "), follows_space)

    def without_ids_from(self, count: int) -> "Speller":
        """The tokenizer as it was before the tokens from this id on were added to it."""
        model = dict(self.settings["model"])
        if isinstance(model["vocab"], list):
            model["vocab"] = model["vocab"][:count]
        else:
            model["vocab"] = {token: id_ for token, id_ in model["vocab"].items() if id_ < count}
        if "merges" in model:
            prefix, kept = model.get("continuing_subword_prefix") or "", model["vocab"].keys()
            model["merges"] = [
                [a, b] for a, b in model["merges"] if {a, b, a + b.removeprefix(prefix)} <= kept
            ]
        added = [token for id_, token in self._added.items() if id_ < count]
        return Speller(self.settings | {"model": model, "added_tokens": added})

    @property
    def _prefix(self) -> str:
        return str(self.settings["model"]["continuing_subword_prefix"])

    def _stands_alone(self, token: str) -> bool:
        """BERT makes a word of each punctuation mark and Chinese character, even without spaces."""
        splitter = self.encoder.pre_tokenizer
        if len(token) > 1 or not splitter:
            return False
        return len(splitter.pre_tokenize_str(self.normalized(f"a{token}"))) > 1

    @cached_property
    def _encoder_inside_word(self) -> tokenizers.Tokenizer:
        """It cuts a text as if that came directly after other characters."""
        if self.family == "wordpiece":
            vocabulary, prefix = self.settings["model"]["vocab"], self._prefix
            unknown = self.settings["model"]["unk_token"]
            inner = {t: id_ for t, id_ in vocabulary.items() if t.startswith(prefix)}
            inner |= {token.removeprefix(prefix): id_ for token, id_ in inner.items()}
            inner |= {t: i for t, i in vocabulary.items() if t == unknown or self._stands_alone(t)}
            model = self.settings["model"] | {"vocab": inner}
            return _encoder(self.settings | {"model": model, "added_tokens": []})
        no_space: dict[str, Settings] = {
            "Metaspace": {"prepend_scheme": "never"},
            "ByteLevel": {"add_prefix_space": False},
        }
        splitters = [
            s | no_space.get(s["type"], {}) for s in steps_of(self.settings["pre_tokenizer"])
        ]
        normalizers = [s for s in steps_of(self.settings["normalizer"]) if s["type"] != "Prepend"]
        changes = {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        }
        return _encoder(self.settings | changes)


def _encoder(settings: Settings) -> tokenizers.Tokenizer:
    encoder = tokenizers.Tokenizer.from_str(json.dumps(settings))
    encoder.encode_special_tokens = True  # The text "[MASK]" is cut like any other.
    return encoder


@dataclass(frozen=True)
class Origins:
    """A row starts as the mean of the old rows that its entry lists, or of all if it lists none."""

    old_ids: list[list[int]]
    shared_count: int  # This many tokens are in both vocabularies.


def origins_after_growth(tokenizer: Tokenizer, trained_count: int, row_count: int) -> Origins:
    """The first `trained_count` ids keep their meaning. The table will have `row_count` rows."""
    speller = Speller.of(tokenizer)
    former, special = speller.without_ids_from(trained_count), set(tokenizer.vocabulary.special_ids)
    new_ids = range(trained_count, tokenizer.vocabulary.size)
    old_ids = [[] if id_ in new_ids else [id_] for id_ in range(row_count)]
    for token, id_ in tokenizer.token_ids.items():
        if id_ in new_ids:
            old_ids[id_] = _former_ids(former, speller.spelling_of(token, id_), special)
    return Origins(old_ids, trained_count)


def origins_in_other_vocabulary(new: Tokenizer, old: Tokenizer, trained_count: int) -> Origins:
    """`old` is the model's tokenizer, of which the first `trained_count` ids have rows."""
    speller, former = Speller.of(new), Speller.of(old)
    if trained_count < old.vocabulary.size:
        former = former.without_ids_from(trained_count)
    special = set(old.vocabulary.special_ids)
    old_tokens = {token: id_ for token, id_ in old.token_ids.items() if id_ < trained_count}
    # BERT has both "." and "##.", and uses only the first. So the lowest id comes last, and wins.
    ordinary = sorted(((i, t) for t, i in old_tokens.items() if i not in special), reverse=True)
    by_spelling = {former.spelling_of(token, id_): id_ for id_, token in ordinary}
    by_role = {
        getattr(new.transformers, f"{role}_token_id"): id_
        for role in reversed(ROLES)
        if (id_ := getattr(old.transformers, f"{role}_token_id")) is not None
        and id_ < trained_count
    }
    old_ids: list[list[int]] = [[] for _ in range(new.vocabulary.size)]
    shared_count, new_special = 0, set(new.vocabulary.special_ids)
    for token, id_ in new.token_ids.items():
        spelling = speller.spelling_of(token, id_)
        is_same_notation = speller.family == former.family or id_ in new_special
        by_name = old_tokens.get(token) if is_same_notation else None
        matches = [
            m for m in (by_role.get(id_), by_name, by_spelling.get(spelling)) if m is not None
        ]
        old_ids[id_] = matches[:1] or _former_ids(former, spelling, special)
        shared_count += bool(matches)
    return Origins(old_ids, shared_count)


def _former_ids(former: Speller, spelling: Spelling, special: set[int]) -> list[int]:
    """The unknown token is left out, since it says nothing about the word."""
    return [id_ for id_ in former.ids_of(spelling) if id_ not in special]
