"""pretrain plan: its arithmetic on given measurements, and the command with real trials."""

from dataclasses import replace

import pytest
import yaml

from pretrain import api
from pretrain.cli import plan
from pretrain.config.loader import load_config
from pretrain.training.budget import TOKENS_PER_PARAMETER, best_size
from pretrain.training.costs import Costs
from support.workspace import assert_refused, read_metrics, run_command

# Rows of 10 tokens in batches of 10, so that a step takes one second at these costs.
BLOCKS = ["data={layout: blocks, max_length: 10}", "train.batch_size=10"]
COSTS = Costs(
    once=15,
    warm_up=5,
    per_token=0.01,
    per_evaluation=0,
    per_checkpoint=0,
    parameters=1000,
    spare_bytes=1e12,
    hardware="cpu",
)


@pytest.fixture
def planned(workspace, monkeypatch):
    """Runs the command with `costs`, or what it returns for a config, in place of the trials."""

    def run(*overrides, hours=0.1, costs=COSTS):
        def trial(arguments, placement, source):
            return costs(source.validate()) if callable(costs) else costs

        monkeypatch.setattr(plan, "_run_trial", trial)
        out = workspace.root / "planned.yaml"
        result = workspace.run("plan", *BLOCKS, *overrides, "--hours", hours, "--out", out)
        return result, load_config(out) if result.status == 0 else None

    return run


def test_the_steps_get_what_the_start_leaves_of_95_percent(planned):
    result, config = planned()
    assert config.train.tokens == (342 - 20) * 100
    assert "95% of the budget: 322 s for the steps, 20 s for starting" in result.stdout


def test_evaluations_and_checkpoints_count(planned, workspace):
    intervals = "execution={eval_every: 100, checkpoint_every: 50}"
    costs = replace(COSTS, per_evaluation=10, per_checkpoint=2)
    _, config = planned(workspace.with_eval, intervals, costs=costs)
    # It evaluates after the steps 0, 100, 200 and 272, and saves five times before the end.
    assert config.train.tokens == (342 - 20 - 4 * 10 - 5 * 2) * 100


def test_slow_evaluations_are_spaced_out_unless_the_user_has_set_their_interval(planned, workspace):
    _, config = planned(workspace.with_eval, hours=10, costs=replace(COSTS, per_evaluation=300))
    assert config.execution.eval_every == 3000
    assert config.train.tokens == pytest.approx((34200 - 20 - 12 * 300) * 100, rel=0.005)


def test_a_run_that_is_long_enough_to_compile_is_timed_compiled(planned, monkeypatch):
    def compiles(config):
        return config.train.tokens < 1e6  # The first guess is far longer.

    def costs(config):
        return replace(COSTS, warm_up=105) if compiles(config) else COSTS

    monkeypatch.setattr("pretrain.training.plan.repays_compiling", lambda c, *_: compiles(c))
    _, config = planned(costs=costs)
    assert (config.execution.compile, config.train.tokens) == (True, (342 - 120) * 100)


def test_whatever_would_end_the_run_elsewhere_is_replaced_and_named(planned, workspace):
    schedule = "schedule={total_steps: 9000, warmup_steps: 1000}"
    result, config = planned(schedule, "train.early_stopping.patience=2", workspace.with_eval)
    assert config.train.steps is config.train.early_stopping is config.schedule.total_steps is None
    assert (config.schedule.name, config.schedule.warmup_ratio) == ("wsd", 0.1)
    comments = (workspace.root / "planned.yaml").read_text().replace("\n# ", " ")
    for fragment in ("train.steps", "early_stopping", "total_steps", "wsd", "warm-up of 1,000"):
        assert fragment in result.stdout
        assert fragment in comments


