"""pretrain compare, on real runs and on logs whose right answers are known."""

import json
import shutil
from itertools import pairwise
from pathlib import Path

import pytest

from pretrain.monitoring.comparison import read_run
from pretrain.monitoring.curves import curves_figure
from support.workspace import assert_refused, read_metrics, run_command

FIXTURES = Path(__file__).parents[1] / "fixtures"
ACCURACY = "probe/intents/accuracy"
LOG = [
    {"step": 0, "eval/loss": 9.0, ACCURACY: 0.5},
    {"step": 10, "loss": 5.0, "tokens": 400, "seconds": 2.0, "eval/loss": 3.0, ACCURACY: 0.25},
    {"step": 20, "loss": 4.0, "tokens": 1000, "seconds": 7.0, "eval/loss": 3.5, ACCURACY: 0.75},
    {"step": 30, "loss": None, "tokens": 1500, "seconds": 8.0},
]


@pytest.fixture(autouse=True)
def in_workspace(workspace, monkeypatch):
    monkeypatch.chdir(workspace.root)


@pytest.fixture(scope="module")
def runs(shared_workspace):
    settings = [shared_workspace.with_eval, "train.steps=3", "execution.eval_every=1"]
    return [shared_workspace.train(f"lr-{lr}", *settings, f"optimizer.lr={lr}") for lr in (0.1, 9)]


def made_up_run(workspace, name, rows=LOG, config="seed: 1"):
    workspace.write(f"{name}/config.yaml", config)
    return workspace.write(
        f"{name}/metrics.jsonl", "".join(json.dumps(r) + "\n" for r in rows)
    ).parent


def compare(*arguments):
    result = run_command("compare", *arguments, "--json", "--no-plot")
    assert result.status == 0, result.stderr
    return json.loads(result.stdout)


def test_the_table_has_the_differences_and_the_final_and_best_metrics(runs):
    result = run_command("compare", *runs, "--metric", "eval/loss")
    lines = [line.split() for line in result.stdout.splitlines()]
    assert lines[:3] == [["config", "lr-0.1", "lr-9"], ["optimizer.lr", "0.1", "9.0"], []]
    final, best = (next(w for w in lines if kind in w)[2:] for kind in ("final", "best"))
    for place, run in enumerate(runs):
        losses = [row["eval/loss"] for row in read_metrics(run)]
        assert float(final[place]) == pytest.approx(losses[-1], rel=1e-4)
        assert float(best[4 * place]) == pytest.approx(min(losses), rel=1e-4)
        assert int(best[4 * place + 3]) == losses.index(min(losses))
    assert Path("compare.png").read_bytes().startswith(b"\x89PNG")
    assert (
        run_command("compare", runs[0], "--metric", "loss").status == 0
    )  # It may replace its own.


def test_the_best_value_follows_the_direction_of_each_metric(workspace):
    (result,) = compare(made_up_run(workspace, "a"))["runs"].values()
    assert (result["steps"], result["tokens"], result["seconds"]) == (30, 1500, 8)
    assert result["metrics"] == {
        "loss": {"final": None, "final_step": 30, "best": 4.0, "best_step": 20},
        "eval/loss": {"final": 3.5, "final_step": 20, "best": 3.0, "best_step": 10},
        ACCURACY: {"final": 0.75, "final_step": 20, "best": 0.75, "best_step": 20},
    }


@pytest.mark.parametrize(
    ("against", "expected"),
    [("steps", [0, 10, 20]), ("tokens", [0, 400, 1000]), ("time", [0, 2, 7])],
)
def test_the_curves_have_the_logged_points(workspace, against, expected):
    rows = read_run(made_up_run(workspace, "a")).rows
    figure = curves_figure({"_a": rows, "b": rows[:2]}, ["eval/loss"], against)
    first, second = figure.axes[0].lines
    assert (list(first.get_xdata()), list(first.get_ydata())) == (expected, [9, 3, 3.5])
    assert list(second.get_xdata()) == expected[:2]
    assert [text.get_text() for text in figure.legends[0].texts] == ["_a", "b"]


def test_a_long_log_is_thinned_for_its_curves_and_not_for_its_figures(workspace):
    rows = [{"step": step, "loss": 0.5 if step == 4321 else 2.0} for step in range(1, 10_003)]
    for row in rows[36::1001]:
        row["eval/loss"] = abs(row["step"] - 3000)
    run = made_up_run(workspace, "a", rows)
    assert compare(run)["runs"]["a"]["metrics"] == {
        "loss": {"final": 2.0, "final_step": 10_002, "best": 0.5, "best_step": 4321},
        "eval/loss": {"final": 6046, "final_step": 9046, "best": 40, "best_step": 3040},
    }
    kept = read_run(run).rows
    assert [row["step"] for row in kept if "eval/loss" in row] == list(range(37, 10_000, 1001))
    assert len(kept) < 2100
    assert max(later["step"] - row["step"] for row, later in pairwise(kept)) < 20


