"""The norms by layer are those of plain torch, on any number of workers."""

import numpy as np
import pytest
import torch
import transformers

from support.launching import run_jobs
from support.workspace import ELECTRA, read_metrics, read_weights

NORMS = ["execution={log_norms_by_layer: true, precision: fp64}", "train.max_grad_norm=0.1"]
LAYERS = [
    "bert.embeddings",
    "bert.encoder.layer.0",
    "bert.encoder.layer.1",
    "cls.predictions.transform.dense",
    "cls.predictions.transform.LayerNorm",
]


def norm_of(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).norm().item()


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "lamb", "muon", "stable_adamw"])
def test_the_norms_are_those_of_a_stock_model_before_clipping(workspace, optimizer):
    options = [*NORMS, f"optimizer.name={optimizer}", "execution.checkpoint_every=1"]
    out = workspace.train("out", *options)
    assert workspace.run("inspect", *options, "--step", 2, "--save", out / "2.npz").status == 0
    load = transformers.AutoModelForMaskedLM.from_pretrained
    before, after = load(out / "checkpoints/step-00000001/model"), load(out / "export")
    batch = {name: torch.from_numpy(array) for name, array in np.load(out / "2.npz").items()}
    before(**batch).loss.backward()
    expected = {
        "grad_norm/model.cls.predictions": norm_of([before.cls.predictions.bias.grad]),
        "weight_norm/model.cls.predictions": norm_of([after.cls.predictions.bias]),
    }
    for name in LAYERS:
        gradients = (p.grad for p in before.get_submodule(name).parameters())
        expected[f"grad_norm/model.{name}"] = norm_of(gradients)
        expected[f"weight_norm/model.{name}"] = norm_of(after.get_submodule(name).parameters())
    row = read_metrics(out)[-1]
    assert row["clipped_share"] == 1
    assert {k: v for k, v in row.items() if "_norm/" in k} == pytest.approx(expected, rel=1e-9)


def test_frozen_layers_have_no_gradient_norm(workspace):
    first, second = read_metrics(workspace.train("out", *NORMS, "train.embeddings_only_steps=1"))
    layer = "model.bert.encoder.layer.0"
    assert first[f"weight_norm/{layer}"] > 0
    assert [f"grad_norm/{layer}" in row for row in (first, second)] == [False, True]


def test_three_workers_log_the_same_norms_and_windows_and_learn_the_same(workspace):
    options = [*ELECTRA, "execution={bitwise: true, log_every: 3}", "train.steps=4", *NORMS]
    jobs = {"train": ["jobs.command", workspace.arguments("train", "three", *options)]}
    run_jobs(3, jobs, workspace.root / "jobs")
    rows = read_metrics(workspace.root / "three")
    assert rows == read_metrics(workspace.train("one", *options))
    for row in rows:  # A weight that two networks share counts once.
        by_layer = [value for name, value in row.items() if name.startswith("grad_norm/")]
        assert np.linalg.norm(by_layer) == pytest.approx(row["grad_norm"], rel=1e-9)
    plain = workspace.train("plain", *options, "execution.log_norms_by_layer=false")
    weights = (read_weights(out / "export") for out in (plain, workspace.root / "three"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
