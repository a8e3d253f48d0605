"""A launch keeps its config. test_surviving.py edits the file under real restarts and joins."""

import os
import random

from pretrain.cli.launching import as_environment, take_from_environment
from pretrain.config.loader import read_config
from support.workspace import assert_refused, read_metrics


def test_a_config_with_thousands_of_files_fits_the_limit_on_one_variable(workspace, monkeypatch):
    rng = random.Random(0)
    names = [f"/data/{rng.getrandbits(128):x}.txt" for _ in range(10_000)]
    source = read_config(workspace.config_file, [f"data.train={names}"])
    variables = as_environment(source)
    assert len(variables) > 1
    for name, text in variables.items():
        assert len(text) < 128 * 1024 - 100
        monkeypatch.setenv(name, text)
    assert take_from_environment().validate().data.train == names
    assert not variables.keys() & os.environ.keys()


def test_a_requeued_job_trains_the_config_of_its_first_start(workspace, monkeypatch):
    monkeypatch.setenv("PRETRAIN_KEPT_CONFIG", f"{workspace.root}/kept")
    workspace.write("out/STOP", "")
    assert workspace.run("train").status == 75
    workspace.write("run.yaml", "the next experiment: [")
    assert [row["step"] for row in read_metrics(workspace.train("out"))] == [1, 2]
    workspace.write("kept", "[")
    assert_refused(workspace.run("train"), "kept", "Delete it")
