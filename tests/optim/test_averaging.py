"""Averaged exports, against averages of the checkpoints that a run without averaging leaves."""

import json
import shutil

import pytest
import torch

from pretrain.files import file_digest
from support.workspace import (
    CONTRASTIVE,
    ELECTRA,
    assert_refused,
    read_metrics,
    read_weights,
    run_command,
)

EMA = "optimizer.averaging.ema_decay=0.5"
MEAN = "optimizer.averaging={last: 3, every: 2}"
# How much each step's weights count at the end of 6 steps, and how the product says so.
AVERAGES = {
    EMA: ({step: 0.5 ** (6 - step) for step in range(1, 7)}, "with a decay of 0.5"),
    MEAN: ({2: 1, 4: 1, 6: 1}, "3 evenly spaced steps from 2 to 6"),
}
# The position table grows after steps 2 and 4, so every average here spans its growth.
PHASES = [
    "model.config.max_position_embeddings=12",
    "data.max_length=12",
    "phases=[{start_step: 3, data: {max_length: 20}}, {start_step: 5, data: {max_length: 48}}]",
]
OBJECTIVES = {
    "mlm": ["optimizer={name: muon, lr: 0.05}", "execution.precision=bf16"],
    "rtd": [*ELECTRA, "objective.embeddings=disentangled"],
    "rtd with phases": [*ELECTRA, *PHASES],
    "contrastive": [*CONTRASTIVE, "objective.learn_temperature=true"],
}


def settings(workspace, objective="rtd"):
    data = workspace.data("pairs.jsonl") if objective == "contrastive" else workspace.with_eval
    keep_all = "execution={checkpoint_every: 1, keep_last_checkpoints: null, eval_every: 3}"
    return [*OBJECTIVES[objective], data, keep_all, "train={steps: 6, batch_size: 3}"]


def checkpoint(run, step):
    return run / "checkpoints" / f"step-{step:08d}"


def grown_like(last, tensor):
    """A table of 12 or 20 positions, repeated as the phases do up to the length of `last`."""
    for length in (20, 48):
        if tensor.ndim == 2 and len(tensor) < length <= len(last):
            tensor = torch.cat([tensor] * 3)[:length]
    return tensor.double()


def assert_is_average(folder, plain_run, factors):
    weights = {step: read_weights(checkpoint(plain_run, step) / "model") for step in factors}
    actual = read_weights(folder)
    assert actual.keys() == weights[max(factors)].keys()
    for name, tensor in actual.items():
        total = sum(
            factor * grown_like(tensor, weights[step][name]) for step, factor in factors.items()
        )
        torch.testing.assert_close(
            tensor.double(), total / sum(factors.values()), rtol=0, atol=1e-6
        )


def evaluated(*words):
    result = run_command("evaluate", *words)
    assert result.status == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def plain(shared_workspace):
    return {o: shared_workspace.train(o, *settings(shared_workspace, o)) for o in OBJECTIVES}


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("averaging", AVERAGES, ids=["ema", "mean"])
def test_all_that_a_run_says_is_about_the_average(workspace, plain, objective, averaging):
    (factors, words), out = AVERAGES[averaging], workspace.root / "out"
    options = [*settings(workspace, objective), averaging]
    result = workspace.run("train", *options)
    assert_is_average(out / "export", plain[objective], factors)
    last_weights = [
        checkpoint(run, 6) / "model/model.safetensors" for run in (out, plain[objective])
    ]
    assert file_digest(last_weights[0]) == file_digest(last_weights[1])
    digest = file_digest(out / "export/model.safetensors")
    assert digest in result.stdout
    assert words in result.stdout

    loss, raw_loss = (read_metrics(run)[-1]["eval/loss"] for run in (out, plain[objective]))
    assert loss != pytest.approx(raw_loss, rel=1e-4)
    marked = [row["step"] for row in read_metrics(out) if row.get("eval/is_average")]
    assert marked == ([3, 6] if averaging == EMA else [6])
    assert result.stdout.count("held out, averaged weights") == len(marked)
    figures = evaluated(out)
    assert figures["eval/is_average"]
    assert figures["eval/loss"] == pytest.approx(loss, rel=1e-6)
    if objective != "contrastive":  # A contrastive export lacks the learned temperature.
        assert evaluated(out, out / "export")["eval/loss"] == pytest.approx(loss, rel=1e-5)
    card = (out / "export/README.md").read_text()
    assert words in card
    assert f"{loss:.4f}" in card

    assert words in run_command("export", out, workspace.root / "again").stdout
    assert file_digest(workspace.root / "again/model.safetensors") == digest

    last = workspace.root / "last"
    assert run_command("export", out, last, "--average-last", 1).status == 0
    assert file_digest(last / "model.safetensors") == file_digest(last_weights[1])
    assert "eval/loss" not in (last / "README.md").read_text()

    shutil.rmtree(out / "export")
    for step in (4, 5, 6):
        shutil.rmtree(checkpoint(out, step))
    assert "step-00000003" in workspace.run("train", *options).stdout
    assert file_digest(out / "export/model.safetensors") == digest