def test_a_rewound_run_and_a_branch_end_at_their_step(workspace):
    settings = [workspace.with_eval, "train.steps=4", "execution.checkpoint_every=2"]
    out = workspace.train("out", *settings, "execution.eval_every=1")
    rows = read_metrics(out)
    flags = ["--step", "2", "--decay-steps", "1", "--into", "branch"]
    assert workspace.run("branch", *settings, *flags).status == 0
    assert workspace.run("rewind", "--step", "2").status == 0
    for folder, step in [(out, 2), ("branch", 2), (out / "rewound/1", 4)]:
        (result,) = compare(folder)["runs"].values()
        summary, losses = result["metrics"]["eval/loss"], [r["eval/loss"] for r in rows[: step + 1]]
        assert result["steps"] == step
        assert (summary["final"], summary["best"]) == (losses[-1], min(losses))


def test_a_run_of_the_last_release_gets_its_time_from_its_speed(workspace):
    rows = [
        {"step": 1, "loss": 5.0, "tokens": 100, "tokens_per_second": 50.0},
        {"step": 9, "loss": 4.0, "tokens": 700, "tokens_per_second": 200.0},
        {"step": 12, "loss": 3.0, "tokens": 900, "tokens_per_second": 1.0, "seconds": 1.5},
    ]
    assert [r["seconds"] for r in read_run(made_up_run(workspace, "a", rows)).rows] == [2, 5, 6.5]


def test_keys_that_the_last_release_lacked_are_no_difference(workspace, runs):
    old = shutil.copytree(FIXTURES / "format-1/out", workspace.root / "old")
    shutil.copy(FIXTURES / "prepared-1/metrics.jsonl", old)
    differences = compare(old, runs[0])["differences"]
    assert "optimizer.name" in differences
    assert not {"execution.trackers", "phases", "model.new_vocabulary"} & set(differences)


def test_a_log_that_is_being_written_or_was_saved_on_windows_is_read(workspace):
    clean, other = made_up_run(workspace, "a"), made_up_run(workspace, "b")
    log = other / "metrics.jsonl"
    log.write_bytes(
        b"\xef\xbb\xbf" + log.read_bytes().replace(b"\n", b"\r\n") + b'\n{"step": 40, "lo'
    )
    report = compare(clean, other)
    assert report["runs"]["a"] == report["runs"]["b"]


def test_a_damaged_line_is_pointed_out_and_an_unfinished_one_is_not(workspace):
    log = made_up_run(workspace, "a") / "metrics.jsonl"
    log.write_text(log.read_text().replace("0.75}", "0.75,}") + '{"step": 4')
    warning = run_command("compare", log.parent, "--no-plot").stderr
    assert f"{log}, line 3" in warning
    assert "1 in all" in warning


def test_other_held_out_text_under_the_same_name_is_pointed_out(workspace):
    first = workspace.train("a", workspace.with_eval)
    workspace.write("eval.txt", "ba be bi\nbo bu\n")
    report = compare(first, workspace.train("b", workspace.with_eval))
    assert report["differences"] == {}
    assert ["differ in data.eval" in caution for caution in report["cautions"]] == [True]


def test_many_runs_with_odd_names_are_all_shown_and_drawn(workspace):
    names = ["x/out", "y/out", "$a^$ [red]", "模型", *(f"n{n}" for n in range(9))]
    folders = [made_up_run(workspace, name, config=f"seed: {n}") for n, name in enumerate(names)]
    result = run_command("compare", *folders, "--metric", "probe/*", "--plot", "plots/a.svg")
    assert (result.status, result.stderr) == (0, "")
    assert all(result.stdout.count(name) == 2 for name in names)
    assert "y/out" in Path("plots/a.svg").read_text()


def test_bad_input_is_refused(workspace, runs):
    run = runs[0]
    assert_refused(run_command("compare", run, "nowhere"), "nowhere is not a folder")
    assert_refused(run_command("compare", run / "export"), f"such as {run}.")
    assert_refused(run_command("compare", run.parent), f"such as {run}.")
    assert_refused(run_command("compare", made_up_run(workspace, "a", [])), "no line of metrics")
    assert_refused(run_command("compare", made_up_run(workspace, "b", config="[")), "config.yaml")
    assert_refused(run_command("compare", run, "--metric", "eval/los"), "mean 'eval/loss'")
    assert_refused(run_command("compare", run, "--plot", "a.txt"), ".png, .svg or .pdf")
    mine = workspace.write("compare.png", "mine")
    assert_refused(run_command("compare", run), "--plot")
    assert mine.read_text() == "mine"
