"""Checkpoints on disk: writing, finding, checking and pruning them. docs/runs.md has the format.

A full checkpoint has all that a resume needs. A pinned one has only the weights of a step that was
the best so far by some criterion. So the newest pinned one up to a step is the best up to it.
"""

from __future__ import annotations

import fnmatch
import logging
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pretrain.checkpoint.state import (
    STATE_FILE,
    Criterion,
    DamagedCheckpointError,
    State,
    check_plain,
    first_problem,
    read_state,
)
from pretrain.config.schema import Config
from pretrain.data.checksums import digests_of_files
from pretrain.errors import InputError, PretrainError
from pretrain.files import atomic_folder, file_digest, remove_folder, value_digest, write_atomically

log = logging.getLogger(__name__)

OPTIMIZER_FILE = "optimizer.safetensors"
MODEL_FOLDER = "model"
AVERAGE_FOLDER = "average"  # It is laid out like a checkpoint, and has the averaged weights.
# Only listed files are checked and exported, so a checkpoint must list what it cannot do without.
_REQUIRED_MODEL_FILES = (
    f"{MODEL_FOLDER}/config.json",
    f"{MODEL_FOLDER}/tokenizer.json",
    f"{MODEL_FOLDER}/tokenizer_config.json",
    f"{MODEL_FOLDER}/model*.safetensors",
)


@dataclass(frozen=True)
class Weights:
    """The trained or the averaged weights of a step, which can be loaded or exported."""

    folder: Path  # It has `model/`, and any tensors that an export cannot hold.
    files: dict[str, str]  # The SHA-256 of each listed file in `model/`, by its name there.
    state: State
    config: Config
    output_dir: Path | None = None  # The folder with its run's log, for the model card.
    average: str | None = None  # If they are an average, this says which.

    @property
    def model_folder(self) -> Path:
        return self.folder / MODEL_FOLDER

    @property
    def tensor_files(self) -> dict[str, str]:
        names = sorted((name for name in self.files if name.endswith(".safetensors")), key=len)
        return {name: self.files[name] for name in names}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: State

    @classmethod
    def open(cls, folder: Path, check_files: bool = True) -> Checkpoint:
        state = read_state(folder)
        prefixes = ["", f"{AVERAGE_FOLDER}/"] if state.average else [""]
        required = [OPTIMIZER_FILE]
        if state.best_by:
            prefixes, required = [prefixes[-1] if state.exports_average else ""], []
        for pattern in [*required, *(p + name for p in prefixes for name in _REQUIRED_MODEL_FILES)]:
            if not fnmatch.filter(state.files, pattern):
                raise DamagedCheckpointError(f"{folder / STATE_FILE} does not list {pattern}")
        for name, digest in state.files.items() if check_files else ():
            check_plain(folder, name)
            if file_digest(folder / name) != digest:
                raise DamagedCheckpointError(f"{folder / name} is truncated or altered")
        return cls(folder, state)

    @property
    def step(self) -> int:
        return self.state.step

    @cached_property
    def config(self) -> Config:
        """A config that this release cannot read may be a later release's, so it is not damage."""
        try:
            config = Config.model_validate(self.state.config)
        except (ValidationError, PretrainError) as error:
            problem = first_problem(error)
        else:
            if config.schedule.total_steps and config.model.architecture:
                return config
            problem = "it lacks schedule.total_steps or model.architecture"
        raise InputError(
            f"{self.folder / STATE_FILE} has a config that this release cannot read ({problem}). "
            "Upgrade horovod-pretrain, or use another checkpoint."
        )

    @cached_property
    def contest(self) -> tuple[Criterion | None, int]:
        """A pinned checkpoint has beaten the earlier ones that have the same value here."""
        criterion = self.state.best_by
        return criterion, criterion.comparable_from(self.config, self.step) if criterion else 0

    def weights(self, averaged: bool = False) -> Weights:
        subfolder = AVERAGE_FOLDER if averaged else ""
        prefix, listed = f"{Path(subfolder, MODEL_FOLDER)}/", self.state.files
        files = {
            name.removeprefix(prefix): listed[name] for name in listed if name.startswith(prefix)
        }
        parent = self.folder.resolve().parent
        output_dir = parent.parent if parent.name == "checkpoints" else None
        average = str(self.state.average) if averaged else None
        return Weights(self.folder / subfolder, files, self.state, self.config, output_dir, average)

    @property
    def exported(self) -> Weights:
        """The weights that an export holds, and that the held-out metrics describe."""
        return self.weights(averaged=self.state.exports_average and bool(self.state.average))

    def copy_files(self, target: Path, names: Iterable[str] | None = None) -> None:
        """By default, copy all listed files, which does not include state.json."""
        for name in self.state.files if names is None else names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.folder / name, target / name)

    def copy_exported(self, target: Path) -> None:
        """Copy the files that a pinned checkpoint of this step has."""
        is_averaged = self.exported.average is not None
        names = (n for n in self.state.files if n.startswith(f"{AVERAGE_FOLDER}/") == is_averaged)
        self.copy_files(target, set(names) - {OPTIMIZER_FILE})

    def with_state(self, **changes: Any) -> Checkpoint:
        """Rewrite state.json with these changes."""
        state = self.state.model_copy(update=changes)
        write_atomically(self.folder / STATE_FILE, state.to_text())
        return Checkpoint(self.folder, state)


