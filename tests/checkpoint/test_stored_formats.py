"""What users have stored must open in every later release. Never regenerate these fixtures."""

import json
import shutil
from pathlib import Path

import pytest

from pretrain.randomness import torch_seed
from support.launching import TESTS
from support.workspace import assert_logs_as_stored, read_metrics, run_command

FORMAT_1 = TESTS / "fixtures" / "format-1"


@pytest.mark.parametrize("name", ["format-1", "checkpoint-2"])
def test_stored_run_resumes_with_the_losses_it_would_have_had(tmp_path, monkeypatch, name):
    """`out` holds the checkpoint of step 2, and the logs of all 6 steps of the unbroken run."""
    stored = FORMAT_1.with_name(name)
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    result = run_command("train", "run.yaml")
    assert "Resuming from" in result.stdout
    assert len(read_metrics(stored / "out")) == 6
    assert_logs_as_stored(tmp_path / "copy/out", stored / "out")


def test_a_stored_runs_export_is_corrected_once_and_the_users_files_are_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    assert run_command("train", "run.yaml").status == 0
    settings = Path("out/export/tokenizer_config.json")
    assert json.loads(settings.read_text())["model_max_length"] == 16
    edited = json.dumps(json.loads(settings.read_text()) | {"model_max_length": 9})
    own = shutil.copytree("out/export/generator", Path("out/export/tuned")) / settings.name
    for path in (settings, own):
        path.write_text(edited)
    assert run_command("train", "run.yaml").status == 0
    assert settings.read_text() == own.read_text() == edited


def test_stored_prepared_folder_gives_the_mix_and_the_split_that_it_gave(tmp_path, monkeypatch):
    """`metrics.jsonl` is from a run on the raw text, which is not kept."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1.with_name("prepared-1"), tmp_path / "copy"))
    settings = ["data.prepared=prepared", "execution.precision=fp32"]
    assert run_command("train", "run.yaml", *settings).status == 0
    assert len(read_metrics(tmp_path / "copy")) == 4
    assert_logs_as_stored(tmp_path / "copy/out", tmp_path / "copy")


def test_dropout_seeds_are_those_of_format_1():
    """The stored run has no dropout, because torch's draws differ between processors."""
    assert torch_seed(0, "dropout", 3, 1) == 4530396373598465274
