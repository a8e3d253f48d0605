"""Loading a tokenizer from the hub, a folder or a vocabulary file, with the right casing."""

import copy
import json
import logging
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import normalizers
from transformers import BertTokenizer

from pretrain import hub
from pretrain.config.tokenizer import TokenizerConfig
from pretrain.data.readers.discovery import content_digest
from pretrain.data.readers.formats import plain_lines
from pretrain.data.tokenizer import esm, folders
from pretrain.data.tokenizer.base import SPECIAL_TOKENS, Tokenizer, cached_tokenizer
from pretrain.data.tokenizer.folders import (
    BACKEND_FILE,
    GENERIC_CLASS,
    SETTINGS_FILE,
    Files,
    read_settings,
)
from pretrain.errors import InputError, SettingError

log = logging.getLogger(__name__)

CASED_FRACTION = 0.05  # A few names with capitals are less than this part of a vocabulary.


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in folders.VOCABULARY_FILES)


def check_matches_model(tokenizer: Tokenizer, model_folder: Path, key: str, cache: Path) -> None:
    """Refuse a tokenizer whose ids differ from those that the model has. `key` is its setting."""
    trained = tokenizer_of_model(model_folder, cache)
    # Only shared tokens are compared, because users rename unused entries to add domain terms.
    if trained and any(
        trained.token_ids.get(t, id_) != id_ for t, id_ in tokenizer.token_ids.items()
    ):
        raise SettingError(
            key,
            f"its ids are not those that the weights in {model_folder} were trained with. "
            "To use their own tokenizer, set tokenizer=null. To keep their layers under this one, "
            "set model.new_vocabulary=true.",
        )


def tokenizer_of_model(folder: Path, cache: Path) -> Tokenizer | None:
    if not has_tokenizer(folder):
        return None
    return _load(TokenizerConfig(), str(folder), "model.init_from", cache)


def load_tokenizer(config: TokenizerConfig, source: str, key: str, cache: Path) -> Tokenizer:
    """`source` is a hub name, a folder, a vocab.txt or a SentencePiece model. `key` named it."""
    tokenizer = _load(config, source, key, cache)
    if config.lowercase is None and _loses_capitals(tokenizer.transformers):
        raise SettingError(
            key,
            f"the tokenizer of {source} lowercases the text, but many of its tokens have capitals. "
            "If the model is a cased one, set tokenizer.lowercase=false, and otherwise true.",
        )
    return tokenizer


def _load(config: TokenizerConfig, source: str, key: str, cache: Path) -> Tokenizer:
    path, options = Path(source), [config.lowercase, config.strip_accents]

    def cached(identity: object, find_files: Callable[[], Files]) -> Tokenizer:
        return _cached(
            cache, [identity, options], lambda: _from_files(find_files(), config, source, key)
        )

    if not path.exists():
        return cached(source, lambda: _download(source, key))
    if path.is_dir():
        files = _files_of_folder(path, key)
        if "vocab.txt" in files and not files.keys() & {SETTINGS_FILE, "config.json"}:
            return _load(config, str(files["vocab.txt"]), key, cache)
    elif path.suffix == ".model":
        # The settings beside a SentencePiece model belong to it, but another vocabulary does not.
        files = {
            n: p
            for n, p in folders.files_in(path.parent).items()
            if n not in folders.VOCABULARY_FILES
        }
        files[folders.SENTENCEPIECE_FILES[0]] = path
    elif path.suffix == ".json":
        raise SettingError(key, f"{path} is one file of a tokenizer. Name its folder instead.")
    elif esm.is_vocabulary_file(path):
        files = {esm.VOCABULARY_FILE: path}
    else:
        identity = [content_digest(path, cache), *options]
        return _cached(cache, identity, lambda: _from_vocabulary_file(path, config))
    return cached({name: content_digest(p, cache) for name, p in files.items()}, lambda: files)


def _cached(cache: Path, identity: object, make: Callable[[], Any]) -> Tokenizer:
    return cached_tokenizer(cache, identity, lambda folder: make().save_pretrained(folder))


def _download(name: str, key: str) -> Files:
    return _files_of_folder(hub.download(name, key, folders.ALL_FILES, has_tokenizer), key, name)


def _files_of_folder(folder: Path, key: str, name: str | None = None) -> dict[str, Path]:
    if not has_tokenizer(folder):
        raise SettingError(
            key, f"{name or folder} holds no tokenizer. Name one in tokenizer.source."
        )
    return folders.files_in(folder)


def _from_vocabulary_file(path: Path, config: TokenizerConfig) -> Any:
    entries = _read_vocabulary(path)
    inferred = _infer_normalization(entries)
    return BertTokenizer(vocab=entries, **_choose_casing(config, *inferred, path))


def _from_files(files: Files, config: TokenizerConfig, source: str, key: str) -> Any:
    try:
        loaded = folders.read_tokenizer(files)
        is_settled = config.lowercase is not None and _loses_capitals(loaded)
        if inferred := _unstated_casing(loaded, files) or (is_settled and (True, True)):
            return folders.read_tokenizer(files, **_choose_casing(config, *inferred, source))
    except folders.UnusableTokenizerError as error:
        raise SettingError(
            key,
            f"cannot load a tokenizer from '{source}' ({error}). Download or copy it again, or "
            "name another in tokenizer.source.",
        ) from error
    for option in ("lowercase", "strip_accents"):
        if getattr(config, option) is not None:
            raise SettingError(
                f"tokenizer.{option}", f"'{source}' has its own setting. Set this one to null."
            )
    if getattr(loaded.backend_tokenizer.model, "dropout", None):
        # BPE dropout skips merges at random, so no two hosts would get the same tokens.
        loaded.backend_tokenizer.model.dropout = None
    return loaded


