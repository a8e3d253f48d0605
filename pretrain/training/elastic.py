"""Elastic runs. Workers that regroup resume from a checkpoint, just as a new launch does."""

import logging
import os
import socket
import time
from pathlib import Path

from filelock import FileLock, Timeout

from pretrain.checkpoint.output_folder import LOCK_FILE
from pretrain.checkpoint.state import State
from pretrain.checkpoint.store import Checkpoints
from pretrain.config.loader import ConfigSource
from pretrain.config.schema import Config
from pretrain.distributed.group import Group, WorkerLostError
from pretrain.errors import PretrainError, SettingError
from pretrain.files import value_digest
from pretrain.training.saving import take_snapshot
from pretrain.training.trainer import Trainer

log = logging.getLogger(__name__)

MAX_FAILURES_WITHOUT_A_LOSS = 3
SECONDS_TO_WAIT_FOR_LOCK = 60
SECONDS_FOR_A_FILE_TO_APPEAR = 5  # A network file system may show a new file late.


class HostsChangedError(Exception):
    """All workers have stopped and the step is saved, so they can now regroup."""


class FailureHistory:
    """Distinguishes a lasting error, such as a broken NCCL set-up, from the loss of a worker.

    Both reach a worker as the same exception. But after a lasting error all workers are still
    there, and regrouping does not help.
    """

    def __init__(self) -> None:
        self.identity = os.urandom(8).hex()
        self.members: set[str] = set()
        self.error: str | None = None  # What ended the last group, if it failed.
        self.count = 0  # Failures in a row, without a lost worker or a finished step between them.

    def note(self, error: Exception) -> None:
        self.error = str(error) if isinstance(error, WorkerLostError) else None

    def check_after_joining(self, group: Group) -> None:
        """Every worker must call this. Either all of them raise an error, or none does."""
        members = set(group.gather_values("members", self.identity))
        error = self.error if self.members <= members else None
        self.members, self.error, self.count = members, None, self.count + 1 if error else 0
        reports = group.gather_values("failures", [self.count, error])
        count, errors = max(n for n, _ in reports), [text for _, text in reports if text]
        if not errors:
            return
        cause = next((text for text in errors if "nccl" in text.lower()), errors[0])
        if count >= MAX_FAILURES_WITHOUT_A_LOSS:
            raise PretrainError(
                f"the workers have failed {count} times in a row although none was lost, so "
                f"regrouping does not help. The last failure: {cause} On GPUs, NCCL_DEBUG=INFO "
                "shows more."
            )
        log.warning("The workers regrouped after a failure, and none was lost: %s", cause)


def source_of_longest_member(source: ConfigSource, join_count: int, group: Group) -> ConfigSource:
    """Under plain horovodrun a new worker reads the config file, which may have been edited."""
    member = [join_count, -group.rank, value_digest(source.validate().model_dump(mode="json"))]
    members = group.gather_values("config digests", member)
    if len({digest for *_, digest in members}) == 1:
        return source
    sources = group.gather_values(
        "config", source.to_json() if member == list(max(members)) else None
    )
    log.info("The config file has changed. New workers use the one that the run started with.")
    return ConfigSource.from_json(next(filter(None, sources)))


def rescue(trainer: Trainer, state: State) -> None:
    """After the loss of a worker, the first survivor to get here saves the last finished step."""
    folder = Path(trainer.plan.config.output_dir)
    checkpoints = Checkpoints(folder)

    def is_unsaved() -> bool:
        return trainer.step > max(checkpoints.steps(), default=0)

    try:
        if is_unsaved():
            with FileLock(folder / LOCK_FILE, SECONDS_TO_WAIT_FOR_LOCK):
                if is_unsaved():
                    take_snapshot(trainer, state, copies=False).write(checkpoints)
    except Timeout:  # Another worker is still saving.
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
        hosts_without = group.gather_values(
            "probe seen", None if probe.exists() else socket.gethostname()
        )
    finally:
        if group.rank == 0:
            probe.unlink(missing_ok=True)
    if host := next(filter(None, hosts_without), None):
        raise SettingError(
            "output_dir",
            f"{host} does not share {config.output_dir} with worker 0, as an elastic run needs. "
            "Choose a shared file system, or a fixed -np with --max-restarts.",
        )