def test_a_mean_may_be_added_or_moved_while_its_steps_lie_ahead(workspace, plain):
    options = settings(workspace)
    workspace.train("out", *options, "train.steps=1")
    out = workspace.train("out", *options, "train.steps=3", "optimizer.averaging.last=2")
    assert_is_average(out / "export", plain["rtd"], {2: 1, 3: 1})
    # A checkpoint from before the mean is complete exports its own weights.
    assert run_command("export", checkpoint(out, 2), workspace.root / "early").status == 0
    assert_is_average(workspace.root / "early", plain["rtd"], {2: 1})

    key = "optimizer.averaging"
    assert_refused(workspace.run("train", *options, MEAN), key, "needs the weights of step 2")
    assert_refused(workspace.run("train", *options, EMA), key, "moving average")
    assert_refused(
        workspace.run("train", *options, "train.steps=3", f"{key}=null"), key, "export an average"
    )
    workspace.train("out", *options, "optimizer.averaging.last=3")
    assert_is_average(out / "export", plain["rtd"], {4: 1, 5: 1, 6: 1})


def test_a_branch_continues_an_average_or_is_refused_before_it_is_made(workspace):
    options, target = [*settings(workspace), EMA], workspace.root / "decay"
    workspace.train("out", *options)
    flags = ["--step", 3, "--decay-steps", 3, "--into", target]
    refused = workspace.run("branch", *settings(workspace), MEAN, *flags)
    assert_refused(refused, "optimizer.averaging", "needs the weights of step 2")
    assert not target.exists()

    assert workspace.run("branch", *options, *flags).status == 0
    assert run_command("train", target / "decay.yaml").status == 0
    for step in (1, 2):
        shutil.copytree(checkpoint(workspace.root / "out", step), checkpoint(target, step))
    assert_is_average(target / "export", target, AVERAGES[EMA][0])


def test_a_run_shorter_than_the_mean_averages_the_steps_that_it_has(workspace, plain):
    out = workspace.train("out", *settings(workspace), "train.steps=3", MEAN)
    assert_is_average(out / "export", plain["rtd"], {1: 1, 3: 1})


def test_a_checkpoint_whose_average_is_damaged_is_not_used(workspace):
    out = workspace.train("out", EMA)
    (checkpoint(out, 2) / "average/model/model.safetensors").write_bytes(b"")
    assert_refused(workspace.run("train", EMA), "average/model/model.safetensors is truncated")


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("{every: 2}", "needs ema_decay or last"),
        ("{ema_decay: 0.9, last: 2}", "cannot be combined"),
        ("{ema_decay: 1}", "optimizer.averaging.ema_decay"),
        ("{decay: 0.9}", "optimizer.averaging.decay"),
    ],
)
def test_bad_averaging_is_refused(workspace, given, words):
    assert_refused(workspace.run("train", f"optimizer.averaging={given}"), words)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_export_averages_the_last_checkpoints_on_disk(tmp_path, plain, objective):
    run, target = plain[objective], tmp_path / "new" / "mean"
    result = run_command("export", run, target, "--average-last", 3)
    assert "steps 4, 5, 6" in result.stdout
    assert_is_average(target, run, {4: 1, 5: 1, 6: 1})
    assert list(target.parent.iterdir()) == [target]
    assert {p.name for p in target.rglob("*")} == {p.name for p in (run / "export").rglob("*")}
    assert len({path.stat().st_mode for path in target.rglob("*") if path.is_file()}) == 1
    card = (target / "README.md").read_text()
    assert "steps 4, 5, 6. It was not evaluated" in card
    assert "eval/loss" not in card
    assert evaluated(run, target)["eval/loss"] != read_metrics(run)[-1]["eval/loss"]

    assert (
        run_command("export", checkpoint(run, 2), tmp_path / "2", "--average-last", 2).status == 0
    )
    assert_is_average(tmp_path / "2", run, {1: 1, 2: 1})


def test_export_refuses_checkpoints_that_have_no_mean(workspace, plain):
    run = shutil.copytree(plain["rtd"], workspace.root / "copy")
    target = workspace.root / "mean"
    assert_refused(run_command("export", run, target, "--average-last", 7), "only 6 checkpoint")
    (checkpoint(run, 4) / "model/model.safetensors").write_bytes(b"")
    assert_refused(run_command("export", run, target, "--average-last", 3), "truncated")
    shutil.rmtree(checkpoint(run, 5))
    shutil.copytree(checkpoint(plain["contrastive"], 5), checkpoint(run, 5))
    assert_refused(run_command("export", run, target, "--average-last", 2), "have no mean")
    assert not list(workspace.root.glob("*mean*"))
