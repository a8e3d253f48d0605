import json
import os

import pytest

from pretrain.verify.report import render_table
from support.launching import BIN, run_jobs, run_process
from support.workspace import DROPOUT, ELECTRA, OBJECTIVES, assert_refused

# The limit never fires and the first rate is zero, which must hide nothing.
BASE = [
    *DROPOUT,
    "optimizer={name: adamw, lr: 0.001}",
    "schedule.warmup_steps=5",
    "train={batch_size: 12, max_grad_norm: 1e6}",
    "execution.micro_batch_size=2",
]
SOUND = {
    "fp32": [],
    "fp64": ["execution.precision=fp64"],
    "bf16": ["execution.precision=bf16"],
    "fp16": ["execution.precision=fp16"],
    "sgd": ["optimizer={name: sgd, lr: 1, momentum: 0.9}", "schedule.warmup_steps=0"],
    "no clip": ["train.max_grad_norm=null"],
    "idle workers": ["train.batch_size=2"],
    "no masked token": ["objective.mask_prob=0"],
    "bitwise": ["execution.bitwise=true"],
    "bitwise fp64": ["execution={bitwise: true, precision: fp64}"],
}
# Each fault, the checks that must fail, those that must not, and what the table must say.
FAULTS = {
    "average_instead_of_sum": (["gradient", "grad_norm"], ["loss"], "0.3333 = 1/k"),
    "limit_not_scaled": (["update"], ["gradient", "grad_norm"], "0.3333 = 1/k"),
    "clip_before_reduction": (["gradient", "update"], ["loss"], "worst tensor"),
    "clip_per_tensor": (["update"], ["gradient", "grad_norm"], "worst tensor"),
    "reduced_twice": (["gradient", "grad_norm"], ["loss"], "factor of 3 = k"),
    "one_count_for_both_terms": (["loss/mlm", "gradient"], ["loss/rtd"], "word_embeddings.weight"),
    "divided_again_by_accumulation": (["gradient"], ["loss"], "0.5 = 1/accumulation steps"),
    "tied_weights_counted_twice": (["grad_norm", "update"], ["gradient"], "grad_norm against"),
    "rate_scaled_by_worker_count": (["weights"], ["gradient", "update"], "weights against"),
    "logged_mean_of_means": (["loss", "loss/mlm"], ["gradient", "update"], "is right"),
}
DEFAULTS = "execution={precision: auto, micro_batch_size: auto}"
SENSITIVE = "model.config.initializer_range=4"
OTHERS = {
    "sensitive": [None, SENSITIVE],
    "sensitive average": ["average_instead_of_sum", SENSITIVE, "execution.precision=bf16"],
    "dropout": ["dropout_seeded_by_rank"],
    "drift": ["replica_drifts"],
    "not bitwise": ["floats_summed_in_bitwise_mode", "execution.bitwise=true"],
    "local": [None, "train.loss_normalization=local"],
    "bf16 average": ["average_instead_of_sum", "execution.precision=bf16"],
    "diverged": [None, "optimizer={name: sgd, lr: 1e38}", "schedule.warmup_steps=0"],
}


@pytest.fixture(scope="module")
def results(shared_workspace):
    def job(fault, *overrides):
        return ["faults.verify_with", fault, shared_workspace.config_file, [*BASE, *overrides]]

    jobs = {
        f"{objective} {name}": job(None, *OBJECTIVES[objective], *overrides)
        for objective in OBJECTIVES
        for name, overrides in SOUND.items()
    }
    jobs |= {fault: job(fault, *ELECTRA) for fault in FAULTS}
    # Rows of one length, so that every worker accumulates over as many micro-batches.
    jobs["divided_again_by_accumulation"][-1] += ["data={layout: blocks, max_length: 8}"]
    jobs |= {name: job(fault, *ELECTRA, *more) for name, (fault, *more) in OTHERS.items()}
    for fault in (None, *FAULTS, "dropout_seeded_by_rank", "replica_drifts"):
        arguments = job(fault, *ELECTRA, DEFAULTS)[1:]
        jobs[f"{fault} by default"] = ["faults.verify_on_a_cpu_with_bf16", *arguments]
    by_rank = run_jobs(3, jobs, shared_workspace.root / "jobs")
    assert all(ranks == ranks[:1] * 3 for ranks in by_rank.values())
    return {name: ranks[0] for name, ranks in by_rank.items()}


def failed(comparison):
    return {check["quantity"] for check in comparison["checks"] if not check["passed"]}


@pytest.mark.parametrize("name", SOUND)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_sound_trainer_passes(results, objective, name):
    result = results[f"{objective} {name}"]
    assert result["passed"], render_table(result)
    terms = ["loss/mlm", "loss/rtd"] if objective == "rtd" else ["loss/mlm"]
    for comparison in (result["reference"], result["one_worker"]):
        quantities = [check["quantity"] for check in comparison["checks"]]
        assert quantities == ["loss", *terms, "grad_norm", "gradient", "update", "weights"]


