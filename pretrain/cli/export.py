"""pretrain export"""

from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

from pretrain.checkpoint.store import find_checkpoint
from pretrain.cli.common import new_folder
from pretrain.cli.console import show
from pretrain.errors import InputError
from pretrain.export.best import copy_best_model, read_record


def run_export(arguments: Namespace) -> int:
    if arguments.public and arguments.push_to_hub is None:
        raise InputError("--public applies only to a push. Add --push-to-hub OWNER/MODEL.")
    export = _export_best_model if read_record(arguments.checkpoint) else _export_checkpoint
    target = new_folder(arguments.folder)
    step, repository = export(arguments, target)
    if repository:
        from pretrain.hub import upload

        show(upload(target, repository, f"Add the model of step {step}"))
    return 0


def _export_checkpoint(arguments: Namespace, target: Path) -> tuple[int, str | None]:
    """Returns the exported step, and the repository to push it to."""
    checkpoint = find_checkpoint(arguments.checkpoint)
    if checkpoint is None:
        raise InputError(
            f"{arguments.checkpoint} is no checkpoint. Name a folder like "
            "OUTPUT_DIR/checkpoints/step-00000100 or OUTPUT_DIR/best, or name OUTPUT_DIR to export "
            "its newest checkpoint."
        )

    from pretrain.export.average import last_weights, mean_of
    from pretrain.export.model import export_model

    count = arguments.average_last
    with (
        mean_of(last_weights(checkpoint, count), target.parent)
        if count
        else nullcontext(checkpoint.exported)
    ) as exported:
        repository = _open_repository(arguments)
        export_model(exported, target)
    show(f"Exported step {checkpoint.step} to {target}")
    if exported.average:
        show(f"The model is {exported.average}.")
    return checkpoint.step, repository


def _export_best_model(arguments: Namespace, target: Path) -> tuple[int, str | None]:
    folder = arguments.checkpoint
    if arguments.average_last:
        raise InputError(
            f"--average-last needs a checkpoint, and {folder} is a best model. Remove that flag, "
            "or name a folder like OUTPUT_DIR/checkpoints/step-00000100."
        )
    if target.is_relative_to(folder.resolve()):
        raise InputError(f"{target} is inside {folder}, which a run replaces. Name another folder.")
    repository = _open_repository(arguments)
    record = copy_best_model(folder, target)
    show(f"Exported step {record.step}, the best by {record.metric}, to {target}")
    return record.step, repository


def _open_repository(arguments: Namespace) -> str | None:
    """This comes before the export, so that DIR stays free for another try if the hub refuses."""
    if arguments.push_to_hub is None:
        return None
    from pretrain.hub import open_repository

    return open_repository(arguments.push_to_hub, arguments.public)