def test_only_a_corpus_that_repeats_over_four_times_gets_a_warning(planned, workspace):
    rare, often = (f"{workspace.root}/{name}.txt" for name in ("documents", "eval"))
    mix = f"data.train={{a: {{files: {rare}, weight: 1}}, b: {{files: {often}, weight: 99}}}}"
    result, _ = planned(mix)
    assert result.stderr.count("warning: ") == 1
    assert "data.train.b is too small" in result.stderr
    assert "lower its weight" in result.stderr


@pytest.mark.parametrize(
    ("tokens_per_parameter", "corpus_tokens", "spare_bytes", "size", "reason"),
    [
        (9 * TOKENS_PER_PARAMETER, 1e12, 1e12, 30e6, "from the budget"),
        (2 * TOKENS_PER_PARAMETER, 1e12, 1e12, 14e6, "from the budget"),
        (0.01, 1e12, 1e12, 1e6, "the smallest"),
        (1e4, TOKENS_PER_PARAMETER * 1e5, 1e12, 4e6, "40 passes"),
        (1e4, 1e12, 4e8, 20e6, "memory"),
        (1e9, 1e15, 1e15, 1e9, "largest"),
    ],
)
def test_the_size_after_a_trial_of_10m_parameters(
    tokens_per_parameter, corpus_tokens, spare_bytes, size, reason
):
    costs = replace(COSTS, spare_bytes=spare_bytes)
    found = best_size(10**7, tokens_per_parameter * 10**7, corpus_tokens, costs)
    assert found[0] == size
    assert reason in found[1]


@pytest.mark.parametrize("hours", ["0", "-1", "nan", "inf", "2h", "0.0001"])
def test_hours_that_are_no_budget_are_refused(planned, hours):
    assert_refused(planned(hours=hours)[0], "--hours", f"got '{hours}'")


@pytest.mark.parametrize(
    ("overrides", "hours", "fragments"),
    [
        ([], 0.008, ["--hours", "10 s for the steps, 20 s for starting", "Give more hours"]),
        (["data.train=absent.txt"], 1, ["data.train", "absent.txt"]),
        (["phases=[{start_step: 5, optimizer: {lr: 1}}]"], 1, ["phases.0.start_ratio"]),
    ],
)
def test_what_cannot_be_planned_is_refused(planned, workspace, overrides, hours, fragments):
    assert_refused(planned(*overrides, hours=hours)[0], *fragments)
    assert not (workspace.root / "planned.yaml").exists()


def test_neither_a_file_nor_a_run_is_overwritten(planned, workspace):
    for out in (workspace.config_file, workspace.root / "out/config.yaml"):
        assert_refused(workspace.run("plan", "--hours", 1, "--out", out), "--out", out)
    workspace.train("out")
    assert_refused(planned()[0], "output_dir", "resume")


def test_the_file_trains_from_another_folder_decays_and_exports(planned, workspace, monkeypatch):
    monkeypatch.chdir(workspace.root)
    phase = "phases=[{start_ratio: 0.5, data: {max_length: 20}}]"
    _, config = planned("data.train=documents.txt", "schedule.name=linear", phase, hours=0.015)
    monkeypatch.chdir("/")
    assert run_command("train", workspace.root / "planned.yaml").status == 0
    rows = read_metrics(workspace.root / "out")
    assert 0 <= rows[-1]["tokens"] - config.train.tokens < 200
    assert rows[-1]["lr"] == pytest.approx(0.1 / len(rows))
    assert (workspace.root / "out/export/model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.timeout(180)
def test_trials_on_two_workers_leave_only_a_file_that_trains(workspace):
    mapping = yaml.safe_load((workspace.root / "run.yaml").read_text())
    overrides = [workspace.with_eval, "objective.mask_prob={from: 0.4, to: 0.2, ratio: 1}"]
    before = {path.name for path in workspace.root.iterdir()}
    out = api.plan(mapping, overrides, workers=2, hours=0.02, out=workspace.root / "planned.yaml")
    assert {path.name for path in workspace.root.iterdir()} - before <= {"cache", out.name}
    assert "on 2 workers" in out.read_text()
    assert run_command("train", out, "train.steps=3").status == 0
