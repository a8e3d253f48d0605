"""OUTPUT_DIR/best holds the weights of the step that the log shows to be the best."""

import json
import re
import shutil

import pytest
from transformers import AutoModelForMaskedLM, AutoTokenizer

from pretrain import files
from pretrain.checkpoint.state import Criterion
from pretrain.checkpoint.store import Checkpoints
from pretrain.export.best import read_record, restore_best
from pretrain.monitoring.metrics import known_mode
from support.launching import run_jobs
from support.probes import plain_scores, write_probes
from support.selection import best_record, best_step_in_log, unsteady, weights_digest
from support.workspace import ELECTRA, assert_refused, read_metrics, run_command

KEEP = "execution={keep_best: auto, eval_every: 1, checkpoint_every: 5}"


def settings(workspace, *more):
    return [*unsteady(workspace), KEEP, "execution.keep_last_checkpoints=3", *more]


@pytest.fixture(scope="module")
def plain(shared_workspace):
    """The same run without a best model, and with a checkpoint of every step."""
    every_step = "execution={keep_best: null, checkpoint_every: 1, keep_last_checkpoints: null}"
    out = shared_workspace.train("plain", *settings(shared_workspace, every_step))
    # The tests need best steps that have no checkpoint, and that are not the last.
    assert [best_step_in_log(out, steps=range(end + 1)) for end in (5, 10, 12)] == [1, 8, 8]
    return out


@pytest.fixture(scope="module")
def finished(shared_workspace):
    return shared_workspace.train("finished", *settings(shared_workspace))


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def assert_best_is(output_dir, step, plain):
    assert best_record(output_dir)["step"] == step
    expected = weights_digest(Checkpoints(plain).path(step) / "model")
    assert weights_digest(output_dir / "best") == expected


def test_best_is_a_transformers_folder_and_keeping_it_changes_nothing(finished, plain):
    assert_best_is(finished, 8, plain)
    assert best_record(finished)["value"] == read_metrics(plain)[8]["eval/loss"]
    assert read_metrics(finished) == read_metrics(plain)
    assert weights_digest(finished / "export") == weights_digest(plain / "export")
    _, loading = AutoModelForMaskedLM.from_pretrained(finished / "best", output_loading_info=True)
    assert not loading["missing_keys"]
    assert AutoTokenizer.from_pretrained(finished / "best").mask_token == "[MASK]"
    card = (finished / "best/README.md").read_text()
    assert "from step 8" in card
    assert re.findall(r"(?m)^\| (\d+) \|", card) == [str(step) for step in range(9)]
    assert [pinned.step for pinned in Checkpoints(finished).pinned()] == [1, 8]


def test_a_config_that_says_nothing_keeps_the_best_model_of_its_held_out_text(workspace):
    assert not (workspace.train("none", "execution=null") / "best").exists()
    out = workspace.train("out", "execution=null", workspace.with_eval)
    assert best_record(out)["step"] == best_step_in_log(out)


def test_best_holds_the_averaged_weights_that_were_evaluated(workspace):
    run = settings(workspace, *ELECTRA, "optimizer.averaging.ema_decay=0.5", "train.steps=3")
    out = workspace.train("out", *run, "execution.keep_best=eval/loss/rtd")
    row = read_metrics(out)[best_step_in_log(out, "eval/loss/rtd")]
    assert row["eval/is_average"]
    metrics = json.loads(workspace.run("evaluate", out / "best", *run).stdout)
    assert metrics["eval/loss/rtd"] == pytest.approx(row["eval/loss/rtd"], rel=1e-6)
    assert metrics["step"] == row["step"] > 0
    pinned = Checkpoints(out).pinned()[-1].folder
    result = run_command("export", pinned, workspace.root / "mean", "--average-last", 1)
    assert_refused(result, "holds only an average")


def test_a_probe_chooses_the_best_model_and_ends_a_run_without_held_out_text(workspace):
    metric = "probe/alike/spearman"
    rule = f"train.early_stopping={{metric: {metric}, every: 1, patience: 2}}"
    run = [*write_probes(workspace.root), "probes={topics: null, search: null}", "data.eval=null"]
    out = workspace.train("out", *settings(workspace, *run, rule))
    rows, step = read_metrics(out), best_step_in_log(out, metric, max)
    assert best_record(out)["step"] == step
    assert rows[-1]["step"] == step + 2 < 12
    assert plain_scores(out / "best")[metric] == pytest.approx(rows[step][metric])


