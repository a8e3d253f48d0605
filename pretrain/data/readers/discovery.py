"""Finding the files that the config's patterns name, and what else lies among them."""

import functools
import glob
import json
import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path

import yaml

from pretrain.config.corpora import ReadingOptions
from pretrain.config.schema import DataConfig
from pretrain.config.values import BUILTIN_PREFIX
from pretrain.data.readers import fasta
from pretrain.data.readers.formats import as_input_file, format_of, inner_suffix, recognize_format
from pretrain.data.readers.input_file import HoldOut, InputFile
from pretrain.data.readers.python_docs import builtin_file
from pretrain.errors import SettingError, did_you_mean
from pretrain.files import file_digest, user_cache_dir, value_digest

log = logging.getLogger(__name__)

FILES_NAMED = 12
_ARCHIVE_SUFFIXES = {".zip", ".tar", ".tgz", ".txz", ".tbz", ".tbz2", ".tzst", ".7z", ".rar"}
# A downloaded dataset has such files beside its data.
_NOT_DATA = re.compile(
    r"readme[\w-]*(\.(md|txt|rst))?|licen[cs]e(\.(md|txt))?|.*\.py|dataset_infos?\.json"
    r"|_success|_\w*metadata",
    re.IGNORECASE,
)
# Spark, Hadoop, Hive, Impala, Databricks and Delta Lake write these beside a table's files.
_BOOKKEEPING = re.compile(
    r"_SUCCESS(\..*)?|_FAILED|_DONE|_(started|committed)_.*|_(common_|spark_)?metadata|_delta_log"
    r"|_delta_index|_change_data|_temporary|_te?mp[._].*|_logs|_symlink_format_manifest|_manifest"
    r"|_impala_insert_staging|deletion_vector_.*\.bin|.*_\$folder\$|.*\.crc",
)
_TRANSACTION_LOGS = ("_delta_log", ".hoodie", "metadata/*.metadata.json")
_SPLIT_WORDS = {
    "train": "train|training",
    "eval": "test[abs]?|testing|eval|evaluation|val|valid|validate|validation|dev|development"
    "|devtest|held_?out|hold_?out",
}
_ESCAPED_WILDCARD = re.compile(r"\[([*?\[])\]")
_WORD_BREAKS = re.compile(r"[^a-zA-Z]+|(?<=[a-z])(?=[A-Z])")


def cache_dir(data: DataConfig) -> Path:
    return Path(data.cache_dir) if data.cache_dir else user_cache_dir()


@dataclass(frozen=True)
class CorpusFiles:
    key: str  # The config key, such as "data.train.wiki".
    patterns: Sequence[str]
    options: ReadingOptions
    weight: float | None
    hold_out: HoldOut | None
    cache: Path

    def input_files(self) -> list[InputFile]:
        """The files come in the order of the patterns, and by name within a pattern."""
        found: dict[Path, Path] = {}
        for pattern in self.patterns:
            paths, _ = self._expand(pattern)
            kinds = {format_of(path) == "text": path for path in paths}
            if len(kinds) > 1 and not self.options.format:
                message = "Reading both plain text, such as %s, and records, such as %s."
                _log_once(logging.WARNING, message, kinds[True], kinds[False])
            for path in paths:
                _check_readable(path, self.key)
                found.setdefault(path.resolve(), path)
        return [
            as_input_file(path, self.options, hold_out=self.hold_out) for path in found.values()
        ]

    def recognized_files(self) -> list[InputFile]:
        """Like `input_files`, but it also recognizes WikiExtractor's files and FASTA."""
        files = self.input_files()
        if self.options.format:
            return files
        files = [_recognized(file, self.cache) if file.format == "text" else file for file in files]
        kinds = {file.format == "fasta": file.path for file in files}
        if len(kinds) > 1:
            message = "Reading both FASTA, such as %s, and other files, such as %s."
            _log_once(logging.WARNING, message, kinds[True], kinds[False])
        return files

    def report_contents(self) -> None:
        """Say what the folders and globs hold besides this split's data."""
        if self.hold_out and self.hold_out.is_held_out:
            return  # These are the files of `data.train`.
        split = self.key.split(".")[1]
        for pattern in self.patterns:
            paths, skipped = self._expand(pattern)
            if skipped:
                log.info("Skipping non-data files: %s.", _some_of(skipped))
            logs = (path for name in _TRANSACTION_LOGS for path in _base_folder(pattern).glob(name))
            if table_log := next(logs, None):
                log.warning(
                    "%s is a table's log, which is not applied. So any rows that it has deleted or "
                    "rewritten are read too. Export the table to avoid that.",
                    table_log,
                )
            if others := _files_of_other_splits(paths, pattern, split):
                log.warning(
                    "%s includes files that seem to be for %s: %s. To leave them out, name only "
                    "the files of one split, with a pattern such as 'DIR/%s*'.",
                    *(self.key, "evaluation" if split == "train" else "training"),
                    *(_some_of(others), "train" if split == "train" else "valid"),
                )

    def _expand(self, pattern: str) -> tuple[list[Path], list[Path]]:
        """Return the files to read, and those that the data's writer has left beside them."""
        paths = _expand(pattern, self.key, self.cache)
        skipped = _bookkeeping_files(paths, pattern) | _files_beside_fasta(paths)
        if len(skipped) == len(paths):
            raise SettingError(
                self.key, f"'{pattern}' holds no data, only files such as {paths[0]}. Add the data."
            )
        return [path for path in paths if path not in skipped], sorted(skipped)


