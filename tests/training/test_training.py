"""The loop, its logs, its optimizers and its schedules, on one worker."""

import json

import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pretrain.distributed.group import SingleWorker
from pretrain.objectives.mlm.objective import MaskedLanguageModel
from pretrain.training.plan import plan_run
from pretrain.training.trainer import Trainer
from pretrain.update.loss_scale import LossScale
from support.jobs import observed_steps
from support.reference import relative_error
from support.workspace import (
    DROPOUT,
    ELECTRA,
    OBJECTIVES,
    assert_refused,
    read_metrics,
    read_weights,
    run_command,
)


@pytest.mark.parametrize(
    "model",
    [[], ["model.architecture=electra"], ELECTRA],
    ids=["bert", "electra mlm", "electra rtd"],
)
def test_accumulation_changes_neither_loss_nor_gradient(workspace, model):
    def first_step(size):
        options = ["train={batch_size: 12, steps: 1}", "execution.precision=fp64"]
        options += [*model, f"execution.micro_batch_size={size}"]
        return observed_steps(SingleWorker(), workspace.config_file, options)["steps"][0]

    whole = first_step(12)
    for split in map(first_step, (1, 3)):
        assert split["result"].loss == pytest.approx(whole["result"].loss, rel=1e-12)
        assert relative_error(split["summed_gradient"], whole["summed_gradient"]) < 1e-12


@pytest.mark.parametrize("name", ["linear", "constant", "cosine", "wsd"])
@pytest.mark.parametrize("warmup", ["warmup_steps: 3", "warmup_ratio: 0.3"])
def test_rates_are_those_of_transformers(workspace, name, warmup):
    decay = ["schedule.decay_ratio=0.4"] if name == "wsd" else []
    out = workspace.train("out", f"schedule={{name: {name}, {warmup}}}", "train.steps=10", *decay)
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=0.1)
    stock_name = {"constant": "constant_with_warmup", "wsd": "warmup_stable_decay"}.get(name, name)
    options = {"num_decay_steps": 4, "decay_type": "linear"} if decay else None
    schedule = transformers.get_scheduler(stock_name, optimizer, 3, 10, options)
    expected = []
    for _ in range(10):
        expected += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    assert [row["lr"] for row in read_metrics(out)] == pytest.approx(expected, rel=1e-14)


@pytest.mark.parametrize("corrected", [True, False])
@pytest.mark.parametrize("optimizer", ["adamw", "lamb"])
def test_step_is_the_textbook_one_and_spares_biases_and_norms(workspace, optimizer, corrected):
    options = [
        f"optimizer={{name: {optimizer}, lr: 0.1, weight_decay: 0.5}}",
        f"optimizer.bias_correction={corrected}",
        "train.max_grad_norm=null",
    ]
    run = observed_steps(
        SingleWorker(), workspace.config_file, [*options, "execution.precision=fp64"]
    )
    moments = {}
    for number, step in enumerate(run["steps"], 1):
        for name, gradient in step["summed_gradient"].items():
            mean, square = moments.get(name, (0, 0))
            moments[name] = mean, square = (
                0.9 * mean + 0.1 * gradient,
                0.999 * square + 0.001 * gradient**2,
            )
            if corrected:
                mean, square = mean / (1 - 0.9**number), square / (1 - 0.999**number)
            direction, weight = mean / (square.sqrt() + 1e-6), step["before"][name]
            if not (name.endswith("bias") or "LayerNorm" in name):
                direction = direction + 0.5 * weight
                if optimizer == "lamb":
                    direction = direction * weight.norm() / direction.norm()
            expected = weight - 0.1 * direction
            torch.testing.assert_close(step["after"][name], expected, rtol=1e-9, atol=1e-12)


def test_epochs_round_up_to_whole_steps_and_tokens_are_real_ones(workspace):
    text = (workspace.root / "train.txt").read_text()
    tokens_per_epoch = sum(len(word) - 1 for word in text.split()) + 2 * 40
    last = read_metrics(workspace.train("a", "train={epochs: 3, batch_size: 24}"))[-1]
    assert (last["step"], last["epoch"], last["tokens"]) == (5, 3.0, 3 * tokens_per_epoch)
    assert read_metrics(workspace.train("b", "train.epochs=1"))[-1]["step"] == 4


