"""Elastic runs. Workers that regroup resume from a checkpoint, just as a new launch does."""

from __future__ import annotations

import os
import socket
import time
from pathlib import Path

from filelock import FileLock, Timeout

from pretrain.config.schema import Config
from pretrain.distributed.group import Group
from pretrain.errors import SettingError
from pretrain.training.checkpoints import Checkpoints
from pretrain.training.output_folder import LOCK_FILE
from pretrain.training.recorder import explaining_disk_errors
from pretrain.training.trainer import Trainer

SECONDS_TO_WAIT_FOR_LOCK = 60
SECONDS_FOR_A_FILE_TO_APPEAR = 5  # On a network file system.


class HostsChangedError(Exception):
    """All have stopped, the step is saved, and it is time to regroup."""


def rescue(trainer: Trainer) -> None:
    """After the loss of a worker, the first survivor to get here saves the last whole step."""
    folder = Path(trainer.plan.config.output_dir)
    checkpoints = Checkpoints(folder)

    def is_unsaved() -> bool:
        return trainer.step > max(checkpoints.steps(), default=0)

    try:
        if is_unsaved():
            with (
                explaining_disk_errors(folder),
                FileLock(folder / LOCK_FILE, SECONDS_TO_WAIT_FOR_LOCK),
            ):
                if is_unsaved():
                    trainer.save(checkpoints, with_last_metrics=True)
    except Timeout:  # Another is still at it.
        pass


def check_shared_folder(config: Config, group: Group) -> None:
    """Any worker may become worker 0, and must then find the checkpoints."""
    name = group.gather_values("probe", f".probe-{os.urandom(8).hex()}")[0]
    probe = Path(config.output_dir) / name
    try:
        if group.rank == 0:
            probe.touch()
        group.gather_values("probe written", None)
        deadline = time.monotonic() + SECONDS_FOR_A_FILE_TO_APPEAR
        while not probe.exists() and time.monotonic() < deadline:
            time.sleep(0.5)
        blind = group.gather_values("probe seen", None if probe.exists() else socket.gethostname())
    finally:
        if group.rank == 0:
            probe.unlink(missing_ok=True)
    if host := next(filter(None, blind), None):
        raise SettingError(
            "output_dir",
            f"{host} does not share {config.output_dir} with worker 0, as an elastic run needs. "
            "Choose a shared file system, or a fixed -np with --max-restarts.",
        )