def test_tolerances_follow_the_precision(results):
    def tolerance(name, comparison="reference"):
        return results[f"rtd {name}"][comparison]["checks"][0]["tolerance"]

    assert (tolerance("fp64"), tolerance("fp32")) == (1e-10, 1e-5)
    assert tolerance("fp32") < tolerance("fp16") < tolerance("bf16")
    assert {check["tolerance"] for check in results["rtd bitwise"]["one_worker"]["checks"]} == {0}


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_fault_is_caught_and_described(results, fault):
    result, (must_fail, must_pass, words) = results[fault], FAULTS[fault]
    assert not result["passed"]
    assert failed(result["reference"]) >= set(must_fail)
    assert not failed(result["reference"]) & set(must_pass)
    assert words in render_table(result)


def test_the_defaults_hide_no_fault(results):
    by_default = {name: result for name, result in results.items() if "by default" in name}
    passed = {name: result["precision"] for name, result in by_default.items() if result["passed"]}
    assert (len(by_default), passed) == (len(FAULTS) + 3, {"None by default": "bf16"})


def test_no_factor_is_claimed_where_there_is_none(results):
    assert "clean factor" not in render_table(results["clip_per_tensor"])


def test_fault_shows_through_bf16_rounding(results):
    assert "= 1/k" in render_table(results["bf16 average"])


def test_weights_that_round_badly_raise_no_false_alarm_and_hide_no_factor(results):
    gradient = results["sensitive"]["reference"]["checks"][-3]
    assert 1e-5 < gradient["error"] < gradient["tolerance"] < 0.01
    assert results["sensitive"]["passed"]
    assert "gradient" in failed(results["sensitive average"]["one_worker"])


def test_dropout_seeded_by_rank_is_caught_by_the_one_worker_run(results):
    assert results["dropout"]["reference"]["passed"]
    assert failed(results["dropout"]["one_worker"]) >= {"loss", "gradient"}


def test_replica_that_drifts_by_one_entry_is_caught(results):
    assert not results["drift"]["passed"]
    assert not results["drift"]["reference"]["replicas_identical"]
    assert "replicas identical  NO" in render_table(results["drift"])


def test_bitwise_mode_may_not_differ_by_rounding(results):
    assert "update" in failed(results["not bitwise"]["one_worker"])


def test_step_that_is_not_finite_does_not_pass(results):
    assert not results["diverged"]["passed"]
    assert "not finite" in render_table(results["diverged"])


def test_local_normalization_fails_and_says_by_how_much(results):
    result = results["local"]
    assert (result["reference"]["passed"], result["one_worker"]["passed"]) == (False, True)
    errors = {check["quantity"]: check["error"] for check in result["reference"]["checks"]}
    assert errors["gradient"] > 0.01
    assert f"{100 * errors['gradient']:.2g}% in the gradient" in render_table(result)


def test_command_prints_json_for_each_count_and_leaves_the_output_folder_alone(workspace):
    out = workspace.train("out")
    before = {path: path.stat().st_mtime_ns for path in [out, *out.rglob("*")]}
    command = [BIN / "pretrain", "verify", workspace.config_file, "-np", "2,3", "--json", *ELECTRA]
    result = run_process([*command, "--steps", "1", "-H", "localhost:4"])
    assert result.status == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["passed"]
    assert [(each["workers"], each["steps"]) for each in report["results"]] == [(2, 1), (3, 1)]
    assert {path: path.stat().st_mtime_ns for path in [out, *out.rglob("*")]} == before


def test_command_exits_1_when_horovod_itself_averages(workspace):
    """The fault is planted before the product is imported, in the workers' real Horovod."""
    workspace.write(
        "site/sitecustomize.py",
        "import os\n"
        "if 'HOROVOD_RANK' in os.environ:\n"
        "    import horovod.torch as hvd\n"
        "    real = hvd.allreduce_async_\n"
        "    hvd.allreduce_async_ = lambda tensor, name, op: real(\n"
        "        tensor, name=name, op=hvd.Average if name == 'gradient' else op)\n",
    )
    environment = {**os.environ, "PYTHONPATH": str(workspace.root / "site")}
    command = [BIN / "pretrain", "verify", workspace.config_file, "-np", "2"]
    result = run_process(command, env=environment)
    assert result.status == 1
    for words in ("2 workers: MISMATCH", "0.5 = 1/k", "worst tensor model.", "FAILED on 2"):
        assert words in result.stdout
    assert "Traceback" not in result.stderr
    assert not (workspace.root / "out").exists()


@pytest.mark.parametrize("flags", [["-np", "2,x"], ["-np", "2,"], ["--steps", "0"]])
def test_bad_flags_are_refused(workspace, flags):
    assert_refused(workspace.run("verify", *flags), "a whole number from 1 up")