def _read_vocabulary(path: Path) -> dict[str, int]:
    tokens = [line.strip(" \t") for _, line in plain_lines(path)]
    while tokens and not tokens[-1]:
        tokens.pop()
    vocabulary: dict[str, int] = {}
    for token_id, token in enumerate(tokens):
        if not token or " " in token or "\t" in token:
            raise InputError(
                f"{path}:{token_id + 1}: expected one token, got {token[:40]!r}. A vocab.txt holds "
                "one on every line, because the line's position is its id."
            )
        if token in vocabulary:
            raise InputError(
                f"{path}:{token_id + 1}: {token!r} is already on line {vocabulary[token] + 1}. "
                "Replace one of the two with a placeholder such as [unused0]."
            )
        vocabulary[token] = token_id
    if missing := [token for token in SPECIAL_TOKENS if token not in vocabulary]:
        raise InputError(f"{path}: {', '.join(missing)} missing. Add each on a line of its own.")
    if len(vocabulary) == len(SPECIAL_TOKENS):
        raise InputError(f"{path}: there is no token but the special ones. Add the vocabulary.")
    return vocabulary


def _infer_normalization(vocabulary: dict[str, int]) -> tuple[bool, bool]:
    """Whether the vocabulary was made with lower-casing, and whether with accents stripped."""
    words = "".join(token for token in vocabulary if token[0] + token[-1] != "[]")
    lowercase = words == words.lower()
    accents = any(unicodedata.category(c) == "Mn" for c in unicodedata.normalize("NFD", words))
    return lowercase, lowercase and not accents


def _choose_casing(
    config: TokenizerConfig, lowercase: bool, strip_accents: bool, source: object
) -> dict[str, bool]:
    """The arguments of `BertTokenizer`. What the config sets replaces what was inferred."""
    if config.lowercase is not None:
        lowercase, strip_accents = config.lowercase, strip_accents and config.lowercase
    if config.strip_accents is not None:
        strip_accents = config.strip_accents
    log.info("Reading %s with lowercase: %s, strip_accents: %s.", source, lowercase, strip_accents)
    return {"do_lower_case": lowercase, "strip_accents": strip_accents}


def _unstated_casing(loaded: Any, files: Files) -> tuple[bool, bool] | None:
    """Whether to lowercase and to strip accents, if transformers only assumed BERT's defaults."""
    stated = read_settings(files, SETTINGS_FILE)
    is_bert = type(loaded.backend_tokenizer.normalizer).__name__ == "BertNormalizer"
    if "do_lower_case" in stated or not (is_bert and "do_lower_case" in loaded.init_kwargs):
        return None
    saved = read_settings(files, BACKEND_FILE).get("normalizer") or {}
    if saved.get("type") == "BertNormalizer":
        lowercase, strip_accents = saved["lowercase"], saved.get("strip_accents")
    else:
        vocabulary = loaded.backend_tokenizer.get_vocab(with_added_tokens=False)
        special = {"", *loaded.all_special_tokens}
        lowercase, strip_accents = _infer_normalization(
            {token: id_ for token, id_ in vocabulary.items() if token not in special}
        )
    if stated.get("strip_accents") is not None:
        strip_accents = stated["strip_accents"]
    return lowercase, lowercase if strip_accents is None else strip_accents


def _loses_capitals(loaded: Any) -> bool:
    """Whether a BERT tokenizer lowercases although its vocabulary is a cased one."""
    normalizer = loaded.backend_tokenizer.normalizer
    if not (type(normalizer).__name__ == "BertNormalizer" and normalizer.lowercase):
        return False
    vocabulary = loaded.backend_tokenizer.get_vocab(with_added_tokens=False)
    words = [token for token in vocabulary if token.removeprefix("##").isalpha()]
    return sum(word != word.lower() for word in words) > CASED_FRACTION * len(vocabulary)


def lowercases(tokenizer: Tokenizer | None) -> bool:
    normalizer = tokenizer.encoder.normalizer if tokenizer else None
    return normalizer is not None and normalizer.normalize_str("A").islower()


def with_lowercasing(tokenizer: Tokenizer, cache: Path) -> Tokenizer:
    """Make a tokenizer lowercase its text, as sentence-transformers' `do_lower_case` does."""
    if lowercases(tokenizer):
        return tokenizer

    def write(folder: Path) -> None:
        loaded = copy.deepcopy(tokenizer.transformers)
        backend = loaded.backend_tokenizer
        later_steps = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later_steps])
        loaded.save_pretrained(folder)
        # A class such as `BertTokenizer` would build its usual normalizer again when it is loaded.
        settings = json.loads((folder / SETTINGS_FILE).read_bytes())
        settings["tokenizer_class"] = GENERIC_CLASS
        (folder / SETTINGS_FILE).write_text(json.dumps(settings), encoding="utf-8")

    return cached_tokenizer(cache, ["lowercased", tokenizer.folder.name], write)
