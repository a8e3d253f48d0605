"""A full disk gives one line that names the folder, and leaves each model whole."""

import contextlib
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest

from pretrain import files
from support.workspace import run_command

SETTINGS = ["execution={checkpoint_every: 1, eval_every: 1, keep_best: auto}", "train.steps=3"]
LONGER_ROWS = ["train.steps=4", "phases=[{start_step: 4, data: {max_length: 300}}]"]


@pytest.fixture(scope="module")
def finished(shared_workspace):
    return shared_workspace.train("finished", shared_workspace.with_eval, *SETTINGS)


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@contextlib.contextmanager
def files_of_at_most(size):
    """The kernel refuses to write past this size, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def assert_names(result, folder):
    assert result.status == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"error: cannot write to {folder}")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "README.md"}


@pytest.mark.parametrize("source", [["best"], ["."], [".", "--average-last", 2]])
def test_an_export_names_the_folder_that_it_writes_to(run, tmp_path, source):
    with files_of_at_most(5000):
        result = run_command("export", run / source[0], tmp_path / "small/model", *source[1:])
    assert_names(result, tmp_path / "small")
    assert not os.listdir(tmp_path / "small")


def test_preparing_names_the_cache(workspace):
    with files_of_at_most(500):
        result = workspace.run("prepare")
    assert_names(result, workspace.root / "cache")


def test_a_rewind_that_failed_sets_everything_aside_in_one_folder(shared_workspace, run):
    with files_of_at_most(5000):
        assert_names(shared_workspace.run("rewind", "--step", 1, name=run), run)
    assert shared_workspace.run("rewind", "--step", 1, name=run).status == 0
    assert os.listdir(run / "rewound") == ["1"]
    assert {"best", "checkpoints", "export"} <= set(os.listdir(run / "rewound/1"))


def test_a_kill_at_any_moment_leaves_the_old_export_or_the_new_one(
    shared_workspace, run, monkeypatch
):
    (run / "export/notes.txt").write_text("mine")
    old, seen = contents(run / "export"), []

    def watched(function):
        def call(*arguments):
            result = function(*arguments)
            seen.append(contents(run / "export"))
            return result

        return call

    with monkeypatch.context() as patch:
        for owner, name in [(os, "rename"), (Path, "replace"), (files, "_exchange")]:
            patch.setattr(owner, name, watched(getattr(owner, name)))
        shared_workspace.train(run, *LONGER_ROWS)
    new = contents(run / "export")
    assert new["config.json"] != old["config.json"]
    assert new["notes.txt"] == b"mine"
    assert {(each == old, each == new) for each in seen} == {(True, False), (False, True)}