def test_a_kill_at_any_moment_leaves_a_whole_model_that_a_resume_puts_right(
    workspace, plain, monkeypatch
):
    out, left_by_kills, flush = workspace.root / "out", {}, files.flush_to_disk

    def copy_and_flush(path):
        state = (str(read_record(out / "best")), *sorted(out.glob("checkpoints/[!.]*")))
        if Checkpoints(out).steps() and state not in left_by_kills:
            left_by_kills[state] = shutil.copytree(out, workspace.root / f"{len(left_by_kills)}")
        flush(path)

    with monkeypatch.context() as patch:
        patch.setattr(files, "flush_to_disk", copy_and_flush)
        workspace.train("out", *settings(workspace, "execution.keep_last_checkpoints=1"))
    assert [pinned.step for pinned in Checkpoints(out).pinned()] == [8]
    assert len(left_by_kills) >= 6
    for folder in left_by_kills.values():
        if (folder / "best").exists():
            assert_best_is(folder, best_record(folder)["step"], plain)
        step = Checkpoints(folder).steps()[-1]
        restore_best(folder, step, read_record(out / "best").criterion)
        assert_best_is(folder, best_step_in_log(plain, steps=range(step + 1)), plain)


def test_a_resume_forgets_the_best_model_of_steps_that_it_takes_differently(
    shared_workspace, copy, plain
):
    for folder in ("export", "checkpoints/step-00000010", "checkpoints/step-00000012"):
        shutil.rmtree(copy / folder)
    idle = "phases=[{start_step: 6, optimizer: {lr: 1e-9}}]"
    shared_workspace.train(copy, *settings(shared_workspace, idle, "train.steps=8"))
    assert_best_is(copy, 1, plain)
    (dropped,) = Checkpoints(copy).dropped()
    assert weights_digest(dropped.folder / "model") == weights_digest(
        Checkpoints(plain).path(8) / "model"
    )
    shutil.rmtree(Checkpoints(copy).path(8))
    assert_best_is(shared_workspace.train(copy, *settings(shared_workspace)), 8, plain)
    assert not Checkpoints(copy).dropped()


def test_a_rewind_brings_back_the_earlier_best_model(shared_workspace, copy, plain):
    run = settings(shared_workspace)
    assert shared_workspace.run("rewind", *run, "--step", 10, name=copy).status == 0
    assert_best_is(copy, 8, plain)
    assert shared_workspace.run("rewind", *run, "--step", 5, name=copy).status == 0
    assert_best_is(copy, 1, plain)
    assert_best_is(copy / "rewound/2", 8, plain)
    assert_best_is(shared_workspace.train(copy, *run), 8, plain)


def test_a_branch_starts_with_the_best_model_up_to_its_step(shared_workspace, copy, plain):
    flags = ["--step", 5, "--decay-steps", 2, "--into", copy / "decay"]
    assert (
        shared_workspace.run("branch", *settings(shared_workspace), *flags, name=copy).status == 0
    )
    assert_best_is(copy / "decay", 1, plain)
    assert_best_is(copy, 8, plain)


def test_a_changed_metric_chooses_from_the_models_on_disk_and_loses_none(
    shared_workspace, copy, plain
):
    run, metric = settings(shared_workspace), "eval/loss/mlm"
    worst = f"execution={{keep_best: {metric}, keep_best_mode: max}}"
    shared_workspace.train(copy, *run, worst)
    assert_best_is(copy, best_step_in_log(plain, metric, max, (1, 5, 8, 10, 12)), plain)
    assert best_record(copy)["metric"] == metric
    assert_best_is(shared_workspace.train(copy, *run), 8, plain)


def loss_of(model, workspace, run):
    return json.loads(workspace.run("evaluate", model, *run).stdout)["eval/loss"]


@pytest.mark.parametrize(("steps", "worker_count"), [(12, 1), (13, 3)])
def test_the_best_model_is_measured_again_on_other_held_out_text(
    shared_workspace, copy, plain, steps, worker_count
):
    other = shared_workspace.write("other.txt", "ba ba ba ba ba ba ba ba\n" * 4)
    run = settings(shared_workspace, f"data.eval={other}", f"train.steps={steps}")
    if worker_count == 1:
        shared_workspace.train(copy, *run)
    else:
        job = ["troubles.train_with", "none", shared_workspace.arguments("train", copy, *run)]
        results = run_jobs(worker_count, {"resume": job}, copy.parent / "jobs")["resume"]
        assert [result.status for result in results] == [0] * worker_count
    former = loss_of(Checkpoints(plain).path(8), shared_workspace, run)
    last = loss_of(copy / "export", shared_workspace, run)
    assert read_metrics(copy)[8]["eval/loss"] < former < last
    assert_best_is(copy, 8, plain)
    assert best_record(copy)["value"] == pytest.approx(former, rel=1e-6)
    assert Checkpoints(copy).newest().state.held_out["eval/loss"] == pytest.approx(last, rel=1e-6)


def test_another_held_out_set_does_not_touch_the_best_model_of_a_named_one(workspace, plain):
    first = f"data.eval={{first: {workspace.root}/eval.txt}}"
    rule = "train.early_stopping={metric: eval/first/loss, every: 1, patience: 9}"
    run = settings(workspace, "data.eval=null", first, rule)
    record = best_record(workspace.train("out", *run))
    second = workspace.write("second.txt", "ku ku ku ku ku ku ku\n")
    out = workspace.train("out", *run, f"data.eval.second={second}", "train.steps=13")
    assert best_record(out) == record
    assert_best_is(out, 8, plain)


