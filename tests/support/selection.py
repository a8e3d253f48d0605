"""A run whose held-out metrics go up and down, and what its log says about the best model."""

import json

from pretrain.files import file_digest
from support.workspace import read_metrics


def unsteady(workspace):
    return [
        workspace.with_eval,
        "seed=1",
        "optimizer={name: adamw, lr: 0.1}",
        "objective.mask_prob=0.4",
        "train={steps: 12, batch_size: 3}",
    ]


def best_step_in_log(output_dir, metric="eval/loss", choose=min, steps=range(1000)):
    rows = [row for row in read_metrics(output_dir) if metric in row and row["step"] in steps]
    return choose(rows, key=lambda row: row[metric])["step"]


def best_record(output_dir):
    return json.loads((output_dir / "best/best.json").read_text())


def weights_digest(folder):
    return file_digest(folder / "model.safetensors")
