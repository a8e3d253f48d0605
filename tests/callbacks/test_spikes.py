"""A spike is warned of once, with commands that work as they are. Healthy steps draw nothing."""

import random
import re
import shlex

import pytest

from pretrain.callbacks.spikes import SpikeWarning
from pretrain.checkpoint.store import Checkpoints
from pretrain.update.step import StepResult
from support.callbacks import callback_for
from support.spikes import scale_losses
from support.workspace import read_metrics, run_command

SMALL = ["execution={micro_batch_size: 11, log_every: 100}", "model.config.num_hidden_layers=1"]


def warned_steps(stderr):
    return [int(step) for step in re.findall(r"spike at step (\d+)", stderr)]


def commands_in(stderr):
    return [shlex.split(line)[1:] for line in re.findall(r"(?m)^ +(pretrain .*)$", stderr)]


def spikes_among(config, losses, norms):
    callback = callback_for(SpikeWarning, config)
    for loss, norm in zip(losses, norms, strict=True):
        callback.trainer.step += 1
        callback.after_step(StepResult(loss, {}, {}, norm))
    return callback.state.first_steps


@pytest.mark.parametrize(
    ("loss_rises", "norm_factors", "expected"),
    [
        ({}, {}, []),
        ({300: 1.5}, {}, [300]),
        ({}, {300: 8}, [300]),
        ({300: -2}, {310: 0.01}, []),
        ({300: 1000, 320: 1.5}, {}, [300, 320]),  # A large spike does not hide a small one.
        (dict.fromkeys(range(300, 2001), 3), {}, [300]),  # The loss never comes back.
        ({300 + n: 0.2 * n for n in range(20)}, {}, [pytest.approx(304, abs=2)]),
        ({15: 3}, {}, [15]),  # The loss is still falling fast.
        ({300: float("nan")}, {}, [300]),
    ],
)
def test_spikes_are_told_from_noise(shared_workspace, loss_rises, norm_factors, expected):
    rng, steps = random.Random(0), range(1, 2001)
    losses = [3 + 7 * 0.98**s + rng.gauss(0, 0.1) + loss_rises.get(s, 0) for s in steps]
    norms = [rng.lognormvariate(0, 0.15) * norm_factors.get(s, 1) for s in steps]
    assert spikes_among(shared_workspace.config(), losses, norms) == expected


def test_the_commands_work_as_printed_after_the_run_has_gone_on(workspace, monkeypatch):
    scale_losses(monkeypatch, {13: 5})
    name = "it's a $RUN"
    (workspace.root / name).mkdir()
    options = [
        *SMALL,
        "seed=7",
        "train.steps=21",
        workspace.data("documents.txt"),
        "data.eval=null",
    ]
    options.append("execution={checkpoint_every: 3, keep_last_checkpoints: 2}")
    result = workspace.run("train", *options, name=name)
    out = workspace.root / name
    assert warned_steps(result.stderr) == [13]
    assert read_metrics(out)[-1]["loss_max_step"] == 13
    assert Checkpoints(out).steps() == [9, 18, 21]  # Step 12's update may have been the cause.

    expected = workspace.run("inspect", *options, "--step", 13, name=name).stdout
    workspace.write("run.yaml", "edited: since")
    inspect, rewind = commands_in(result.stderr)
    assert run_command(*inspect).stdout == expected
    assert "step 13: 11 examples" in expected
    assert run_command(*rewind).status == 0
    assert Checkpoints(out).steps() == [9]
    # The steps before the checkpoint are remembered, or there would be too few to compare with.
    assert warned_steps(run_command("train", out / "config.yaml").stderr) == [13]


def test_without_an_earlier_checkpoint_no_rewind_is_offered(workspace, monkeypatch):
    scale_losses(monkeypatch, {12: 5})
    stderr = workspace.run("train", *SMALL, "train.steps=12").stderr
    assert [command[0] for command in commands_in(stderr)] == ["inspect"]
    assert "No checkpoint comes before it" in stderr


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("phases=[{start_step: 12, data: {max_length: 40}}]", []),
        ("phases=[{start_step: 12, objective: {mask_prob: 0.5}}]", []),
        ("train.embeddings_only_steps=11", []),
        ("execution.spike_threshold=null", []),
        ("phases=[{start_step: 12, optimizer: {lr: 0.2}}]", [12]),
    ],
)
def test_a_jump_is_no_spike_where_the_config_changes_the_task(
    workspace, monkeypatch, setting, expected
):
    scale_losses(monkeypatch, {12: 5, 13: 5})
    result = workspace.run("train", *SMALL, "train.steps=13", setting)
    assert (result.status, warned_steps(result.stderr)) == (0, expected)


@pytest.mark.parametrize(("count", "expected"), [(0, []), (2, [20, 40]), (9, [10, 20, 40])])
def test_only_the_newest_of_the_named_checkpoints_are_kept(workspace, count, expected):
    config = workspace.config(f"execution.keep_spike_checkpoints={count}")
    callback = callback_for(SpikeWarning, config)
    callback.load_state_dict({"first_steps": [5, 11, 25, 42, 49]})
    assert sorted(callback.kept_checkpoints(list(range(10, 61, 10)))) == expected
