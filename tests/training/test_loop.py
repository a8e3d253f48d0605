"""The order of the loop, a callback that is added to it, and the plan of a step."""

import math
import shutil

import pytest
from pydantic import BaseModel

from pretrain.callbacks import registry
from pretrain.callbacks.base import Callback
from pretrain.checkpoint.store import Checkpoints
from pretrain.training.plan import plan_run
from support.selection import best_record, unsteady
from support.workspace import read_metrics


class TotalLoss(Callback):
    class State(BaseModel):
        total: float = 0.0
        steps: set[int] = set()
        lowest: float = math.inf

    def after_step(self, report):
        self.state.total += report.loss
        self.state.steps.add(self.step)

    def step_metrics(self, report):
        return {
            "total_loss": self.state.total,
            "seen": min(len(self.state.steps), self.state.lowest),
        }

    def kept_checkpoints(self, steps):
        return [1]


def test_a_callback_is_a_class_and_a_line_and_its_state_survives_a_resume(workspace, monkeypatch):
    monkeypatch.setitem(registry.CALLBACKS, "total_loss", TotalLoss)
    settings = ["execution={checkpoint_every: 1, keep_last_checkpoints: 1}"]
    workspace.train("out", *settings, "train.steps=3")
    rows = read_metrics(out := workspace.train("out", *settings, "train.steps=5"))
    assert rows[-1]["total_loss"] == pytest.approx(sum(row["loss"] for row in rows))
    assert rows[-1]["seen"] == 5
    assert Checkpoints(out).steps() == [1, 5]


def test_the_moments_come_in_the_order_step_evaluate_log_save(workspace, monkeypatch):
    calls = []

    class Recorder(Callback):
        pass

    moments = "on_start before_step after_step step_metrics evaluate after_eval on_log before_save"
    for moment in [*moments.split(), "on_end", "close"]:

        def record(self, *given, moment=moment):
            calls.append((moment, self.step))
            return getattr(Callback, moment)(self, *given)

        setattr(Recorder, moment, record)
    monkeypatch.setitem(registry.CALLBACKS, "recorder", Recorder)
    workspace.train("out", workspace.with_eval, "train.steps=3", "execution.log_every=9")
    assert calls == [
        *(
            (moment, 0)
            for moment in ("on_start", "evaluate", "after_eval", "on_log", "before_step")
        ),
        *((moment, 1) for moment in ("after_step", "step_metrics", "on_log", "before_step")),
        *((moment, 2) for moment in ("after_step", "before_step")),
        *((moment, 3) for moment in (*moments.split()[2:], "on_end", "close")),
    ]


def test_the_order_of_the_callbacks_changes_no_result(workspace, monkeypatch):
    settings = [
        *unsteady(workspace),
        "train.early_stopping={every: 2, patience: 2}",
        "execution={keep_best: eval/loss, log_norms_by_layer: true, log_every: 3, eval_every: 1}",
    ]
    usual = shutil.move(workspace.train("out", *settings), workspace.root / "usual")
    monkeypatch.setattr(registry, "CALLBACKS", dict(reversed(registry.CALLBACKS.items())))
    out = workspace.train("out", *settings)
    assert read_metrics(out) == read_metrics(usual)
    assert read_metrics(out)[-1]["step"] < 12
    assert best_record(out) == best_record(usual)


def test_the_plan_of_a_step_has_its_size_length_rate_and_examples(shared_workspace):
    settings = ["train={steps: 10, batch_size: 7}", "data.max_length=12", "optimizer.lr=0.4"]
    plan = plan_run(shared_workspace.config(*settings, "schedule={name: linear, warmup_steps: 2}"))
    rates = [plan.learning_rate(number) for number in (1, 2, 3, 7)]
    assert rates == pytest.approx([0, 0.2, 0.4, 0.2])
    step = plan.step(2)
    assert (step.batch_size, step.max_length, len(step.draws())) == (7, 12, 7)
    assert set(step.draws().indices).isdisjoint(plan.step(1).draws().indices)
