"""The real W&B in offline mode, and the real MLflow with a local store or a server on loopback."""

import json
import os
import re
import shutil
import socket
import sys
import threading

import psutil
import pytest

from pretrain.callbacks.trackers import processes
from pretrain.callbacks.trackers.record import Launch, TrackerRecord, record_to_continue
from support import troubles
from support.trackers import mlflow_runs, wandb_launches
from support.wandb_server import running_wandb_server
from support.workspace import assert_refused, read_metrics, read_weights

BOTH = "execution.trackers=[wandb, mlflow]"


@pytest.fixture(autouse=True)
def local_trackers(workspace, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{workspace.root}/mlflow.db")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in ("CONFIG", "DATA", "CACHE"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(workspace.root / "wandb-home"))
    monkeypatch.setattr(processes, "SECONDS_TO_FINISH", 200)  # The machine may be busy.
    monkeypatch.chdir(workspace.root)
    for name in ("USER", "LOGNAME"):
        monkeypatch.setenv(name, "an-account")
    workspace.write(".git/HEAD", "ref: refs/heads/main\n")
    workspace.write(".git/config", '[remote "origin"]\nurl = https://a-remote.invalid/x\n')
    for name in ("objects", "refs"):
        (workspace.root / ".git" / name).mkdir()


def logged_rows(output_dir):
    return list(map(json.loads, (output_dir / "metrics.jsonl").read_text().splitlines()))


def wait_for_watchers():
    for thread in threading.enumerate():
        if thread.name.startswith("tracker "):
            thread.join()


@pytest.mark.slow
def test_a_resumed_run_continues_its_record_and_sends_each_step_once(workspace):
    settings = [BOTH, workspace.with_eval, "train.steps=6", "execution.checkpoint_every=2"]
    out, database = workspace.root / "out", workspace.root / "mlflow.db"
    with pytest.MonkeyPatch.context() as patch:
        troubles.signalled(patch, "SIGTERM", 2)
        stopped = workspace.run("train", *settings)
    assert (stopped.status, stopped.stderr) == (75, "")
    assert [run.status for run in mlflow_runs(database)] == ["KILLED"]
    rows = logged_rows(out)
    shutil.rmtree(out / "checkpoints/step-00000003")  # As after a kill, step 3 is taken again.
    resumed = workspace.run("train", *settings, "train.steps=5")
    assert resumed.status == 0
    rows += logged_rows(out)[4:]
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 4, 5]

    (run,) = mlflow_runs(database)
    points = [(row["step"], name, row[name]) for row in rows for name in row if name != "step"]
    assert sorted(run.points) == sorted(points)
    assert (run.name, run.status) == ("out", "FINISHED")
    assert (run.parameters["optimizer.lr"], run.parameters["train.steps"]) == ("0.1", "6")
    changed = {"latest.train.steps": "5"}
    assert run.tags == {"mlflow.runName": "out", "mlflow.source.name": "pretrain", **changed}
    assert run.user != "an-account"
    assert str(workspace.root) not in str(run.parameters)

    first, second = wandb_launches(out)
    assert first.run.run_id == second.run.run_id
    assert (second.run.display_name, second.run.project) == ("out", "horovod-pretrain")
    assert (second.config["optimizer.lr"], second.config["train.steps"]) == (0.1, 5)
    assert second.exit_code == 0
    for sent, row in zip(first.rows + second.rows, rows, strict=True):
        assert sent["_step"] == row.pop("step")
        assert {name: sent[name] for name in row} == row

    assert workspace.run("rewind", "--step", "4").status == 0
    assert not (out / "trackers").exists()
    assert len(wandb_launches(out / "rewound/1")) == 2


def rely_on_the_defaults(monkeypatch):
    """Drop the suite's own guards, and check before any client starts that nothing needs them."""
    import wandb

    for name in list(os.environ):
        if re.match("WANDB_(X_DISABLE|ERROR)|MLFLOW_DISABLE", name):
            monkeypatch.delenv(name)
    environment, settings = processes.sender_environment(), wandb.Settings()
    settings.update_from_env_vars(environment)
    assert all(getattr(settings, f"x_disable_{part}") for part in ("stats", "meta", "machine_info"))
    assert settings.docker is not None  # Otherwise W&B asks Kubernetes for the image.
    assert environment["WANDB_ERROR_REPORTING"] == "false"
    assert environment["MLFLOW_DISABLE_TELEMETRY"] == "true"


def test_the_users_variables_win_over_the_private_defaults(monkeypatch):
    monkeypatch.setenv("WANDB_HOST", "node-7")
    assert processes.sender_environment()["WANDB_HOST"] == "node-7"


