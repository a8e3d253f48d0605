"""Reading a tokenizer's files, which may be untrusted.

transformers passes every entry of tokenizer_config.json to the class that the file names. Entries
can name code to run, other files to read, and templates to write. So transformers is given a
temporary folder that holds only the vocabulary files and the harmless settings.
"""

import json
import logging
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import (
    TOKENIZER_MAPPING_NAMES,
    tokenizer_class_from_name,
)

from pretrain.data.tokenizer import esm
from pretrain.errors import InputError, first_line

log = logging.getLogger(__name__)

BACKEND_FILE, SETTINGS_FILE = "tokenizer.json", "tokenizer_config.json"
GENERIC_CLASS = "PreTrainedTokenizerFast"  # transformers 4 and 5 both know this name.
SENTENCEPIECE_FILES = (
    "sentencepiece.bpe.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.model",
    "tokenizer.model",
)
VOCABULARY_FILES = (BACKEND_FILE, "vocab.txt", "vocab.json", *SENTENCEPIECE_FILES)
_SPECIAL_TOKENS_FILE, _MODEL_FILE = "special_tokens_map.json", "config.json"
SETTINGS_FILES = (SETTINGS_FILE, _SPECIAL_TOKENS_FILE, _MODEL_FILE)
ALL_FILES = (*VOCABULARY_FILES, *SETTINGS_FILES, "merges.txt", "added_tokens.json")

REQUIRED_ROLES = ("cls", "sep", "pad", "mask")
ROLES = (*REQUIRED_ROLES, "unk", "bos", "eos")
# ESM has no separator token and EuroBERT has neither, so their rows begin and end with these.
_SUBSTITUTE_ROLES = {"cls_token": "bos_token", "sep_token": "eos_token"}
# These are the only settings that may hold text, lists or mappings.
_TEXT_SETTINGS = {
    *(f"{role}_token" for role in ROLES),
    *("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens"),
    *("tokenizer_class", "model_input_names", "padding_side", "truncation_side"),
    *("errors", "prepend_scheme", "replacement", "src_lang", "tgt_lang"),
}
# The first name is added to a SentencePiece model that has neither.
_USUAL_NAMES = {
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "pad_token": ("[PAD]", "<pad>"),
    "mask_token": ("[MASK]", "<mask>"),
}

Files = Mapping[str, Path]  # This maps the name that transformers expects to the actual file.
Settings = dict[str, Any]  # This is the content of a tokenizer.json, or a part of it.


class UnusableTokenizerError(InputError):
    """The message is only the cause. The caller adds the place and the remedy."""


@contextmanager
def library_errors(prefix: str = "") -> Iterator[None]:
    """JSON, transformers and tokenizers each raise different types for a damaged file."""
    try:
        yield
    except BaseException as error:
        is_rust_panic = type(error).__name__ == "PanicException"
        if not (isinstance(error, Exception) or is_rust_panic):
            raise
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise UnusableTokenizerError(prefix + cause) from error


def reserved_ids(tokenizer: Any) -> set[int]:
    """The ids of the special tokens that have a role, unlike those that a user has added."""
    return {getattr(tokenizer, f"{role}_token_id") for role in ROLES} - {None}


def steps_of(component: Settings | None) -> list[Settings]:
    """The steps of a normalizer, a pre-tokenizer or the like, which may be a nested sequence."""
    if component and component["type"] == "Sequence":
        (inner,) = (value for key, value in component.items() if key != "type")
        return [step for part in inner for step in steps_of(part)]
    return [component] if component else []


def files_in(folder: Path) -> dict[str, Path]:
    return {name: folder / name for name in ALL_FILES if (folder / name).is_file()}


def read_settings(files: Files, name: str) -> dict[str, Any]:
    with library_errors(f"{name} is damaged: "):
        document = json.loads(files[name].read_bytes()) if name in files else {}
        if not isinstance(document, dict):
            raise ValueError("expected a JSON object")
    return document


def read_stored(folder: Path) -> Any:
    """Read a tokenizer that this project saved: in the cache, a prepared folder or a checkpoint."""
    files = {name: folder / name for name in (BACKEND_FILE, SETTINGS_FILE)}
    if missing := [name for name, path in files.items() if not path.is_file()]:
        raise UnusableTokenizerError(f"{missing[0]} is missing")
    return read_tokenizer(files)


