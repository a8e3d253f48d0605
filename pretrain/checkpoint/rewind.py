"""Going on from an earlier checkpoint: a rewind in the run's folder, or a branch in a new one."""

import shutil
from collections.abc import Iterable
from itertools import count
from math import inf
from pathlib import Path

from pretrain.checkpoint.output_folder import (
    BEST_FOLDER,
    EXPORT_FOLDER,
    METRICS_FILE,
    SAMPLES_FILE,
    TENSORBOARD_FOLDER,
    TRACKERS_FOLDER,
    cut_log,
)
from pretrain.checkpoint.state import DamagedCheckpointError
from pretrain.checkpoint.store import Checkpoint, Checkpoints
from pretrain.config.schema import PHASE_SCHEMA, Config, ScheduleConfig
from pretrain.config.values import Ramp
from pretrain.errors import InputError, SettingError
from pretrain.files import atomic_folder
from pretrain.optim.schedules import first_different_rate, warmup_length

REWOUND_FOLDER = "rewound"
_STEPS_SHOWN = 20


def kept_checkpoint(output_dir: str, step: int) -> Checkpoint:
    checkpoints = Checkpoints(output_dir)
    if not (steps := checkpoints.steps()):
        raise SettingError(
            "output_dir",
            f"{output_dir} has no checkpoint. Give the config and the overrides that the run was "
            "trained with.",
        )
    if step not in steps:
        nearest = sorted(sorted(steps, key=lambda kept: abs(kept - step))[:_STEPS_SHOWN])
        raise InputError(
            f"--step: {checkpoints.folder} has no checkpoint of step {step}. Choose one of "
            f"{', '.join(map(str, nearest))}. To keep more of them in future, set "
            "execution.keep_checkpoints_every."
        )
    try:
        return checkpoints.open(step)
    except DamagedCheckpointError as error:
        raise InputError(f"--step: {error}. Restore it, or choose another step.") from error


def set_aside_later_steps(output_dir: Path, step: int) -> Path | None:
    """Move what came after `step` into a new output folder, and return that folder.

    The caller must hold the locks of `output_dir`. If this is cut short, it can be run again.
    """
    checkpoints = Checkpoints(output_dir)
    later = [checkpoints.path(kept) for kept in checkpoints.steps() if kept > step]
    later += [pinned.folder for pinned in checkpoints.pinned() if pinned.step > step]
    if not later:
        return None
    folders = (output_dir / REWOUND_FOLDER / str(number) for number in count(1))
    aside = next(folder for folder in folders if not folder.exists())
    with atomic_folder(aside) as copy:
        Checkpoints(copy).folder.mkdir()
        copy_parts(output_dir, copy, [METRICS_FILE, TENSORBOARD_FOLDER, "config.yaml", BEST_FOLDER])
    # The trackers' records and the samples hold the steps that are set aside.
    moved = [output_dir / name for name in (EXPORT_FOLDER, TRACKERS_FOLDER, SAMPLES_FILE)]
    for path in [*moved, *later]:
        if path.exists():
            shutil.move(path, aside / path.relative_to(output_dir))
    return aside


def copy_parts(output_dir: Path, target: Path, names: Iterable[str]) -> None:
    for name in names:
        if (output_dir / name).is_dir():
            shutil.copytree(output_dir / name, target / name)
        elif (output_dir / name).is_file():
            shutil.copyfile(output_dir / name, target / name)


def copy_run(output_dir: Path, checkpoint: Checkpoint, target: Path) -> None:
    """Copy what a new output folder needs to go on from the checkpoint. The run may be going on."""
    copy_parts(output_dir, target, [METRICS_FILE, TENSORBOARD_FOLDER])
    cut_log(target, checkpoint.step + 1)
    pinned = Checkpoints(output_dir).pinned()
    newest = {each.contest: each for each in pinned if each.step <= checkpoint.step}
    for each in (checkpoint, *newest.values()):
        Checkpoints(target).write(each.state, each.copy_files)


def decay_config(config: Config, checkpoint: Checkpoint, decay_steps: int, folder: Path) -> Config:
    """A run that equals the checkpoint's up to its step, and then decays the learning rate.

    The run gets another length, so everything that was a share of it is taken from the checkpoint,
    which has it in steps. Phases that had not begun are left out, and so is early stopping, which
    could cut the decay short. Only the run's last objective still comes, for the whole decay.
    """
    stored = checkpoint.config
    phases, name = (
        [*stored.begun_phases(checkpoint.step).values()],
        stored.after(inf).objective.name,
    )
    if name != stored.after(checkpoint.step).objective.name:
        switch = {"start_step": checkpoint.step + 1, "objective": {"name": name}}
        phases.append(PHASE_SCHEMA.model_validate(switch))
    changes = {
        "output_dir": str(folder),
        "schedule": _decay_schedule(config.schedule, checkpoint, decay_steps),
        "train.steps": checkpoint.step + decay_steps,
        "train.epochs": None,
        "train.tokens": None,
        "train.batch_size": stored.train.batch_size,
        "train.early_stopping": None,
        "phases": phases,
    }
    ramps = {key: value for key, value in stored.objective if isinstance(value, Ramp | dict)}
    return config.with_values(changes | {f"objective.{key}": ramp for key, ramp in ramps.items()})


def _decay_schedule(
    wanted: ScheduleConfig, checkpoint: Checkpoint, decay_steps: int
) -> ScheduleConfig:
    step, earlier = checkpoint.step, checkpoint.config.schedule
    schedule = ScheduleConfig(
        name="wsd",
        warmup_steps=warmup_length(earlier),
        decay_steps=decay_steps,
        total_steps=step + decay_steps,
        decay_shape=wanted.decay_shape,
        final_ratio=wanted.final_ratio,
    )
    if step < warmup_length(earlier):
        raise InputError(
            f"--step: the warm-up lasts until step {warmup_length(earlier)}. Choose a checkpoint "
            "of that step or a later one."
        )
    if first_lower := first_different_rate(schedule, earlier, step):
        raise InputError(
            f"--step: the run's own decay lowers the learning rate from step {first_lower} on. "
            "Choose an earlier checkpoint. A run to branch from needs the wsd or the constant "
            "schedule."
        )
    return schedule
