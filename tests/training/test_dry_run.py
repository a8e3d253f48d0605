"""Simulating a cluster, and suggesting a micro-batch size."""

import json
import re

import pytest
import torch

from pretrain.objectives.contrastive.objective import Contrastive
from pretrain.objectives.mlm.objective import MaskedLanguageModel
from pretrain.training import micro_batch_size
from support.transformers_steps import trainer_for
from support.workspace import CONTRASTIVE, assert_refused


def test_a_simulated_worker_takes_its_share_and_writes_nothing(workspace, monkeypatch):
    rows, forward = [], MaskedLanguageModel.forward
    monkeypatch.setattr(
        MaskedLanguageModel,
        "forward",
        lambda self, batch: rows.append(len(batch.inputs["input_ids"])) or forward(self, batch),
    )
    result = workspace.run("train", "train.batch_size=3072", "--dry-run", "--simulate-workers", 512)
    assert rows == [3] * (4 * 2 + 1)  # Four steps of two micro-batches, and the trial of memory.
    for words in (
        "as worker 0 of 512",
        "host time",
        "device time",
        "micro_batch_size=6 should fit",
    ):
        assert words in result.stdout
    assert not (workspace.root / "out").exists()


@pytest.mark.parametrize("bitwise", ["false", "true"])
def test_a_simulated_contrastive_worker_faces_the_whole_batchs_negatives(
    workspace, monkeypatch, bitwise
):
    counts, loss = [], Contrastive.loss
    monkeypatch.setattr(
        Contrastive, "loss", lambda *a: counts.append(len(a[2]["candidate"])) or loss(*a)
    )
    settings = [*CONTRASTIVE, "train.batch_size=192", f"execution.bitwise={bitwise}"]
    result = workspace.run("train", *settings, "--dry-run", "--simulate-workers", 64, "--json")
    assert json.loads(result.stdout)["workers"] == 64
    assert counts[:-1] == [192] * 4 * 2


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--simulate-workers", 4], "Add --dry-run"),
        (["--json"], "Add --dry-run"),
        (["--dry-run", "--simulate-workers", 4, "-np", 2], "Drop -np"),
        (["--dry-run", "--simulate-workers", 0], "a whole number from 1 up"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(workspace, flags, remedy):
    assert_refused(workspace.run("train", *flags), remedy)


@pytest.mark.parametrize("megabytes", [3, 20])
def test_the_suggested_size_fits_by_the_profilers_count(workspace, monkeypatch, megabytes):
    monkeypatch.setattr(micro_batch_size, "spare_bytes", lambda _: megabytes * 1e6)
    settings = ["data.layout=blocks", "train.batch_size=4096", "execution.micro_batch_size=8"]
    size = micro_batch_size.suggest_micro_batch_size(trainer_for(workspace, *settings))
    sizes = [f"train.batch_size={size}", f"execution.micro_batch_size={size}"]
    trainer = trainer_for(workspace, *settings, *sizes)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        trainer.take_step()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    peak = (
        torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
        .cumsum(0)
        .max()
    )
    assert 0.6 < peak / (megabytes * 1e6) < 1


@pytest.mark.parametrize(
    ("batch_size", "workers", "largest", "expected"),
    [(2048, 8, 200, 128), (256, 8, 200, 32), (10, 3, 3, 2)],
)
def test_the_suggestion_shares_the_batch_evenly(batch_size, workers, largest, expected):
    assert micro_batch_size.even_size(batch_size, workers, largest) == expected


def test_a_dry_run_that_runs_out_of_memory_names_a_size(workspace, monkeypatch):
    def forward(self, batch):
        if len(batch.inputs["input_ids"]) > 5:
            raise torch.OutOfMemoryError
        return original(self, batch)

    original = MaskedLanguageModel.forward
    monkeypatch.setattr(MaskedLanguageModel, "forward", forward)
    result = workspace.run("train", "execution.micro_batch_size=11", "--dry-run")
    assert result.status == 1
    assert int(re.search(r"micro_batch_size from 11 to (\d+)", result.stderr)[1]) <= 5
