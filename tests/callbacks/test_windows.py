"""A log line describes all the steps since the previous line, even if a resume came between."""

import json
import statistics
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pretrain.callbacks import performance
from pretrain.training import trainer
from support.spikes import scale_losses
from support.workspace import read_metrics, run_command

RUN = ["train={steps: 12, max_grad_norm: 1.9}", "execution.checkpoint_every=7"]


@pytest.fixture(scope="module")
def unbroken(shared_workspace):
    return shared_workspace.train("unbroken", *RUN, "execution.log_every=5")


def test_a_line_summarizes_the_steps_that_logging_every_step_shows(shared_workspace, unbroken):
    steps = read_metrics(shared_workspace.train("every-step", *RUN))
    windows = [steps[:1], steps[1:5], steps[5:10], steps[10:]]
    for row, window in zip(read_metrics(unbroken), windows, strict=True):
        for name in ("loss", "grad_norm"):
            highest = max(window, key=lambda step: step[name])
            assert row[name] == window[-1][name]
            assert row[f"{name}_mean"] == pytest.approx(statistics.mean(s[name] for s in window))
            assert (row[f"{name}_max"], row[f"{name}_max_step"]) == (highest[name], highest["step"])
        assert row["clipped_share"] == statistics.mean(s["grad_norm"] > 1.9 for s in window)
        assert (row["window_steps"], row["skipped_steps"]) == (len(window), 0)
    assert any(0 < row["clipped_share"] < 1 for row in read_metrics(unbroken))


def test_tensorboard_has_the_same_summaries(unbroken):
    events = EventAccumulator(str(unbroken / "tensorboard")).Reload()
    for name in ("loss_mean", "loss_max", "grad_norm_mean", "grad_norm_max", "clipped_share"):
        expected = {row["step"]: row[name] for row in read_metrics(unbroken)}
        assert {e.step: e.value for e in events.Scalars(name)} == pytest.approx(expected)


def test_a_resume_in_the_middle_of_a_window_logs_the_same(shared_workspace, unbroken):
    options = [*RUN, "execution.log_every=5"]
    out = shared_workspace.train("resumed", *options)
    assert run_command("rewind", out / "config.yaml", "--step", 7).status == 0
    assert "Resuming" in shared_workspace.run("train", *options, name="resumed").stdout
    assert read_metrics(out) == read_metrics(unbroken)


def test_a_skipped_step_is_counted_and_leaves_the_other_metrics_finite(workspace, monkeypatch):
    scale_losses(monkeypatch, {1: float("nan"), 3: float("inf")})
    first, last = read_metrics(workspace.train("out", "train.steps=4", "execution.log_every=9"))
    assert (first["skipped_steps"], first["loss_mean"], first["loss_max"]) == (1, None, None)
    assert (last["skipped_steps"], last["window_steps"]) == (1, 3)
    assert 0 < last["loss_mean"] < last["loss_max"] < 10


def test_the_training_time_adds_up_across_resumes(workspace, monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    clock.perf_counter = lambda: clock.now
    apply_update = trainer.Trainer.apply_update

    def taking_ten_seconds(self):
        clock.now += 10
        apply_update(self)

    monkeypatch.setattr(performance, "time", clock)
    monkeypatch.setattr(trainer, "time", clock)
    monkeypatch.setattr(trainer.Trainer, "apply_update", taking_ten_seconds)
    for steps in (3, 5):
        out = workspace.train("out", f"train.steps={steps}", "execution.log_every=2")
        clock.now += 500  # The time between two launches does not count.
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    assert {row["step"]: row["seconds"] for row in rows} == {1: 10, 2: 20, 3: 30, 4: 40, 5: 50}
