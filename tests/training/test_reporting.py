"""What a run and `pretrain evaluate` report is true of the weights that they describe."""

import errno
import json
import math
import os
import random
import shutil
from pathlib import Path

import pytest

from pretrain.callbacks import divergence
from pretrain.config.schema import ScheduleConfig
from pretrain.objectives.mlm.objective import MaskedLanguageModel
from pretrain.optim import schedules
from pretrain.training.trainer import Trainer
from support import troubles
from support.callbacks import callback_for
from support.workspace import assert_refused, read_metrics, run_command

SAVES = "execution={checkpoint_every: 2, keep_last_checkpoints: null}"


def evaluate(*arguments):
    result = run_command("evaluate", *arguments)
    assert result.status == 0, result.stderr
    return json.loads(result.stdout)["eval/loss"], result.stderr


def loss_in_card(folder):
    rows = [
        line for line in (folder / "README.md").read_text().splitlines() if "`eval/loss`" in line
    ]
    return float(rows[0].split("|")[2]) if rows else None


def test_the_card_has_the_last_steps_metrics_after_a_signal_in_its_evaluation(workspace):
    settings = [workspace.data("train.txt"), "execution.micro_batch_size=2"]
    with pytest.MonkeyPatch.context() as patch:
        troubles.signalled_while_evaluating(patch, 2)
        assert workspace.run("train", *settings).status == 75
    out = workspace.train("out", *settings)
    expected = round(read_metrics(workspace.train("quiet", *settings))[-1]["eval/loss"], 4)
    assert loss_in_card(out / "export") == expected
    assert run_command("export", out, workspace.root / "copy").status == 0
    assert loss_in_card(workspace.root / "copy") == expected


def test_the_card_has_the_exported_steps_metrics_after_a_roll_back(workspace):
    out = workspace.train("out", workspace.with_eval, SAVES, "train.steps=4")
    assert run_command("export", out / "checkpoints/step-00000002", out / "early").status == 0
    assert loss_in_card(out / "early") is None
    shutil.rmtree(out / "checkpoints/step-00000004")
    workspace.train("out", workspace.with_eval, SAVES)
    expected = read_metrics(workspace.train("short", workspace.with_eval))[-1]["eval/loss"]
    assert loss_in_card(out / "export") == round(expected, 4)
    assert [row["step"] for row in read_metrics(out)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("losses", "warned_steps"),
    [
        ([6, 388, 5], [1]),
        ([9, 6, 7.5, 8.9, 10.5], [4]),
        ([6, math.inf, math.nan], [1, 2]),
        ([9, 4, 4.6, 0.1, 0.4], []),
    ],
)
def test_a_held_out_loss_far_above_its_lowest_is_warned_of(
    shared_workspace, monkeypatch, losses, warned_steps
):
    warned = []
    monkeypatch.setattr(divergence.log, "warning", lambda text, step, _: warned.append(step))
    callback = callback_for(divergence.Divergence, shared_workspace.config())
    for step, loss in enumerate(losses):
        callback.trainer.step = step
        callback.after_eval({"eval/loss": loss})
    assert warned == warned_steps


def test_a_run_that_blows_up_draws_that_warning(workspace):
    settings = ["optimizer={name: adamw, lr: 10}", workspace.with_eval]
    assert "eval/loss has risen from" in workspace.run("train", *settings).stderr


def test_a_checkpoint_that_a_bad_step_drops_is_reported(workspace, monkeypatch):
    take_step, forward = Trainer.take_step, MaskedLanguageModel.forward
    steps = []

    def not_finite_in_step_2(objective, batch):
        outcome = forward(objective, batch)
        outcome.summed_losses["mlm"] = outcome.summed_losses["mlm"] * (
            math.nan if len(steps) == 2 else 1
        )
        return outcome

    monkeypatch.setattr(Trainer, "take_step", lambda self: steps.append(1) or take_step(self))
    monkeypatch.setattr(MaskedLanguageModel, "forward", not_finite_in_step_2)
    result = workspace.run("train", "train.steps=4", "execution.keep_checkpoints_every=2")
    assert "No checkpoint is saved after step 2" in result.stderr
    assert os.listdir(workspace.root / "out/checkpoints") == ["step-00000004"]


