"""From the config's patterns to files, and from a file to the digest of its content."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from pretrain.config.schema import DataConfig
from pretrain.config.values import BUILTIN_PREFIX
from pretrain.data.python_docs import builtin_file
from pretrain.errors import SettingError, did_you_mean
from pretrain.storage import file_digest, user_cache_dir, value_digest, write_atomically

# Read as plain text, these would train on their syntax without any error.
_STRUCTURED_SUFFIXES = {".json", ".csv", ".tsv", ".parquet", ".arrow"}
_PACKED_SUFFIXES = {".gz", ".zst", ".xz", ".bz2", ".zip", ".tar"}


def cache_dir(data: DataConfig) -> Path:
    return Path(data.cache_dir) if data.cache_dir else user_cache_dir()


def find_files(data: DataConfig, split: str) -> list[Path]:
    """The files of `data.train` or `data.eval`: in the list's order, then by name."""
    key = f"data.{split}"
    patterns: Sequence[str] = getattr(data, split) or ()
    found: dict[Path, Path] = {}
    for pattern in patterns:
        for path in _expand(pattern, key, cache_dir(data)):
            _check_plain_text(path, key)
            found.setdefault(path.resolve(), path)
    return list(found.values())


def _expand(pattern: str, key: str, cache: Path) -> list[Path]:
    if pattern.startswith(BUILTIN_PREFIX):
        return [builtin_file(pattern, key, cache)]
    matches = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
    files = [file for match in matches for file in _files_under(Path(match))]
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


def _files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    names = sorted(glob.glob("**", root_dir=path, recursive=True))  # Leaves out hidden files.
    return [path / name for name in names if not (path / name).is_dir()]


def _check_plain_text(path: Path, key: str) -> None:
    suffix = path.suffix.lower()
    if suffix in _PACKED_SUFFIXES:
        raise SettingError(key, f"{path} is compressed, and only plain text is read. Unpack it.")
    if suffix in _STRUCTURED_SUFFIXES:
        raise SettingError(
            key,
            f"{path} is a {suffix} file, and only plain text is read. Save its text as .txt, "
            "or contrastive pairs as .jsonl.",
        )
    if not path.is_file() or not os.access(path, os.R_OK):
        raise SettingError(
            key, f"{path} is not a readable, regular file. Check its permissions or its link."
        )


def content_digest(path: Path, cache: Path) -> str:
    """The file's SHA-256, remembered so that a launch need not read the corpus again."""
    status = path.stat()
    # Tools can set the modification time back, but not the change time.
    stamp = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    note = cache / "digests" / value_digest(stamp)
    if not note.exists():
        write_atomically(note, file_digest(path))
    return note.read_text()