def _some_of(paths: Sequence[Path]) -> str:
    """The first files of each numbered series come first, so that every kind is named."""
    firsts = {re.sub(r"\d+", "", str(path)): path for path in reversed(paths)}
    shown = sorted(list(dict.fromkeys([*reversed(firsts.values()), *paths]))[:FILES_NAMED])
    more = f" and {len(paths) - len(shown):,} more" if len(paths) > len(shown) else ""
    return ", ".join(map(str, shown)) + more


def corpora_of(data: DataConfig, split: str) -> dict[str, CorpusFiles]:
    """The corpora of `data.train` or `data.eval` by name. An unnamed corpus has the name ""."""
    fraction = data.eval if isinstance(data.eval, float) else None
    hold_out = HoldOut(fraction, split == "eval") if fraction else None
    value = data.train if fraction else getattr(data, split)
    key, cache = f"data.{split}", cache_dir(data)
    if isinstance(value, dict):
        return {
            name: CorpusFiles(f"{key}.{name}", c.files, c.reading(data), c.weight, hold_out, cache)
            for name, c in value.items()
        }
    if not value:
        return {}
    return {"": CorpusFiles(key, value, data.reading(), None, hold_out, cache)}


def find_files(data: DataConfig, split: str) -> list[Path]:
    return [f.path for corpus in corpora_of(data, split).values() for f in corpus.input_files()]


def _expand(pattern: str, key: str, cache: Path) -> list[Path]:
    if pattern.startswith(BUILTIN_PREFIX):
        return [builtin_file(pattern, key, cache)]
    matches = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
    files = [file for match in matches for file in _files_under(Path(match), key)]
    if files:
        return files
    if matches:
        raise SettingError(key, f"'{pattern}' holds no file. Put text files in it.")
    folder = os.path.dirname(pattern)
    neighbours = glob.glob("*", root_dir=folder) if os.path.isdir(folder) else []
    raise SettingError(
        key,
        f"no file matches '{pattern}'.{did_you_mean(os.path.basename(pattern), neighbours)} "
        "Paths are relative to the working directory.",
    )


def _files_under(path: Path, key: str) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / "dataset_dict.json").is_file():
        splits = sorted(state.parent for state in path.glob("*/state.json"))
        if len(splits) != 1:
            raise SettingError(
                key,
                f"{path} holds the splits {', '.join(split.name for split in splits)}. Name the "
                f"folder of one, such as {next(iter(splits), path)}.",
            )
        path = splits[0]
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        return _saved_dataset(path, key)
    children = [path / name for name in glob.glob("*", root_dir=path)]  # This skips hidden files.
    files = sorted((file for child in children for file in _files_under(child, key)), key=str)
    extras = [file for file in children if _NOT_DATA.fullmatch(file.name) and file.is_file()]
    if extras and any(format_of(file) != "text" for file in files if file not in extras):
        _log_once(logging.INFO, "Skipping non-data files: %s.", ", ".join(map(str, extras)))
        return [file for file in files if file not in extras]
    return files


@functools.lru_cache
def _log_once(level: int, message: str, *arguments: object) -> None:
    log.log(level, message, *arguments)


def _saved_dataset(folder: Path, key: str) -> list[Path]:
    """The files that `save_to_disk` listed. Other Arrow files there are caches left by `map`."""
    try:
        listed = json.loads((folder / "state.json").read_bytes())["_data_files"]
        return [folder / entry["filename"] for entry in listed]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise SettingError(key, f"{folder}/state.json is damaged. Rerun save_to_disk.") from error


def _check_readable(path: Path, key: str) -> None:
    if inner_suffix(path) in _ARCHIVE_SUFFIXES:
        raise SettingError(key, f"{path} is an archive of files. Unpack it, and name its folder.")
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        raise SettingError(
            key, f"{path} is not a readable, regular file. Check its permissions or its link."
        )


def _base_folder(pattern: str) -> Path:
    """The part of a pattern that the user spelled out, before any wildcard."""
    path = Path(pattern)
    if os.path.exists(pattern):
        return path
    while glob.has_magic(_ESCAPED_WILDCARD.sub("_", str(path))):
        path = path.parent
    return Path(_ESCAPED_WILDCARD.sub(r"\1", str(path)))


def _parts_below(path: Path, base: Path) -> tuple[str, ...]:
    return path.parts[len(base.parts) :]


