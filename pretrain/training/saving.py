"""An objective's tensors in a checkpoint: the export, and whatever the export cannot hold."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from pretrain.models.export import save_networks
from pretrain.objectives.base import Objective
from pretrain.storage import write_atomically
from pretrain.training.checkpoints import MODEL_FOLDER

UNEXPORTED_FILE = "objective.safetensors"


def save_objective(objective: Objective, tokenizer: Any, max_length: int, folder: Path) -> None:
    networks, converted = objective.networks(), objective.export_values()
    originals = {parameter: parameter.data for parameter in converted}
    try:
        for parameter, value in converted.items():
            parameter.data = value
        save_networks(networks, tokenizer, folder / MODEL_FOLDER)
    finally:
        for parameter, value in originals.items():
            parameter.data = value
    for name, document in objective.export_files(max_length).items():
        write_atomically(folder / MODEL_FOLDER / name, json.dumps(document, indent=2))

    exported = {t for n in networks.values() for t in (*n.parameters(), *n.buffers())} - set(
        converted
    )
    tensors = [*objective.named_parameters(), *objective.named_buffers()]
    if rest := {name: t.detach().cpu().clone() for name, t in tensors if t not in exported}:
        save_file(rest, folder / UNEXPORTED_FILE)


def load_unexported(objective: Objective, folder: Path) -> None:
    if (folder / UNEXPORTED_FILE).exists():
        tensors = dict([*objective.named_parameters(), *objective.named_buffers()])
        for name, stored in load_file(folder / UNEXPORTED_FILE).items():
            tensors[name].data.copy_(stored)