def test_logs_hold_the_first_and_last_step_and_agree_with_tensorboard(workspace):
    intervals = "execution={log_every: 4, eval_every: 6}"
    out = workspace.train("out", *ELECTRA, workspace.with_eval, "train.steps=9", intervals)
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [0, 1, 4, 6, 8, 9]
    assert [row["step"] for row in rows if "eval/loss" in row] == [0, 6, 9]
    names = "step epoch loss loss/mlm loss/rtd grad_norm lr tokens tokens_per_second"
    names += " data_wait_share flop_utilization seconds loss_mean loss_max loss_max_step"
    names += " grad_norm_mean grad_norm_max grad_norm_max_step clipped_share skipped_steps"
    assert list(rows[1]) == [*names.split(), "window_steps"]
    assert rows[1]["loss"] == pytest.approx(rows[1]["loss/mlm"] + 50 * rows[1]["loss/rtd"])
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    assert set(events.Tags()["scalars"]) == set(rows[-1]) - {"step"}
    for name in events.Tags()["scalars"]:
        logged = {row["step"]: row[name] for row in rows if name in row}
        assert {e.step: e.value for e in events.Scalars(name)} == pytest.approx(logged, rel=1e-6)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_evaluating_more_often_does_not_change_training(workspace, objective):
    options = [*OBJECTIVES[objective], *DROPOUT, "train.steps=4"]
    never = workspace.train("never", *options)
    often = workspace.train("often", *options, workspace.with_eval, "execution.eval_every=1")
    assert relative_error(read_weights(often / "export"), read_weights(never / "export")) == 0


def test_evaluation_uses_fixed_masks_and_no_dropout(workspace):
    options = [*DROPOUT, workspace.with_eval, "optimizer.lr=0", "data.eval_max_examples=7"]
    first, *_, last = read_metrics(workspace.train("out", *options))
    assert first["eval/examples"] == 7
    assert first["eval/loss"] == last["eval/loss"]


def test_resolved_config_reproduces_the_run_from_another_folder(workspace, monkeypatch):
    monkeypatch.chdir(workspace.root)
    options = ["data.train=tr*.txt", "optimizer={name: adamw, lr: 0.00001}", "schedule.name=linear"]
    first = workspace.train("first", *ELECTRA, *DROPOUT, *options)
    monkeypatch.chdir(first)
    assert run_command("train", "config.yaml", "output_dir=../second").status == 0
    assert read_metrics(workspace.root / "second") == read_metrics(first)
    assert read_metrics(workspace.train("third", *ELECTRA, "seed=1")) != read_metrics(first)


def test_progress_through_a_pipe_is_whole_lines_with_an_eta(workspace):
    stdout = workspace.run("train", workspace.with_eval).stdout
    assert "\r" not in stdout
    assert any(line.startswith("step 1/2  loss") and "ETA" in line for line in stdout.splitlines())
    for fragment in ("eval/masked_accuracy", "[guess|original]", "--logdir", "from_pretrained"):
        assert fragment in stdout


def test_running_out_of_memory_names_the_key_to_lower(workspace, monkeypatch):
    monkeypatch.setattr(MaskedLanguageModel, "forward", lambda *_: torch.empty(2**58))
    result = workspace.run("train")
    assert result.status == 1
    assert "out of memory. Lower execution.micro_batch_size from 3" in result.stderr


def test_diverged_run_stops_and_keeps_valid_logs(workspace):
    result = workspace.run("train", "optimizer.lr=1e38", "train={steps: 50, max_grad_norm: null}")
    assert result.status == 1
    assert "step 6: loss/mlm is not finite, for 5 steps in a row" in result.stderr
    assert read_metrics(workspace.root / "out")[-1]["loss"] is None
    assert not (workspace.root / "out/export").exists()


def test_loss_scale_doubles_after_2000_quiet_steps():
    scale = LossScale(8.0)
    scale.record_success(4.0)
    for _ in range(1999):
        scale.record_success(scale.scale)
    assert scale.scale == 4.0
    scale.record_success(scale.scale)
    assert scale.scale == 8.0


def test_micro_batches_have_their_own_dropout(workspace):
    trainer = Trainer(plan_run(workspace.config()), SingleWorker())
    seeds = [
        m.dropout_seed for step in (1, 2) for m in trainer.batches.for_step(step).micro_batches
    ]
    assert len(set(seeds)) == len(seeds) == 8


def test_other_launchers_cannot_start_independent_copies(workspace, monkeypatch):
    from pretrain.distributed.environment import join_group

    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    join_group.cache_clear()
    assert_refused(workspace.run("train"), "mpirun started 2 processes")


@pytest.mark.parametrize("steps", [1, 3])
def test_run_that_diverges_near_its_end_exports_nothing(workspace, steps):
    held_out = [workspace.with_eval] if steps == 1 else []
    options = ["optimizer.lr=1e38", f"train={{steps: {steps}, max_grad_norm: null}}", *held_out]
    result = workspace.run("train", *options)
    assert (result.status, "has diverged" in result.stderr) == (1, True)
    assert not (workspace.root / "out/export").exists()
