"""pretrain rewind and pretrain branch"""

import shlex
from argparse import Namespace
from pathlib import Path

from pretrain.checkpoint.migrate import BEST_HISTORY_FOLDER
from pretrain.checkpoint.output_folder import (
    BEST_FOLDER,
    COMMAND_LOCK_FILE,
    as_yaml,
    claim_output_folder,
    cut_log,
)
from pretrain.checkpoint.resume import check_average_continues, inherit
from pretrain.checkpoint.rewind import (
    copy_parts,
    copy_run,
    decay_config,
    kept_checkpoint,
    set_aside_later_steps,
)
from pretrain.checkpoint.store import Checkpoint, Checkpoints
from pretrain.cli.common import config_source, new_folder
from pretrain.cli.console import show
from pretrain.export.best import pin_exports, read_record, restore_best
from pretrain.files import atomic_folder, remove_folder

DECAY_CONFIG_FILE = "decay.yaml"


def run_rewind(arguments: Namespace) -> int:
    source, step = config_source(arguments), arguments.step
    output_dir = source.output_dir() or source.validate().output_dir
    with source.locating_errors():
        checkpoint = kept_checkpoint(output_dir, step)
        with claim_output_folder(output_dir, COMMAND_LOCK_FILE), claim_output_folder(output_dir):
            pin_exports(Path(output_dir), checkpoint.state)
            aside = set_aside_later_steps(Path(output_dir), step)
            restore_best(Path(output_dir), step)
            cut_log(Path(output_dir), step + 1)
    if aside:
        show(f"Step {step} is now the newest checkpoint. What came after it is in {aside}.")
    else:
        show(f"Step {step} is already the newest checkpoint.")
    show(
        "To go on differently, add a phase to the config and train again. For example:\n"
        f"  phases:\n    - {{start_step: {step + 1}, skip_batches: 100}}"
    )
    return 0


def run_branch(arguments: Namespace) -> int:
    """This only reads the run's folder, so the run may be going on."""
    source, target = config_source(arguments), new_folder(arguments.into, "--into: ")
    output_dir = source.output_dir() or source.validate().output_dir
    with source.locating_errors():
        checkpoint = kept_checkpoint(output_dir, arguments.step)
        config = inherit(source, checkpoint).validate()
        decay = decay_config(config, checkpoint, arguments.decay_steps, target)
        end = checkpoint.step + arguments.decay_steps
        check_average_continues(decay.optimizer.averaging, end, checkpoint)
    with atomic_folder(target, replaces=False) as partial:
        copy_run(Path(output_dir), checkpoint, partial)
        _copy_best_model(Path(output_dir), checkpoint, partial)
        (partial / DECAY_CONFIG_FILE).write_text(as_yaml(decay), encoding="utf-8")
    show(
        f"Copied step {checkpoint.step} to {target}. To decay the learning rate until step {end}, "
        f"run: pretrain train {shlex.quote(str(target / DECAY_CONFIG_FILE))}"
    )
    return 0


def _copy_best_model(output_dir: Path, checkpoint: Checkpoint, target: Path) -> None:
    if not (record := read_record(output_dir / BEST_FOLDER)):
        return
    if not Checkpoints(output_dir).pinned():  # The best models exist only as exports.
        copy_parts(output_dir, target, [BEST_FOLDER, BEST_HISTORY_FOLDER])
        pin_exports(target, checkpoint.state)
        for pinned in (*Checkpoints(target).pinned(), *Checkpoints(target).dropped()):
            if pinned.step > checkpoint.step:
                remove_folder(pinned.folder)
    restore_best(target, checkpoint.step, record.criterion)