def _bookkeeping_files(paths: Sequence[Path], pattern: str) -> set[Path]:
    """A file that the pattern names outright is never among them."""
    base = _base_folder(pattern)
    has_records = any(format_of(path) != "text" for path in paths)

    def is_bookkeeping(path: Path) -> bool:
        parts = _parts_below(path, base)
        return (
            bool(parts)
            and (
                any(map(_BOOKKEEPING.fullmatch, parts))
                or (has_records and path.name.startswith("_") and not path.suffix)
                # Iceberg's folder has an ordinary name, so its content decides.
                or (parts[-2:-1] == ("metadata",) and any(path.parent.glob("*.metadata.json")))
            )
        )

    return set(filter(is_bookkeeping, paths))


def _files_beside_fasta(paths: Sequence[Path]) -> set[Path]:
    """The indexes and notes that a folder or a glob brought in together with FASTA files."""
    if not any(inner_suffix(path) in fasta.SUFFIXES for path in paths):
        return set()
    return {p for p in paths if p.suffix in fasta.INDEX_SUFFIXES or _NOT_DATA.fullmatch(p.name)}


def _files_of_other_splits(paths: Sequence[Path], pattern: str, split: str) -> list[Path]:
    """The files that a folder or a glob brought into `split`, though they belong to another."""
    base = _base_folder(pattern)
    other = "eval" if split == "train" else "train"
    if _names_split(_words(_parts_below(Path(pattern), base)), other):
        return []  # The user asked for them by name.
    names = {path: _parts_below(path, base) for path in paths}
    has_this_split = any(_names_split(_words(parts), split) for parts in names.values())
    listed = _listed_in_card(base, other)

    def is_other(parts: tuple[str, ...]) -> bool:
        if any(fnmatch("/".join(parts), each) for each in listed):
            return True
        # Without files of this split, a name such as "test results.txt" is no sign of a split.
        return _names_split(_words(parts), other) and (
            has_this_split or any(_ends_with_split(part, other) for part in parts)
        )

    return [path for path, parts in names.items() if is_other(parts)]


def _words(parts: Sequence[str]) -> str:
    return "_".join(word.lower() for part in parts for word in _WORD_BREAKS.split(part) if word)


def _names_split(words: str, split: str) -> bool:
    return bool(re.search(f"(^|_)({_SPLIT_WORDS[split]})(set|data|split)?(_|$)", words))


def _ends_with_split(name: str, split: str) -> bool:
    """Whether only numbers, words such as "set", and suffixes follow the split's name."""
    filler = "_?(set|data|split|of|part|shard|matched|mismatched)"
    stems = [name.rsplit(".", count)[0] for count in range(4)]
    pattern = f"(^|_)({_SPLIT_WORDS[split]})({filler})*$"
    return any(re.search(pattern, _words([stem])) for stem in stems)


def _listed_in_card(folder: Path, split: str) -> list[str]:
    """The patterns that the `configs` of a Hugging Face dataset card give for such a split."""
    patterns: list[str] = []
    # A card is optional, and may hold anything.
    with suppress(OSError, ValueError, LookupError, TypeError, yaml.YAMLError, RecursionError):
        with (folder / "README.md").open(encoding="utf-8-sig") as file:
            before, front_matter, _ = re.split(r"(?m)^---$", file.read(1 << 20), maxsplit=2)
        for config in [] if before.strip() else yaml.safe_load(front_matter)["configs"]:
            with suppress(LookupError, TypeError):
                for entry in config["data_files"]:
                    if _names_split(_words([entry["split"]]), split):
                        paths = (
                            entry["path"] if isinstance(entry["path"], list) else [entry["path"]]
                        )
                        patterns += (path for path in paths if isinstance(path, str))
    return patterns


def content_digest(path: Path, cache: Path) -> str:
    """The file's SHA-256, remembered so that a launch need not read the corpus again."""
    return _remembered(file_digest, path, cache / "digests" / _stamp(path), "[0-9a-f]{64}")


def _recognized(file: InputFile, cache: Path) -> InputFile:
    """For a bz2 file this is remembered, since its first line takes a whole block to decompress."""
    if file.path.suffix.lower() != ".bz2":
        return replace(file, format=recognize_format(file.path))
    note, valid = cache / "formats" / _stamp(file.path), "text|wikiextractor|fasta"
    return replace(file, format=_remembered(recognize_format, file.path, note, valid))


def _stamp(path: Path) -> str:
    """Tools can set the modification time back, but not the change time."""
    status = path.stat()
    return value_digest(
        [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    )


@functools.cache  # A read-only cache cannot take the note.
def _remembered(compute: Callable[[Path], str], path: Path, note: Path, valid: str) -> str:
    """Keep the result in the file `note`. `valid` is its pattern, since a note may be damaged."""
    with suppress(OSError, ValueError):
        if re.fullmatch(valid, result := note.read_text()):
            return result
    result = compute(path)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(result)
    return result
