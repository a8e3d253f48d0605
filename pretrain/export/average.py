"""The mean of a run's last checkpoints, computed from their files without building a model."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pretrain.checkpoint.state import DamagedCheckpointError
from pretrain.checkpoint.store import MODEL_FOLDER, Checkpoint, Checkpoints, Weights
from pretrain.errors import InputError, first_line
from pretrain.files import file_digest, scratch_folder
from pretrain.models.config import read_config
from pretrain.models.resize import repeated_positions

log = logging.getLogger(__name__)


def last_weights(newest: Checkpoint, count: int) -> list[Weights]:
    """The trained weights of the `count` checkpoints that end with `newest`, oldest first."""
    if not newest.weights().files:
        raise InputError(
            f"--average-last: {newest.folder} is a best model, and holds only an average already. "
            "Remove that flag, or name a folder like OUTPUT_DIR/checkpoints/step-00000100."
        )
    run = Checkpoints(newest.folder.resolve().parent.parent)
    is_in_run = run.path(newest.step) == newest.folder.resolve()
    earlier = [step for step in run.steps() if step < newest.step and is_in_run]
    if len(earlier) + 1 < count:
        raise InputError(
            f"--average-last {count}: up to step {newest.step}, {newest.folder.parent} has only "
            f"{len(earlier) + 1} checkpoint(s). Lower the number. A run keeps more of them with a "
            "higher execution.keep_last_checkpoints."
        )
    try:
        opened = [Checkpoint.open(run.path(step)) for step in earlier[len(earlier) + 1 - count :]]
    except DamagedCheckpointError as error:
        raise InputError(f"{error}. Restore it, or move that checkpoint away.") from error
    parts = [checkpoint.weights() for checkpoint in (*opened, newest)]
    for part in parts:
        if names := part.tensor_files.keys() ^ parts[-1].tensor_files.keys():
            raise _no_mean(f"only one of them has {MODEL_FOLDER}/{min(names)}", part, parts[-1])
        if part.files["config.json"] != parts[-1].files["config.json"]:
            log.warning(
                "The model of step %d has another config.json than that of step %d, as it does if "
                "its positions or RoPE changed between them. The export gets the later one.",
                *(part.state.step, newest.step),
            )
    return parts


@contextmanager
def mean_of(parts: list[Weights], scratch_parent: Path) -> Iterator[Weights]:
    """Yield temporary weights for exporting: the last model, with the mean of all tensors."""
    newest, state = parts[-1], parts[-1].state
    steps = ", ".join(str(part.state.step) for part in parts)
    with scratch_folder(scratch_parent / "mean") as scratch:
        files = {}
        for name in newest.files:
            path = scratch / MODEL_FOLDER / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if name in newest.tensor_files:
                _write_mean(parts, name, path)
            else:
                shutil.copyfile(newest.model_folder / name, path)
            files[name] = file_digest(path)
        if len(parts) > 1 or state.exports_average:  # The metrics were measured on other weights.
            state = state.model_copy(update={"held_out": {}})
        average = f"the mean of the weights of steps {steps}" if len(parts) > 1 else None
        yield replace(newest, folder=scratch, files=files, state=state, average=average)


def _write_mean(parts: list[Weights], name: str, target: Path) -> None:
    with ExitStack() as stack:
        files = [stack.enter_context(_open(part, name)) for part in parts]
        keys = files[-1].keys()
        for part, file in zip(parts, files, strict=True):
            if others := set(keys) ^ set(file.keys()):
                raise _no_mean(f"only one of them has {min(others)}", part, parts[-1])
        means = {
            key: _mean(key, [file.get_tensor(key) for file in files], parts, name) for key in keys
        }
        save_file(means, target, files[-1].metadata())


def _open(part: Weights, name: str) -> Any:
    path = part.model_folder / name
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise InputError(
            f"{path} is damaged ({first_line(error)}). Lower --average-last, or move that "
            "checkpoint away."
        ) from error


def _mean(key: str, tensors: list[Tensor], parts: list[Weights], name: str) -> Tensor:
    """`tensors` has the tensor `key` of the file `name`, from each of the checkpoints."""
    if not tensors[-1].is_floating_point():
        return tensors[-1]
    total = tensors[0].double()
    for tensor, (earlier, later) in zip(tensors[1:], pairwise(parts), strict=True):
        if key.endswith(".position_embeddings.weight") and len(tensor) > len(total):
            # The table has grown. The earlier tables grow in the same way.
            config = read_config((later.model_folder / name).parent, "CHECKPOINT")
            total = total[repeated_positions(config, len(total))]
        if tensor.shape != total.shape:
            raise _no_mean(f"{key} has another shape in each", earlier, later)
        total = total + tensor
    return (total / len(tensors)).to(tensors[-1].dtype)


def _no_mean(cause: str, earlier: Weights, later: Weights) -> InputError:
    return InputError(
        f"--average-last: {earlier.folder} and {later.folder.name} have no mean, because {cause}. "
        "Lower the number, or move one of them away."
    )
