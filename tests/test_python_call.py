"""`pretrain.api.train`, and the sweep of docs/python.md as it is printed."""

import _thread
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import yaml

from pretrain.api import DivergedError, InputError, train
from pretrain.checkpoint.output_folder import claim_output_folder
from pretrain.checkpoint.store import Checkpoints
from pretrain.launcher import child_command
from support.launching import QUICK_PRETRAIN, TESTS
from support.selection import weights_digest
from support.workspace import read_metrics


@pytest.fixture
def quick_launcher(monkeypatch):
    monkeypatch.setattr(child_command, "run_module", lambda _: QUICK_PRETRAIN[1:])


def test_the_documented_sweep_finds_the_best_rate_from_a_thread(workspace, monkeypatch, capsys):
    page = (TESTS.parent / "docs/python.md").read_text()
    sweep = re.search(r"(?s)```python\n(# sweep.py\n.*?)```", page)[1]
    assert sweep.count("\n") < 20
    config = workspace.root / "run.yaml"
    config.write_text(config.read_text().replace("  layout:", "  eval: eval.txt\n  layout:"))
    monkeypatch.chdir(workspace.root)
    names = {}
    with ThreadPoolExecutor() as threads:
        threads.submit(exec, sweep, names).result(timeout=400)
    printed = capsys.readouterr().out
    assert printed.count("step 2/2  loss") == 3

    logs = {lr: read_metrics(workspace.root / f"sweep/lr-{lr}") for lr in names["results"]}
    best = min(logs, key=lambda lr: logs[lr][-1]["eval/loss"])
    export = workspace.root / f"sweep/lr-{best}/export"
    assert f"The best rate is {best}, and its model is in {export}" in printed
    by_command = workspace.train("command", f"optimizer.lr={best}")
    result = names["results"][best]
    assert weights_digest(result.export_dir) == weights_digest(by_command / "export")
    assert read_metrics(by_command)[-1].items() <= result.metrics.items()
    assert (result.step, result.best_dir) == (2, None)
    assert [row["step"] for row in result.history] == [0, 1, 2]


def test_a_fault_in_the_workers_has_its_own_type(workspace, quick_launcher):
    with pytest.raises(DivergedError, match=r"worker \d on localhost: step \d+: .* not finite"):
        train(workspace.config_file, ["optimizer.lr=1e30", "train.steps=20"], workers=2)


def test_an_interrupt_saves_and_leaves_no_process(workspace, quick_launcher):
    out, earlier, started = workspace.root / "out", psutil.Process().children(recursive=True), []

    def interrupt_during_training():
        deadline = time.monotonic() + 240
        while not (out / "metrics.jsonl").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        started.extend(set(psutil.Process().children(recursive=True)) - set(earlier))
        _thread.interrupt_main()

    threading.Thread(target=interrupt_during_training, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        train(workspace.config_file, {"train.steps": 100_000}, workers=2)
    assert len(started) >= 4
    assert not [process for process in started if process.is_running()]
    assert Checkpoints(out).steps() == [read_metrics(out)[-1]["step"]]


def test_a_mapping_and_a_recipe_reach_the_run_with_their_values(workspace):
    """Each run is refused early, with a message that quotes the value."""
    config = yaml.safe_load((workspace.root / "run.yaml").read_text())
    config["optimizer"]["lr"] = np.float32(0.5)
    missing = workspace.root / "müller: #1.txt"
    with pytest.raises(InputError, match=f"^the config: data.train: .*{missing}"):
        train(config | {"data": {"train": (missing,)}})
    busy = workspace.root / "busy"
    overrides = {"output_dir": busy, "data.cache_dir": workspace.root / "cache"}
    with (
        claim_output_folder(str(busy), ".command.lock"),
        pytest.raises(InputError, match=f"another run is using {busy}"),
    ):
        train({"extends": "quickstart-mlm"}, overrides)


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        (("quickstart-mml",), "Did you mean 'quickstart-mlm'?"),
        (("quickstart", "train.step=3"), "Did you mean"),
        (("quickstart", {"optimizer.lr": -1}), "optimizer.lr"),
        (("quickstart", 2), "overrides: 2 is not an override"),
        (("quickstart", (), 0), "workers: expected"),
        (("quickstart", (), "2"), "workers: expected"),
        (({"seed": {1}},), "a config cannot hold a set"),
        ((None,), "config: expected"),
    ],
)
def test_bad_arguments_are_refused(arguments, fragment):
    with pytest.raises(InputError, match=re.escape(fragment)):
        train(*arguments)


def test_a_call_inside_another_launchers_worker_is_refused(monkeypatch):
    monkeypatch.setenv("HOROVOD_RANK", "0")
    with pytest.raises(InputError, match="Start it without horovodrun"):
        train("quickstart")