def _readable(folders: Iterable[Path]) -> list[Checkpoint]:
    """The checkpoints whose state can be read. Their other files are not checked."""
    checkpoints = []
    for folder in sorted(folders):
        with suppress(DamagedCheckpointError):
            checkpoints.append(Checkpoint.open(folder, check_files=False))
    return checkpoints


class Checkpoints:
    """The checkpoints of one output folder. To change them, the caller must hold its lock."""

    def __init__(self, output_dir: str | Path) -> None:
        self.folder = Path(output_dir) / "checkpoints"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def open(self, step: int) -> Checkpoint:
        checkpoint = Checkpoint.open(self.path(step))
        if checkpoint.step != step:
            raise DamagedCheckpointError(
                f"{checkpoint.folder} holds step {checkpoint.step}, so its name should be "
                f"{self.path(checkpoint.step).name}"
            )
        return checkpoint

    def newest(self) -> Checkpoint | None:
        """The newest intact checkpoint. It is None only if there are no checkpoints at all."""
        problems = []
        for step in reversed(self.steps()):
            try:
                checkpoint = self.open(step)
            except DamagedCheckpointError as error:
                problems.append(str(error))
                continue
            for problem in problems:
                log.warning("%s. Using the checkpoint of step %d.", problem, step)
            return checkpoint
        if problems:
            raise InputError(
                f"no checkpoint is intact: {'; '.join(problems)}. Restore one, or start again "
                "with another output_dir."
            )
        return None

    def full(self) -> list[Checkpoint]:
        return _readable(map(self.path, self.steps()))

    def newest_readable(self) -> Checkpoint | None:
        """This is quicker than `newest`, because it checks only the state."""
        found = (_readable([self.path(step)]) for step in reversed(self.steps()))
        return next((checkpoints[0] for checkpoints in found if checkpoints), None)

    def pinned(self) -> list[Checkpoint]:
        return _readable(self.folder.glob("best-*"))

    def dropped(self) -> list[Checkpoint]:
        """Pinned checkpoints of steps that a resume has taken again."""
        return _readable(self.folder.glob("dropped-*"))

    def write(self, state: State, write_files: Callable[[Path], None]) -> Checkpoint:
        target = self.path(state.step)
        if state.best_by:
            label = value_digest(state.best_by.model_dump())[:8]
            target = self.folder / f"best-{state.step:08d}-{label}"
        with atomic_folder(target) as partial:
            write_files(partial)
            state = state.model_copy(update={"files": digests_of_files(partial)})
            (partial / STATE_FILE).write_text(state.to_text())
        return Checkpoint(target, state)

    def drop(self, pinned: Checkpoint) -> None:
        target = self.folder / f"dropped-{pinned.step:08d}-{value_digest(pinned.state.files)[:8]}"
        remove_folder(target)  # If it exists, it has the same files.
        pinned.folder.rename(target)

    def set_aside_after(self, step: int) -> None:
        """Rename the damaged checkpoints that a resume skipped, and delete half-written ones."""
        for later in (s for s in self.steps() if s > step):
            damaged = self.path(later).with_suffix(".damaged")
            remove_folder(damaged)
            self.path(later).rename(damaged)
        for pattern in (".step-*", ".best-*", ".dropped-*"):
            for leftover in self.folder.glob(pattern):
                shutil.rmtree(leftover, ignore_errors=True)

    def prune(self, keep_last: int, also_kept: Collection[int]) -> None:
        for step in set(self.steps()[:-keep_last]) - set(also_kept):
            # If its state cannot be read it stays, because deleting it could not be undone.
            with suppress(InputError):
                if not read_state(self.path(step)).is_permanent:
                    remove_folder(self.path(step))

    def prune_pinned(self) -> None:
        """Keep the best of each contest, and the best up to each step that a run can resume."""
        pinned, needed = self.pinned(), set[Path]()
        for step in [*self.steps(), float("inf")]:
            newest = {each.contest: each.folder for each in pinned if each.step <= step}
            needed.update(newest.values())
        for folder in {each.folder for each in pinned} - needed:
            remove_folder(folder)


def find_checkpoint(path: Path) -> Checkpoint | None:
    """The checkpoint at `path`, or the newest one if `path` is an output folder."""
    if not os.path.lexists(path / STATE_FILE):
        return Checkpoints(path.parent if path.name == "checkpoints" else path).newest()
    try:
        return Checkpoint.open(path)
    except DamagedCheckpointError as error:
        raise InputError(f"{error}. Restore it, or name another checkpoint.") from error


def is_due(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