def test_only_rows_of_the_same_length_are_compared(workspace):
    """Rows of three tokens have no context, so their loss is higher than any before."""
    rule = "train.early_stopping={every: 1, patience: 2}"
    run = [workspace.data("train.txt"), "train.steps=7", "optimizer.lr=0.02", rule, KEEP]
    run += ["phases=[{start_step: 4, data: {max_length: 3}}]"]
    out = workspace.train("out", *run)
    losses = [row["eval/loss"] for row in read_metrics(out)]
    assert len(losses) == 8
    assert min(losses[4:]) > min(losses[:4])
    assert best_record(out)["step"] == best_step_in_log(out, steps=range(4, 8))
    assert best_step_in_log(out) in [pinned.step for pinned in Checkpoints(out).pinned()]
    assert best_record(workspace.train("out", *run))["step"] > 3


def test_a_new_run_does_not_displace_the_best_model_of_another(shared_workspace, copy, plain):
    shutil.rmtree(copy / "export")
    for step in Checkpoints(copy).steps():
        shutil.rmtree(Checkpoints(copy).path(step))
    result = shared_workspace.run("train", *settings(shared_workspace, "seed=2"), name=copy)
    assert_refused(result, copy / "best", "another run")
    assert_best_is(copy, 8, plain)
    # This is what a kill before the first checkpoint leaves, and the same command starts again.
    assert_best_is(shared_workspace.train(copy, *settings(shared_workspace)), 8, plain)


def test_each_attempt_keeps_its_best_model_until_the_run_has_matched_it(
    shared_workspace, copy, plain
):
    shutil.rmtree(copy / "export")
    for step in (10, 12):
        shutil.rmtree(Checkpoints(copy).path(step))
    (copy / "best/model.onnx").write_text("mine")
    for rate in (1e-9, 2e-9):
        idle = f"phases=[{{start_step: 6, optimizer: {{lr: {rate}}}}}]"
        shared_workspace.train(copy, *settings(shared_workspace, idle, "train.steps=6"))
        shutil.rmtree(Checkpoints(copy).path(6))
    kept = [weights_digest(each.folder / "model") for each in Checkpoints(copy).dropped()]
    assert kept == [weights_digest(Checkpoints(plain).path(8) / "model")]
    assert (copy / "best/model.onnx").read_text() == "mine"


@pytest.mark.parametrize("lost", ["best", "checkpoints/best-00000008-*"])
def test_the_export_and_its_pinned_checkpoint_restore_each_other(
    shared_workspace, copy, plain, lost
):
    shutil.rmtree(next(copy.glob(lost)))
    assert_best_is(shared_workspace.train(copy, *settings(shared_workspace)), 8, plain)
    assert [pinned.step for pinned in Checkpoints(copy).pinned()] == [1, 8]


def test_a_folder_that_no_run_wrote_is_not_replaced(workspace):
    notes = workspace.write("out/best/notes.txt", "mine")
    assert_refused(workspace.run("train", *settings(workspace)), notes.parent, "Move it away")
    assert notes.read_text() == "mine"


@pytest.mark.parametrize(
    ("override", "fragment"),
    [
        ("execution.keep_best=eval/los", "Did you mean 'eval/loss'?"),
        ("execution.keep_best=eval/discriminator_auc", "Choose one of eval/loss, "),
        ("execution.keep_best=probe/intents/accuracy", "has no metric"),
        ("execution.keep_best=eval/examples", "Set execution.keep_best_mode"),
        ("data.eval=null", "this run evaluates nothing"),
    ],
)
def test_a_metric_that_cannot_choose_is_refused_before_step_1(workspace, override, fragment):
    result = workspace.run("train", *settings(workspace, "execution.keep_best=eval/loss", override))
    assert_refused(result, "execution.keep_best", fragment)
    assert not (workspace.root / "out").exists()


def test_the_name_gives_the_direction():
    lower = ["eval/loss", "eval/loss/rtd", "eval/news/loss", "eval/own_error"]
    higher = ["eval/masked_accuracy", "eval/news/discriminator_auc", "probe/sts/spearman"]
    neither = ["eval/temperature", "eval/replaced_share", "eval/count/mlm"]
    assert [known_mode(name) for name in (*lower, *higher, *neither)] == (
        ["min"] * 4 + ["max"] * 3 + [None] * 3
    )


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 0.5, 0.5 + 1e-15])
def test_a_tie_or_a_value_that_is_not_finite_does_not_win(value):
    assert not Criterion(metric="eval/masked_accuracy", mode="max", measured_on="").is_better(
        value, 0.5
    )
