"""The contents of a checkpoint in host memory, which can be written while training goes on."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from pretrain.checkpoint.state import Criterion, State
from pretrain.checkpoint.store import (
    AVERAGE_FOLDER,
    MODEL_FOLDER,
    OPTIMIZER_FILE,
    Checkpoint,
    Checkpoints,
)
from pretrain.errors import InputError, first_line
from pretrain.files import write_atomically
from pretrain.models.export import add_transformers4_fields, export_tensors
from pretrain.objectives.base import Objective

UNEXPORTED_FILE = "objective.safetensors"  # It has the tensors that the export cannot hold.


class ObjectiveSnapshot:
    def __init__(self, objective: Objective, max_length: int, copies: bool = True) -> None:
        """Without `copies`, tensors on a CPU are the live ones, so training must wait."""
        converted, self.networks = objective.export_values(), objective.networks()
        on_host: dict[Tensor, Tensor] = {}  # Tied weights are one key, and so stay one tensor.

        def exported(tensor: Tensor) -> Tensor:
            if tensor not in on_host:
                on_host[tensor] = converted.get(tensor, tensor).detach().to("cpu", copy=copies)
            return on_host[tensor]

        self.state_dicts = {}
        for subfolder, network in self.networks.items():
            trained = {n: exported(t) for n, t in network.state_dict(keep_vars=True).items()}
            self.state_dicts[subfolder] = export_tensors(network, trained)
            add_transformers4_fields(network.config)
        self.documents = {
            name: json.dumps(document, indent=2)
            for name, document in objective.export_files(max_length).items()
        }
        modules = objective.export_modules()
        self.module_tensors = {
            subfolder: {n: exported(t) for n, t in module.state_dict(keep_vars=True).items()}
            for subfolder, module in modules.items()
        }
        owners = [*self.networks.values(), *modules.values()]
        in_export = {t for owner in owners for t in (*owner.parameters(), *owner.buffers())}
        self.unexported = {
            name: tensor.detach().to("cpu", copy=True)
            for name, tensor in (*objective.named_parameters(), *objective.named_buffers())
            if tensor not in in_export or tensor in converted
        }

    def write(self, tokenizer: Any, folder: Path) -> None:
        model_folder = folder / MODEL_FOLDER
        for subfolder, network in self.networks.items():
            # transformers empties the dictionary that it is given.
            state_dict = dict(self.state_dicts[subfolder])
            network.save_pretrained(model_folder / subfolder, state_dict=state_dict)
            tokenizer.save_pretrained(model_folder / subfolder)
        for name, text in self.documents.items():
            write_atomically(model_folder / name, text)
        for subfolder, tensors in self.module_tensors.items():
            (model_folder / subfolder).mkdir(exist_ok=True)
            save_file(tensors, model_folder / subfolder / "model.safetensors", {"format": "pt"})
        if self.unexported:
            save_file(self.unexported, folder / UNEXPORTED_FILE)
        _share_tensor_files(folder)


@dataclass(frozen=True)
class Snapshot:
    state: State
    objective: ObjectiveSnapshot
    optimizer: dict[str, Tensor]
    tokenizer: Any
    averaged: ObjectiveSnapshot | None = None

    def write(self, checkpoints: Checkpoints) -> Checkpoint:
        return checkpoints.write(self.state, self._write_files)

    def pin(self, checkpoints: Checkpoints, best_by: Criterion) -> Checkpoint:
        """Write only the weights that an export would hold."""
        return checkpoints.write(
            self.state.model_copy(update={"best_by": best_by}), self._write_exported
        )

    def _write_exported(self, folder: Path) -> None:
        if self.averaged and self.state.exports_average:
            self.averaged.write(self.tokenizer, folder / AVERAGE_FOLDER)
        else:
            self.objective.write(self.tokenizer, folder)

    def _write_files(self, folder: Path) -> None:
        self.objective.write(self.tokenizer, folder)
        if self.averaged:
            self.averaged.write(self.tokenizer, folder / AVERAGE_FOLDER)
        save_file(self.optimizer, folder / OPTIMIZER_FILE)
        _share_tensor_files(folder)


def _share_tensor_files(folder: Path) -> None:
    """safetensors writes files that only their owner can read, whatever the umask is."""
    for tensor_file in folder.rglob("*.safetensors"):
        shutil.copymode(folder / MODEL_FOLDER / "config.json", tensor_file)


def load_unexported(objective: Objective, folder: Path) -> None:
    path = folder / UNEXPORTED_FILE
    if not path.exists():
        return
    try:
        stored = load_file(path)
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is damaged ({first_line(error)}). Restore it, or remove this checkpoint to "
            "resume from the one before."
        ) from error
    tensors = dict([*objective.named_parameters(), *objective.named_buffers()])
    owner = type(objective).__name__
    remedy = "Use the objective that wrote this checkpoint, or choose another output_dir."
    for name, tensor in stored.items():
        if name not in tensors:
            raise InputError(f"{path} holds the tensor {name!r}, which {owner} lacks. {remedy}")
        if tensor.shape != tensors[name].shape:
            raise InputError(
                f"{path}: {name} has the shape {list(tensor.shape)}, but {owner} needs "
                f"{list(tensors[name].shape)}. {remedy}"
            )
    for name, tensor in stored.items():
        tensors[name].data.copy_(tensor)
