"""pretrain plan: its arithmetic on given measurements, and the command with real trials."""

from dataclasses import replace

import pytest
import yaml

from pretrain import api
from pretrain.cli import plan
from pretrain.config.loader import load_config
from pretrain.training import budget
from pretrain.training.costs import Costs
from pretrain.training.plan import plan_run
from support.workspace import VOCABULARY, assert_refused, read_metrics, run_command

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

    def run(*overrides, hours=0.1, costs=COSTS, rows=BLOCKS):
        def trial(arguments, placement, source):
            return costs(source.validate()) if callable(costs) else costs

        monkeypatch.setattr(plan, "_run_trial", trial)
        out = workspace.root / "planned.yaml"
        result = workspace.run("plan", *rows, *overrides, "--hours", hours, "--out", out)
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


@pytest.fixture
def planned_encoder(planned, workspace):
    """The machine gets through 1e14 tokens times parameters in a second."""
    settings = yaml.safe_load((workspace.root / "run.yaml").read_text())
    kept = {key: settings[key] for key in ("tokenizer", "data")} | {"extends": "encoder"}
    workspace.write("run.yaml", yaml.safe_dump(kept))

    def run(*overrides, seconds=100, spare_bytes=1e12):
        def costs(config):
            size = config.model.size
            return Costs(0, 0, size / 1e14, 0, 0, size, spare_bytes - 40 * size, "cpu")

        return planned(*overrides, hours=seconds / 0.95 / 3600, costs=costs, rows=[])

    return run


@pytest.mark.parametrize(
    ("parameters", "spare_bytes", "size", "reason"),
    [(30.5e6, 1e12, 30e6, "from the budget"), (30e6, 4e8, 10e6, "fits in memory")],
)
def test_the_size_is_what_the_budget_and_the_memory_allow(
    planned_encoder, monkeypatch, parameters, spare_bytes, size, reason
):
    monkeypatch.setattr(budget, "MOST_EPOCHS", 1e9)
    seconds = budget.TOKENS_PER_PARAMETER * parameters**2 / 1e14
    result, config = planned_encoder(seconds=seconds, spare_bytes=spare_bytes)
    assert config.model.size == size
    assert config.train.tokens == pytest.approx(seconds * 1e14 / size, rel=0.01)
    assert reason in result.stdout


def test_a_small_corpus_gets_the_smallest_model_that_holds_its_vocabulary(
    planned_encoder, workspace
):
    workspace.write("vocab.txt", "\n".join([*VOCABULARY, *map(str, range(30000))]))
    result, config = planned_encoder()
    assert config.model.size == 3.8e6
    assert "40 passes over the corpus" in result.stdout
    assert "data.train is too small" in result.stderr


def test_a_given_size_stays_and_the_file_needs_no_rules(planned_encoder, workspace):
    _, config = planned_encoder("model.size=2M")
    assert (config.model.size, config.scaling_rules) == (2e6, False)
    by_rules = workspace.config("model.size=2M", f"train.tokens={config.train.tokens}")
    written, derived = (
        plan_run(each).config.model_dump(exclude={"output_dir", "scaling_rules"})
        for each in (config, by_rules)
    )
    assert written == derived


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