@pytest.mark.slow
def test_online_wandb_gets_what_it_lacks_and_nothing_about_the_machine(workspace, monkeypatch):
    def train(steps):
        result = workspace.run("train", "execution.trackers=wandb", f"train.steps={steps}")
        assert (result.status, result.stderr) == (0, "")
        (lines,) = server.histories.values()
        sent = [(row["_step"], row["loss"]) for row in map(json.loads, lines)]
        assert sent == [(row["step"], row["loss"]) for row in logged_rows(workspace.root / "out")]
        return lines

    rely_on_the_defaults(monkeypatch)
    with running_wandb_server() as server:
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL", server.url)
        del train(3)[2]  # As if the launch had been killed before this line was uploaded.
        train(5)
        server.deleted.add(server.histories.popitem()[0])
        train(5)
    received = "\n".join(server.received)
    assert "train.txt" in received
    private = [workspace.root, sys.prefix, f'"{socket.gethostname()}', "an-account", "a-remote"]
    unasked = ["wandb-metadata", "requirements.txt", "wandb-events", "meta-data", "sender"]
    assert [text for text in map(str, private + unasked) if text in received] == []


@pytest.fixture
def silent_server(monkeypatch):
    """It accepts connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://someone:secret@127.0.0.1:{server.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        yield server


def test_a_tracker_that_hangs_is_ended_and_changes_nothing(workspace, silent_server, monkeypatch):
    monkeypatch.setattr(processes, "SECONDS_FOR_AN_ANSWER", 1)
    result = workspace.run("train", "execution.trackers=mlflow")
    assert result.status == 0
    assert "mlflow failed (it did not answer for 1 s)" in result.stderr
    out, plain = workspace.root / "out", workspace.train("plain")
    assert read_metrics(out) == read_metrics(plain)
    weights = read_weights(plain / "export")
    assert all(weights[name].equal(t) for name, t in read_weights(out / "export").items())


def test_the_run_ends_without_a_tracker_that_still_hangs(workspace, silent_server, monkeypatch):
    monkeypatch.setattr(processes, "SECONDS_TO_FINISH", 0.1)
    result = workspace.run("train", "execution.trackers=mlflow")
    sender = psutil.Process(int(re.search(r"Process (\d+) goes on sending", result.stderr)[1]))
    assert sender.ppid() == psutil.Process().pid
    sender.kill()
    wait_for_watchers()
    assert result.status == 0
    assert (workspace.root / "out/export/model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize("pause", [0, 300])  # After the long pause, only the run's end starts it.
def test_a_failed_tracker_is_started_again_and_gets_what_it_missed(workspace, monkeypatch, pause):
    def repair_once_it_has_failed(trainer):
        wait_for_watchers()
        monkeypatch.delenv("WANDB_PROJECT")

    def note_whether_it_runs(trainer):
        is_running.append(any(thread.name == "tracker wandb" for thread in threading.enumerate()))

    is_running = []
    monkeypatch.setenv("WANDB_PROJECT", "a/b")
    monkeypatch.setattr(processes, "SECONDS_BEFORE_RESTART", pause)
    troubles._after_step(monkeypatch, 1, repair_once_it_has_failed)
    troubles._after_step(monkeypatch, 3, note_whether_it_runs)
    result = workspace.run("train", "execution.trackers=wandb", "train.steps=4")
    assert (result.status, is_running) == (0, [pause == 0])
    assert result.stderr.count("wandb failed (UsageError") == 1
    (launch,) = wandb_launches(workspace.root / "out")
    assert [row["_step"] for row in launch.rows] == [1, 2, 3, 4]


def test_a_tracker_that_is_not_installed_gets_a_warning(workspace, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    result = workspace.run("train", "execution.trackers=[wandb]")
    assert result.status == 0
    assert "pip install 'horovod-pretrain[wandb]'" in result.stderr


def test_an_unknown_tracker_is_refused(workspace):
    assert_refused(workspace.run("train", "execution.trackers=[wanbd]"), "trackers", "wandb")


SKIP = "phases=[{start_step: %d, skip_batches: 1}]"


@pytest.mark.parametrize(
    ("had_checkpoint", "steps_done", "changes", "is_continued"),
    [
        (False, 0, ["execution.log_every=2"], True),  # A requeue before the first checkpoint.
        (False, 0, ["optimizer.lr=0.5"], False),
        (True, 0, [], False),  # The user has deleted the checkpoints to start again.
        (True, 4, [], True),
        (True, 4, [SKIP % 7], True),
        (True, 4, [SKIP % 6], False),  # The record has a step 6 that this run will not have.
        (True, 6, [SKIP % 7], True),
    ],
)
def test_a_record_is_continued_only_if_its_steps_are_this_runs(
    workspace, had_checkpoint, steps_done, changes, is_continued
):
    def launch(steps_done, *changes):
        config = workspace.config("train.steps=10", "schedule.total_steps=10", *changes)
        stored = config.model_dump(mode="json")
        return Launch(config=stored, digests={}, steps_done=steps_done, step_count=10)

    path = workspace.root / "record.json"
    record = TrackerRecord(id="a", last_step=6, had_checkpoint=had_checkpoint, launch=launch(0))
    record.save(path)
    found = record_to_continue(path, launch(steps_done, *changes))
    assert found == (record if is_continued else None)
