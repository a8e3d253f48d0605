"""Checked JSON headers, and the one place where a damaged folder of the cache is built again."""

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from pretrain.errors import InputError, SettingError, first_line
from pretrain.files import build_once, file_digest, is_writable, user_cache_dir, value_digest

log = logging.getLogger(__name__)

# Shards, indexes and prepared folders share this number. From format 2 on, they have checksums.
FORMAT_VERSION = 2
# Only a shard with texts or scores has this format, and a prepared folder that holds such a shard.
NEWEST_FORMAT = 3
# Every name in the cache depends on this. Raise it when the same files would give other tokens.
CACHE_VERSION = 5
MAX_HEADER_BYTES = 1 << 28

Opened = TypeVar("Opened")
Header = dict[str, Any]


class DamagedDataError(InputError):
    """The message names the file and the damage. Whoever knows the remedy adds it."""


def default_cache_dir() -> Path:
    """Tokens give the text away, so only its owner may enter this folder."""
    folder = user_cache_dir()
    with suppress(OSError):  # A filled cache may be read-only.
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if (mode := folder.stat().st_mode) & 0o077:
            folder.chmod(mode & 0o700)
    return folder


def cache_entry(parent: Path, identity: object) -> Path:
    """The folder for whatever `identity` describes. It can be any value that JSON can hold."""
    return parent / value_digest([CACHE_VERSION, identity])


def write_header(path: Path, fields: Header, version: int = FORMAT_VERSION) -> None:
    fields = fields | {"format_version": version}
    path.write_text(json.dumps(fields | {"checksum": value_digest(fields)}, indent=1))


def read_header(
    path: Path, model: type[BaseModel], upgrade: Callable[[Header], Header] = dict
) -> Header:
    """Read a JSON object that has the fields of `model`, after `upgrade` if it is of format 1."""
    try:
        if path.stat().st_size > MAX_HEADER_BYTES:
            raise ValueError("it is too large")
        fields = json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise DamagedDataError(f"{path} is missing") from error
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedDataError(f"{path} is damaged ({first_line(error)})") from error
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(version, int) or version < 1:
        raise DamagedDataError(f"{path} is damaged (it has no format version)")
    if version > NEWEST_FORMAT:
        raise DamagedDataError(
            f"{path} has format {version}, and this release reads up to {NEWEST_FORMAT}. "
            "Upgrade horovod-pretrain, unless the file is damaged"
        )
    checksum = fields.pop("checksum", None)
    if (version > 1 or checksum) and checksum != value_digest(fields):
        raise DamagedDataError(f"{path} is damaged (it does not match its checksum)")
    header = upgrade(fields) if version == 1 else dict(fields)
    try:
        model.model_validate(header, strict=True)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise DamagedDataError(f"{path} is damaged ({field:.200}: {problem['msg']})") from error
    return header


def digests_of_files(folder: Path) -> dict[str, str]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): file_digest(path) for path in paths}


def check_digests(folder: Path, digests: Mapping[str, str]) -> None:
    for name, digest in digests.items():
        if not (folder / name).is_file():
            raise DamagedDataError(f"{folder / name} is missing")
        if file_digest(folder / name) != digest:
            raise DamagedDataError(f"{folder / name} is damaged (it does not match its checksum)")


def open_or_build(
    folder: Path,
    open_checked: Callable[[Path], Opened],
    build: Callable[[Path], object],
    tidies: bool = True,
) -> Opened:
    """Open a tokenizer, a shard or an index, and build it first if it is missing or damaged.

    `open_checked` raises `DamagedDataError`. `build` and `tidies` are as in `build_once`.
    """
    try:
        return open_checked(folder)
    except DamagedDataError as error:
        damage = error if folder.is_dir() else None

    def is_intact() -> bool:
        with suppress(DamagedDataError):
            open_checked(folder)
            return True
        return False

    def write(scratch: Path) -> None:
        if damage:
            log.warning("%s. Building it again.", damage)
        build(scratch)

    try:
        build_once(folder, write, is_intact, tidies)
    except OSError as error:
        if is_writable(folder) and is_writable(folder.parent):
            raise
        raise SettingError(
            "data.cache_dir",
            f"{damage or f'{folder} is missing'}, and the cache is read-only. Make it writable, "
            "or name another folder.",
        ) from error
    try:
        return open_checked(folder)
    except DamagedDataError as error:
        raise InputError(
            f"{error}, though it has just been built. Check that disk, or change data.cache_dir."
        ) from error