def test_evaluate_takes_the_model_that_is_named_and_says_which(workspace):
    settings = [workspace.with_eval, SAVES, "execution.eval_every=2"]
    out = workspace.train("out", *settings, "train.steps=4")
    other = workspace.train("other", *settings, "optimizer.lr=0.5")
    losses = {row["step"]: row.get("eval/loss") for row in read_metrics(out)}
    early, config = out / "checkpoints/step-00000002", [workspace.config_file, *settings]
    cases = [
        (config, losses[4], out / "checkpoints/step-00000004"),
        ([*config, f"model.init_from={early}"], losses[2], early),
        ([*config, early], losses[2], early),
        ([early], losses[2], early),
        ([out, f"model.init_from={early}"], losses[2], early),
        ([*config, f"model.init_from={other}/export"], read_metrics(other)[-1]["eval/loss"], other),
    ]
    for arguments, expected, place in cases:
        loss, log = evaluate(*arguments)
        assert loss == pytest.approx(expected, rel=1e-6)
        assert str(place) in log


def test_evaluate_explains_arguments_that_do_not_fit_the_model(workspace):
    out = workspace.train("out", workspace.with_eval)
    assert "warning" not in evaluate(out)[1]
    assert 'trained with "gelu"' in evaluate(out, "model.config.hidden_act=relu")[1]
    assert_refused(run_command("evaluate", out / "export"), "pretrain evaluate CONFIG")
    assert_refused(run_command("evaluate", out, "data.eval", "a.txt"), "data.eval=VALUE")


def test_evaluate_with_the_training_commands_overrides_takes_the_trained_run(workspace):
    start = workspace.train("start") / "export"
    settings = [workspace.with_eval, f"model.init_from={start}"]
    rows = read_metrics(workspace.train("out", *settings))
    loss, log = evaluate(workspace.config_file, *settings)
    assert loss == pytest.approx(rows[-1]["eval/loss"], rel=1e-6)
    assert "To evaluate that model" in log
    for arguments in (
        [workspace.config_file, *settings, start],
        [start.parents[1] / "out/config.yaml", *settings],
    ):
        assert evaluate(*arguments)[0] == pytest.approx(rows[0]["eval/loss"], rel=1e-6)


def test_a_users_config_beside_a_copied_checkpoint_is_kept(workspace):
    shutil.copytree(workspace.train("first") / "checkpoints", workspace.root / "out/checkpoints")
    text = "# My notes.\n" + Path(workspace.config_file).read_text()
    own = workspace.write("out/config.yaml", text)
    for steps in (3, 4):
        assert run_command("train", own, f"train.steps={steps}").status == 0
    assert own.read_text() == text
    assert "steps: 4" in (workspace.root / "out/config.resolved-1.yaml").read_text()


def test_a_file_system_that_cannot_rename_folders_is_refused_before_step_1(workspace, monkeypatch):
    rename = os.rename

    def as_on_an_object_store(source, target):
        if os.path.isdir(source) and str(target).startswith(f"{workspace.root}/out"):
            raise OSError(errno.EMFILE, "Too many open files")  # This is gcsfuse's answer.
        rename(source, target)

    monkeypatch.setattr(os, "rename", as_on_an_object_store)
    assert_refused(workspace.run("train"), "output_dir", "cannot flush and rename")
    assert not (workspace.root / "out").exists()


def test_inspect_builds_only_the_start_of_a_large_batch(workspace, monkeypatch):
    sizes, make_batch = [], MaskedLanguageModel.make_batch

    def counting(objective, rows):
        sizes.append(len(rows.input_ids))
        return make_batch(objective, rows)

    monkeypatch.setattr(MaskedLanguageModel, "make_batch", counting)
    start = workspace.run("inspect", "train.batch_size=600").stdout
    whole = workspace.run(
        "inspect", "train.batch_size=600", "--save", workspace.root / "b.npz"
    ).stdout
    assert sizes == [256, 600]
    assert start.splitlines()[-25:] == whole.splitlines()[-25:]


def test_two_schedules_are_compared_at_a_few_steps_with_the_result_of_comparing_all(monkeypatch):
    rng, rate = random.Random(0), schedules.rate_factor

    def schedule():
        name = rng.choice(["linear", "cosine", "wsd", "wsd", "constant"])
        decay = rng.choice([None, 0.5, 1]) if name == "wsd" else None
        total = rng.choice([3, 40, 41, 80, 200])
        return ScheduleConfig(
            name=name, warmup_steps=rng.choice([0, 1, 9]), total_steps=total, decay_ratio=decay
        )

    for _ in range(2000):
        one, other, last = schedule(), schedule(), rng.randrange(60)
        first = next((s for s in range(1, last + 1) if rate(one, s) != rate(other, s)), None)
        assert schedules.first_different_rate(one, other, last) == first

    calls = []
    monkeypatch.setattr(schedules, "rate_factor", lambda *a: calls.append(a) or rate(*a))
    short, long = (ScheduleConfig(name="wsd", total_steps=n) for n in (2 * 10**6, 3 * 10**6))
    assert schedules.first_different_rate(short, long, 10**6) is None
    assert len(calls) < 200
