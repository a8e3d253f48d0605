"""`verify` against wrong optimizers, schedules and buffers, under a warm-up that hides them."""

import pytest

from pretrain.verify.report import render_table
from support.launching import run_jobs
from support.workspace import DROPOUT, ELECTRA

pytestmark = pytest.mark.slow

LONG_WARM_UP = [
    "optimizer={name: adamw, lr: 1e-4}",
    "schedule={name: linear, warmup_steps: 10000}",
    "train={steps: 1000000, batch_size: 6}",
    "execution.micro_batch_size=2",
]
LAMB = ["optimizer.name=lamb", "objective.embeddings=disentangled"]
MUON = ["optimizer={name: muon, adamw_lr_ratio: 0.5}"]
STABLE_ADAMW = ["optimizer={name: stable_adamw, betas: [0.9, 0.98]}"]
EMA = ["optimizer.averaging.ema_decay=0.999"]
MEAN = ["optimizer.averaging={last: 10, every: 500}"]
LONGER_ROWS = [
    "model.config.max_position_embeddings=16",
    "data.max_length=16",
    "phases=[{start_ratio: 0.9, data: {max_length: 48}}]",
]
SOUND = {
    "muon": [*MUON, *EMA, "objective.embeddings=disentangled", *LONGER_ROWS],
    "muon in fp64": [*MUON, *MEAN, "execution.precision=fp64", "schedule.warmup_steps=0"],
    "muon in bf16": [*MUON, *EMA, "execution.precision=bf16"],
    "muon in fp16": [*MUON, "execution.precision=fp16"],
    "stable_adamw": [*STABLE_ADAMW, *MEAN],
    "lamb": LAMB,
    "lamb in fp64": [*LAMB, "optimizer.bias_correction=false", "execution.precision=fp64"],
    "wsd": ["schedule={name: wsd, warmup_ratio: 0.07, decay_ratio: 0.2}", "train.steps=100"],
    "cosine": ["schedule={name: cosine, warmup_steps: 2}", "train.epochs=2.5"],
    "sgd": ["optimizer={name: sgd, momentum: 0.9, weight_decay: 0.1}"],
    "nothing to see": ["optimizer={lr: 0, weight_decay: 1e-7}"],
}
WRONG_OPTIMIZERS = {
    "lamb_at_three_times_the_rate": LAMB,
    "lamb_at_rate_zero": LAMB,
    "lamb_without_its_least_norm": LAMB,
    "one_bias_decays": [],
    "embeddings_do_not_decay": [],
    "default_epsilon": [],
    "wrong_second_beta": [],
    "muon_iterates_in_bf16": MUON,
    "muon_iterates_four_times": MUON,
    "muon_without_nesterov": MUON,
    "muon_takes_a_head": MUON,
    "muon_matrix_without_an_owner": MUON,
    "stable_adamw_never_clips": STABLE_ADAMW,
}
WRONG_AVERAGES = {
    "average_with_another_decay": EMA,
    "average_differs_on_one_worker": EMA,
    "average_before_the_optimizer": EMA,
    "training_goes_on_from_the_average": EMA,
    "mean_of_one_step_too_many": MEAN,
    "mean_of_every_step": MEAN,
    "average_is_not_exported": MEAN,
}
WRONG_SCHEDULES = ["cosine_in_place_of_linear", "schedule_one_step_ahead"]


@pytest.fixture(scope="module")
def results(shared_workspace):
    def job(fault, *overrides):
        config_file = shared_workspace.config_file
        return ["faults.verify_with", fault, config_file, [*LONG_WARM_UP, *overrides]]

    def own(name):
        return f"objective.name=support.custom_objectives:{name}"

    jobs = {name: job(None, *ELECTRA, *overrides) for name, overrides in SOUND.items()}
    jobs |= {fault: job(fault, *ELECTRA, *more) for fault, more in WRONG_OPTIMIZERS.items()}
    jobs |= {fault: job(fault, *more) for fault, more in WRONG_AVERAGES.items()}
    jobs |= {fault: job(fault) for fault in [*WRONG_SCHEDULES, "buffer_differs"]}
    jobs |= {name: job(None, own(name)) for name in ("HasBatchNorm", "CountsItsPasses")}
    jobs["constants"] = job(None, own("HasUnusualConstants"))
    pairs = shared_workspace.data("pairs.jsonl")
    jobs["dropout"] = job(None, own("DropsOutInItsLoss"), pairs, *DROPOUT)
    arguments = shared_workspace.arguments("train", "out", own("HasBatchNorm"))
    jobs["train"] = ["troubles.train_with", "none", arguments]
    return {n: ranks[0] for n, ranks in run_jobs(3, jobs, shared_workspace.root / "jobs").items()}


def failed(comparison):
    return {check["quantity"]: check for check in comparison["checks"] if not check["passed"]}


@pytest.mark.parametrize("name", [*SOUND, "dropout", "constants"])
def test_a_sound_run_passes(results, name):
    assert results[name]["passed"], render_table(results[name])


@pytest.mark.parametrize("fault", WRONG_OPTIMIZERS)
def test_a_wrong_optimizer_fails_the_weights_row_alone(results, fault):
    result = results[fault]
    assert not result["passed"]
    assert list(failed(result["reference"])) == ["weights"]
    assert result["schedule"]["passed"]


@pytest.mark.parametrize("fault", WRONG_AVERAGES)
def test_a_wrong_average_fails_its_own_row_alone(results, fault):
    assert not results[fault]["passed"]
    assert list(failed(results[fault]["reference"])) == ["average"]
    assert "averaged weights against the reference, step" in render_table(results[fault])


def test_only_a_run_with_an_average_has_that_row(results):
    assert "averaged weights" in render_table(results["muon"])
    assert "averaged weights" not in render_table(results["lamb"])


def test_the_tensor_in_the_wrong_weight_decay_group_is_named(results):
    check = failed(results["one_bias_decays"]["reference"])["weights"]
    assert check["worst_tensor"] == "generator.generator_predictions.dense.bias"


@pytest.mark.parametrize("fault", WRONG_SCHEDULES)
def test_a_wrong_schedule_fails_the_learning_rate_row(results, fault):
    result = results[fault]
    assert not result["passed"]
    assert not result["schedule"]["passed"]
    assert "learning rate against the reference, step" in render_table(result)


@pytest.mark.parametrize(
    ("name", "buffer"), [("buffer_differs", "offset"), ("HasBatchNorm", "normalize.running_mean")]
)
def test_a_buffer_that_differs_between_workers_is_named(results, name, buffer):
    assert not results[name]["passed"]
    assert buffer in results[name]["one_worker"]["unequal_buffers"]
    assert buffer in render_table(results[name])


def test_a_buffer_that_differs_only_from_that_of_one_worker_is_caught(results):
    comparison = results["CountsItsPasses"]["one_worker"]
    assert comparison["replicas_identical"]
    assert failed(comparison)["buffers"]["worst_tensor"] == "passes"


def test_training_refuses_buffers_that_differ(results):
    assert results["train"].status == 2
    assert "differ in the buffers normalize.running_mean" in results["train"].stderr


def test_rows_that_prove_nothing_say_so(results):
    assert sum("proves nothing" in note for note in results["nothing to see"]["notes"]) == 2
    assert "proves nothing" not in render_table(results["lamb"])
