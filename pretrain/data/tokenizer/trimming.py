"""`model.trim_vocabulary`: keeping the tokens that the training text needs.

A text that uses only kept tokens is cut as before. Each algorithm chooses among fewer candidates,
and the one that it chose is still there. Any other text falls back on shorter tokens, so the single
characters and the bytes stay too.
"""

import json
import logging
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from pretrain.data.tokenizer.base import Tokenizer, cached_tokenizer
from pretrain.data.tokenizer.export import portable_class
from pretrain.data.tokenizer.folders import BACKEND_FILE, SETTINGS_FILE, Settings
from pretrain.data.tokenizer.pruning import with_tokens
from pretrain.errors import SettingError

log = logging.getLogger(__name__)

# A trimmed tokenizer has the whole one in this subfolder, so that a prepared folder has it too.
_WHOLE_FOLDER = "whole"
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_FIRST_WORD = re.compile(r"\S+")


def is_trimmed(folder: Path) -> bool:
    return (folder / _WHOLE_FOLDER).is_dir()


def untrimmed(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer that this one was trimmed from, or else this one itself."""
    folder = tokenizer.folder
    return Tokenizer(folder / _WHOLE_FOLDER) if is_trimmed(folder) else tokenizer


def trim_tokenizer(
    whole: Tokenizer, texts: Iterator[str], prompts: Sequence[str], identity: object, cache: Path
) -> Tokenizer:
    """`identity` describes the texts, which are read only if the result is not in the cache."""

    def write(folder: Path) -> None:
        backend = json.loads(whole.transformers.backend_tokenizer.to_str())
        if (kind := backend["model"]["type"]) not in ("WordPiece", "BPE", "Unigram"):
            raise SettingError(
                "model.trim_vocabulary",
                f"a {kind} tokenizer cannot spell a dropped word in pieces. Remove this key.",
            )
        log.info("Reading data.train to find the tokens that it needs.")
        ids = {*whole.vocabulary.special_ids, *_used_ids(whole, texts, prompts)}
        ids.update(token["id"] for token in backend["added_tokens"])
        used = {token for token, id_ in whole.token_ids.items() if id_ in ids}
        kept = sorted(_needed_tokens(backend["model"], used), key=whole.token_ids.__getitem__)
        settings = json.loads((whole.folder / SETTINGS_FILE).read_bytes())
        settings.pop("added_tokens_decoder", None)  # It has the old ids.
        settings["tokenizer_class"] = portable_class(whole.transformers)
        for name, document in (SETTINGS_FILE, settings), (BACKEND_FILE, with_tokens(backend, kept)):
            (folder / name).write_text(json.dumps(document), encoding="utf-8")
        shutil.copytree(whole.folder, folder / _WHOLE_FOLDER, ignore=shutil.ignore_patterns(".*"))

    name = ["trimmed", whole.folder.name, whole.reads_special_tokens, prompts, identity]
    return cached_tokenizer(cache, name, write)


def _used_ids(tokenizer: Tokenizer, texts: Iterator[str], prompts: Sequence[str]) -> set[int]:
    """A text's first word may have other tokens after a space or a prompt, so all of those stay."""
    ids: set[int] = set()
    while batch := list(islice(texts, 1000)):
        firsts = {"", *(word[0] for word in map(_FIRST_WORD.search, batch) if word)}
        batch += (prefix + word for prefix in ("", " ", *prompts) for word in firsts)
        for encoding in tokenizer.encoder.encode_batch_fast(batch, add_special_tokens=False):
            ids.update(encoding.ids)
    return ids


def _needed_tokens(model: Settings, used: set[str]) -> set[str]:
    """The used tokens, those that they are merged from, and those that spell any other text."""
    vocabulary = dict(model["vocab"])
    prefix = model.get("continuing_subword_prefix") or ""
    suffix = model.get("end_of_word_suffix") or ""

    def characters(token: str) -> list[str]:
        """Each is written as the token that would stand for it in that place."""
        text = token.removeprefix(prefix).removesuffix(suffix) or token
        before, _, after = token.rpartition(text)
        parts = [before + text[0], *(prefix + character for character in text[1:])]
        return [*parts[:-1], parts[-1] + after]

    kept, may_dead_end = set(used), False
    for token in vocabulary:
        is_spelled = [part in vocabulary for part in characters(token)]
        if len(is_spelled) == 1 or not all(is_spelled) or _BYTE_TOKEN.fullmatch(token):
            kept.add(token)
        may_dead_end |= token.startswith(prefix) and not all(is_spelled[1:])
    if model["type"] == "Unigram":  # The score of an unknown character follows the lowest one.
        kept.add(min(vocabulary, key=vocabulary.__getitem__))
    elif model["type"] == "BPE":
        kept = _with_ancestors(kept, model["merges"], prefix)
    elif may_dead_end:
        # WordPiece never goes back. If "##bc" is the only way to write "c", then "xa ##bc" must
        # not become "x ##ab". So a token stays if a piece could reach beyond its end.
        pieces = [token.removeprefix(prefix) for token in vocabulary if token.startswith(prefix)]
        starts = {piece[:end] for piece in pieces for end in range(1, len(piece))}
        kept.update(t for t in vocabulary if any(t[n:] in starts for n in range(1, len(t))))
    return kept


def _with_ancestors(tokens: set[str], merges: Iterable[list[str]], prefix: str) -> set[str]:
    parents: dict[str, list[str]] = defaultdict(list)
    for first, second in merges:
        parents[first + second.removeprefix(prefix)] += [first, second]
    while new := {parent for token in tokens for parent in parents[token]} - tokens:
        tokens = tokens | new
    return tokens
