"""The step at which early stopping ends a run follows from the `train` keys alone."""

import math
import shutil

import pytest

from pretrain.checkpoint.store import Checkpoints
from pretrain.config.loader import load_config
from support.launching import run_jobs
from support.selection import best_record, unsteady, weights_digest
from support.workspace import assert_refused, read_metrics

EVERY, PATIENCE, MARGIN = 2, 3, 0.2


def settings(workspace, *more):
    rule = f"{{every: {EVERY}, patience: {PATIENCE}, min_improvement: {MARGIN}}}"
    execution = "execution={bitwise: true, micro_batch_size: 1, checkpoint_every: 3}"
    return [*unsteady(workspace), f"train.early_stopping={rule}", execution, *more]


def stopping_step(rows, patience=PATIENCE):
    lowest, failures = math.inf, 0
    for row in rows[::EVERY]:
        if row["eval/loss"] < lowest - MARGIN:
            lowest, failures = row["eval/loss"], 0
        elif (failures := failures + 1) == patience:
            break
    return row["step"]


@pytest.fixture(scope="module")
def unstopped(shared_workspace):
    execution = "execution={eval_every: 1, checkpoint_every: 1, keep_last_checkpoints: null}"
    run = settings(shared_workspace, "train.early_stopping=null", execution)
    out = shared_workspace.train("unstopped", *run)
    assert [stopping_step(read_metrics(out), patience) for patience in (3, 4)] == [6, 12]
    return out


@pytest.fixture(scope="module")
def stopped(shared_workspace):
    return shared_workspace.train("stopped", *settings(shared_workspace))


@pytest.fixture
def copy(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "copy")


def assert_ends_after(step, output_dir, unstopped):
    assert read_metrics(output_dir)[-1]["step"] == Checkpoints(output_dir).steps()[-1] == step
    expected = weights_digest(Checkpoints(unstopped).path(step) / "model")
    assert weights_digest(output_dir / "export") == expected


def test_a_stopped_run_exports_and_stays_finished_until_it_gets_more_patience(
    shared_workspace, copy, unstopped
):
    assert_ends_after(6, copy, unstopped)
    shutil.rmtree(copy / "export")
    run = settings(shared_workspace, "execution.eval_every=5")
    again = shared_workspace.run("train", *run, "train.steps=20", name=copy)
    assert "Early stopping has ended the run after step 6" in again.stdout
    assert_ends_after(6, copy, unstopped)
    shared_workspace.train(copy, *run, "train.early_stopping.patience=4")
    assert_ends_after(12, copy, unstopped)


def test_the_step_depends_on_no_execution_key_worker_count_or_resume(shared_workspace, unstopped):
    workspace = shared_workspace
    execution = "execution={eval_every: 1, log_every: 5, keep_best: eval/loss}"
    arguments = workspace.arguments("train", "workers", *settings(workspace, execution))
    troubles = ["signalled SIGTERM 1", "signalled_while_evaluating 4", "none"]
    jobs = {trouble: ["troubles.train_with", trouble, arguments] for trouble in troubles}
    results = run_jobs(3, jobs, workspace.root / "jobs")
    assert [[result.status for result in ranks] for ranks in results.values()] == [
        *([[75] * 3] * 2),
        [0] * 3,
    ]
    assert_ends_after(6, workspace.root / "workers", unstopped)
    assert best_record(workspace.root / "workers")["step"] == 6


def test_a_rewind_takes_the_count_back_and_a_branch_decays_to_its_end(
    shared_workspace, copy, unstopped
):
    run = settings(shared_workspace)
    assert shared_workspace.run("rewind", *run, "--step", 3, name=copy).status == 0
    assert_ends_after(6, shared_workspace.train(copy, *run), unstopped)
    flags = ["--step", 6, "--decay-steps", 2, "--into", copy / "decay"]
    assert shared_workspace.run("branch", *run, *flags, name=copy).status == 0
    assert load_config(next((copy / "decay").glob("*.yaml"))).train.early_stopping is None


def test_a_resume_on_other_held_out_text_is_refused(shared_workspace, copy):
    run = settings(shared_workspace, f"data.eval={shared_workspace.root}/train.txt")
    assert_refused(shared_workspace.run("train", *run, name=copy), "data.eval", "early stopping")


@pytest.mark.parametrize(
    ("override", "fragment"),
    [
        ("train.early_stopping.metric=loss", "has no metric 'loss'"),
        ("train.early_stopping.patience=0", "train.early_stopping.patience"),
        ("optimizer.averaging.last=4", "which steps are the last"),
    ],
)
def test_a_rule_that_cannot_work_is_refused(workspace, override, fragment):
    assert_refused(workspace.run("train", *settings(workspace, override)), fragment)


def test_a_rule_that_could_never_end_the_run_gets_a_warning(workspace):
    result = workspace.run("train", workspace.with_eval, "train.early_stopping.patience=3")
    assert "Early stopping cannot end this run" in result.stderr
