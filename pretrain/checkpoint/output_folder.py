"""Locking and preparing the output folder, without overwriting files that no run wrote."""

import json
import logging
import mmap
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from pretrain.checkpoint.store import Checkpoints
from pretrain.config.schema import Config
from pretrain.errors import DiskError, SettingError
from pretrain.files import (
    atomic_folder,
    check_writable,
    explaining_disk_errors,
    remove_abandoned_folders,
    remove_scratch_files,
    write_atomically,
)

log = logging.getLogger(__name__)

LOCK_FILE = ".lock"
COMMAND_LOCK_FILE = ".command.lock"
STOP_FILE = "STOP"
METRICS_FILE, SAMPLES_FILE = "metrics.jsonl", "held-out-samples.log"
EXPORT_FOLDER, BEST_FOLDER = "export", "best"
TENSORBOARD_FOLDER, TRACKERS_FOLDER = "tensorboard", "trackers"
CONFIG_HEADER = "# Resolved by horovod-pretrain, and rewritten at each launch.\n"


@contextmanager
def claim_output_folder(output_dir: str, lock_name: str = LOCK_FILE) -> Iterator[None]:
    """Worker 0 holds `LOCK_FILE`. The user's command holds `COMMAND_LOCK_FILE`, across restarts."""
    folder = Path(output_dir)
    check_writable(folder, "output_dir")
    if not Checkpoints(folder).steps():
        _check_nothing_to_lose(folder)
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / lock_name)
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        raise SettingError(
            "output_dir",
            f"another run is using {folder}. Wait for it, or choose another folder. On a file "
            "system without flock, a killed run leaves its locks behind. If you are sure that no "
            f"run is going on, delete {folder / LOCK_FILE} and {folder / COMMAND_LOCK_FILE}.",
        ) from error
    try:
        _check_renaming(folder)
        yield
    finally:
        # A refused run leaves nothing behind.
        if is_new and set(os.listdir(folder)) <= {LOCK_FILE, COMMAND_LOCK_FILE}:
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()


def _check_renaming(folder: Path) -> None:
    """Take the steps of saving a checkpoint now, because some mounts cannot rename a folder."""
    parent = Checkpoints(folder).folder if Checkpoints(folder).folder.is_dir() else folder
    probe = parent / f".probe-{os.urandom(8).hex()}"
    try:
        with explaining_disk_errors(folder), atomic_folder(probe) as partial:
            write_atomically(partial / "file", "probe")
    except DiskError:
        raise
    except OSError as error:
        raise SettingError(
            "output_dir",
            f"the file system of {parent} cannot flush and rename files and folders "
            f"({error.strerror}), so no checkpoint could be saved. Mounts of object stores, such "
            "as gcsfuse or S3, often cannot. Choose a local disk, or a file system such as NFS or "
            "Lustre.",
        ) from error
    finally:
        shutil.rmtree(probe, ignore_errors=True)


def _is_ours(config_file: Path) -> bool:
    return config_file.is_file() and config_file.read_bytes().startswith(CONFIG_HEADER.encode())


def _check_nothing_to_lose(folder: Path) -> None:
    is_ours = _is_ours(folder / "config.yaml")
    for name in (EXPORT_FOLDER,) if is_ours else (EXPORT_FOLDER, "config.yaml", METRICS_FILE):
        if os.path.lexists(folder / name):
            raise SettingError(
                "output_dir",
                f"{folder} has no checkpoint to resume, and a new run would overwrite its {name}. "
                "Move that away, or choose another folder.",
            )


def prepare_output_folder(config: Config, step: int, first_unlogged_step: int) -> None:
    """Clear away what a killed launch has left, for a launch that continues after `step`."""
    folder = Path(config.output_dir)
    with explaining_disk_errors(folder):
        Checkpoints(folder).set_aside_after(step)
        remove_scratch_files(folder)
        remove_abandoned_folders(folder)
        save_config(config)
        cut_log(folder, first_unlogged_step)


def cut_log(folder: Path, first_step: int) -> None:
    """Drop the metrics of `first_step` and of all later steps."""
    with (folder / METRICS_FILE).open("ab") as metrics:
        metrics.truncate(_bytes_before(folder / METRICS_FILE, first_step))


def _bytes_before(path: Path, first_step: int) -> int:
    """It reads from the end, so that a late resume takes no longer than an early one."""
    if not path.stat().st_size:
        return 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as lines:
        size = end = lines.rfind(b"\n") + 1  # This leaves out a last line that was cut short.
        while end:
            start = lines.rfind(b"\n", 0, end - 1) + 1
            with suppress(ValueError, KeyError, TypeError):  # Someone else wrote this line.
                if json.loads(lines[start:end])["step"] < first_step:
                    break
                size = start
            end = start
    return size


def as_yaml(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def resolved_config_file(folder: Path) -> Path:
    """A folder into which a checkpoint was copied may hold the user's own config.yaml."""
    names = chain(["config.yaml"], (f"config.resolved-{number}.yaml" for number in count(1)))
    paths = (folder / name for name in names)
    return next(path for path in paths if _is_ours(path) or not os.path.lexists(path))


def save_config(config: Config) -> None:
    path = resolved_config_file(Path(config.output_dir))
    if path.name != "config.yaml":
        log.info("Keeping your config.yaml. The resolved config is in %s.", path)
    write_atomically(path, CONFIG_HEADER + as_yaml(config))