def read_tokenizer(files: Files, **overrides: Any) -> Any:
    """Return the transformers tokenizer. `overrides` replace entries of tokenizer_config.json."""
    given, model = read_settings(files, SETTINGS_FILE), read_settings(files, _MODEL_FILE)
    if "auto_map" in given and not overrides:
        if BACKEND_FILE not in files:
            raise UnusableTokenizerError(
                f"it has no {BACKEND_FILE}, and the code that it names in auto_map is never run"
            )
        log.info(
            "%s names code of its own in auto_map. That code is not run, and the tokenizer is "
            "read from its %s.",
            *(files[SETTINGS_FILE], BACKEND_FILE),
        )
    settings = _harmless(given) | overrides
    special_tokens = _harmless(read_settings(files, _SPECIAL_TOKENS_FILE))
    vocabulary_files = {name: path for name, path in files.items() if name not in SETTINGS_FILES}
    with library_errors(), tempfile.TemporaryDirectory() as scratch:
        class_name = settings.get("tokenizer_class") or model.get("tokenizer_class")
        model_type = model.get("model_type")
        states_roles = BACKEND_FILE in files and "cls_token" in settings | special_tokens
        if not (class_name or model_type or states_roles):  # Only an old folder's files can tell.
            classes = {"vocab.txt": "BertTokenizer", "merges.txt": "RobertaTokenizer"}
            class_name = next((classes[name] for name in classes if name in files), None)
            if "vocab.txt" in files and esm.is_vocabulary_file(files["vocab.txt"]):
                class_name = esm.CLASS_NAME
        is_esm = (class_name or TOKENIZER_MAPPING_NAMES.get(model_type)) == esm.CLASS_NAME
        if is_esm and esm.VOCABULARY_FILE not in files:
            if BACKEND_FILE not in files:
                raise ValueError(f"{esm.VOCABULARY_FILE} is missing")
            class_name = GENERIC_CLASS
        _check_class(class_name)
        _check_link(files.get("vocab.txt"))
        if not files.keys() & set(VOCABULARY_FILES).difference(SENTENCEPIECE_FILES):
            source = next(files[name] for name in SENTENCEPIECE_FILES if name in files)
            expected = _sentencepiece_name(class_name or TOKENIZER_MAPPING_NAMES.get(model_type))
            if expected in (None, "tokenizer.model"):
                settings = _sentencepiece_roles(source) | settings
            if expected is None:
                class_name, model_type = GENERIC_CLASS, None
            vocabulary_files[expected or "tokenizer.model"] = source
        documents = {
            SETTINGS_FILE: settings | {"tokenizer_class": class_name},
            _SPECIAL_TOKENS_FILE: special_tokens,
            _MODEL_FILE: {"model_type": model_type}
            if model_type in TOKENIZER_MAPPING_NAMES
            else {},
        }
        for name, document in documents.items():
            Path(scratch, name).write_bytes(json.dumps(document, ensure_ascii=False).encode())
        for name, path in vocabulary_files.items():
            shutil.copyfile(path, Path(scratch, name))
        tokenizer = _load(scratch, files)
        if type(tokenizer).__name__ == esm.CLASS_NAME:
            tokenizer = esm.convert(tokenizer)
        for role, substitute in _SUBSTITUTE_ROLES.items():
            if getattr(tokenizer, role) is None and getattr(tokenizer, substitute) is not None:
                setattr(tokenizer, role, getattr(tokenizer, substitute))
        _check_usable(tokenizer)
    return tokenizer


def _harmless(settings: dict[str, Any]) -> dict[str, Any]:
    def is_harmless(name: str, value: Any) -> bool:
        is_file = name.endswith(("_file", "_files")) or name in ("vocab", "merges", "auto_map")
        is_plain = value is None or isinstance(value, int | float)
        return name in _TEXT_SETTINGS or (
            is_plain and not is_file and "code" not in name.split("_")
        )

    harmless = {name: value for name, value in settings.items() if is_harmless(name, value)}
    for name in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(harmless.get(name), dict):  # Each key would become an attribute.
            harmless[name] = list(harmless[name].values())
    return harmless


def _check_class(name: Any) -> None:
    """transformers would call `from_pretrained` on any of its classes that the file names."""
    named = name and tokenizer_class_from_name(name.removesuffix("Fast"))
    if named and named.__name__ not in ("PythonBackend", esm.CLASS_NAME) and not _is_fast(named):
        raise ValueError(f"its class, {name}, is not one that the tokenizers library runs")


def _is_fast(named: Any) -> bool:
    return isinstance(named, type) and issubclass(named, PreTrainedTokenizerFast)


def _check_link(vocabulary: Path | None) -> None:
    """Any text file loads as a vocab.txt, so a link could put a private file into the export."""
    if vocabulary is None or not vocabulary.is_symlink():
        return
    if not {b"[MASK]", b"<mask>"} & {*vocabulary.read_bytes().split()}:
        raise ValueError(f"vocab.txt links to {vocabulary.resolve()}, which is not a vocabulary")


def _sentencepiece_name(class_name: str | None) -> str | None:
    """The name under which this class looks for a SentencePiece model, if it reads one."""
    named = class_name and tokenizer_class_from_name(class_name)
    name = str(getattr(named, "vocab_files_names", {}).get("vocab_file"))
    return name if name.endswith(".model") else None


def _sentencepiece_roles(path: Path) -> dict[str, str]:
    """A SentencePiece model does not say which of its tokens an encoder should use for what."""
    import sentencepiece

    with library_errors(f"{path.name} is not a SentencePiece model: "):
        model = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
        tokens = set(model.id_to_piece(list(range(len(model)))))
    return {
        role: next((name for name in names if name in tokens), names[0])
        for role, names in _USUAL_NAMES.items()
    }


def _load(folder: str, files: Files) -> Any:
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception:
        # transformers' errors name no file, and for a damaged .model file they advise tiktoken.
        for name, path in files.items():
            if name.endswith(".json"):
                read_settings(files, name)
            elif name in SENTENCEPIECE_FILES:
                _sentencepiece_roles(path)
        raise


def _check_usable(tokenizer: Any) -> None:
    if not _is_fast(type(tokenizer)) or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no vocabulary that the tokenizers library reads")
    if missing := [
        role for role in REQUIRED_ROLES if getattr(tokenizer, f"{role}_token_id") is None
    ]:
        raise ValueError(f"it has no {', '.join(missing)} token, which an encoder needs")
    template = tokenizer.backend_tokenizer.post_processor
    empty = tokenizers.Encoding()
    template.process(empty)  # A damaged template loads, and fails only when it is used.
    template.process(empty, empty)
    # The model would get an embedding for every id up to the largest.
    if (largest := max(tokenizer.get_vocab().values())) > len(tokenizer) + 1_000_000:
        raise ValueError(
            f"it has {len(tokenizer):,} tokens, and one of them has the id {largest:,}"
        )
