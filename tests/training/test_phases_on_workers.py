"""A run with every kind of phase and ramp is the same on any number of workers."""

import pytest

from benchmarks.disturbing import outcome
from pretrain.verify.report import render_table
from support.launching import run_jobs
from support.workspace import CONTRASTIVE, DROPOUT, ELECTRA, MODERNBERT

MASK_RAMP = "objective.mask_prob={from: 0.5, to: 0.2, ratio: 0.75}"
ROPE = "phases.0.model.config={rope_parameters: {full_attention: {rope_theta: 50}}}"
MIX = "objective.mask_mix=[{mask_prob: 0.2, share: 0.8}, {mask_prob: 0.6, share: 0.2, weight: 1}]"
NEIGHBORS = ["model={neighbor_init: true, config: {attention_bias: true}}"]
VARIANTS = {
    "mlm": [*DROPOUT, MASK_RAMP, "phases.1.objective.mask_prob=0.4"],
    "rtd": [*DROPOUT, *ELECTRA, MASK_RAMP],
    "contrastive": [*DROPOUT, *CONTRASTIVE],
    "modernbert": [*MODERNBERT, MASK_RAMP, ROPE],
    "clm-then-mix": [*MODERNBERT, MIX, "objective.name=clm", "phases.0.objective.name=mlm"],
    "neighbors": [*MODERNBERT, *NEIGHBORS, "optimizer={name: muon, includes_head: true}"],
    "mix-then-clm": [*DROPOUT, MIX, "phases.1.objective.name=clm", "data.layout=packed"],
}


def options_of(workspace, variant):
    corpora = {name: f"{workspace.root}/{name}.txt" for name in ("train", "documents")}
    return [
        f"data.train={ {name: {'files': path} for name, path in corpora.items()} }",
        "data={layout: blocks, max_length: 12, weight_exponent: 0.7}",
        workspace.with_eval,
        "optimizer={name: adamw, lr: 0.01}",
        "schedule={name: wsd, decay_shape: one_minus_sqrt, final_ratio: 0.1, decay_ratio: 0.5}",
        "schedule.total_steps=8",
        "train={steps: 8, batch_size: {from: 2, to: 9, steps: 3}}",
        "execution={micro_batch_size: 2, bitwise: true, eval_every: 1}",
        "phases=[{start_step: 3, data: {max_length: 30, weight_exponent: 0.1}},"
        " {start_ratio: 0.75, train: {batch_size: 7}, optimizer: {lr: 0.003}, skip_batches: 1,"
        " execution: {micro_batch_size: 1}}]",
        *VARIANTS[variant],
        "model.config.max_position_embeddings=12",
    ]


@pytest.fixture(scope="module")
def results(shared_workspace):
    workspace = shared_workspace

    def train(variant, suffix, *more):
        options = [*options_of(workspace, variant), *more]
        return ["jobs.command", workspace.arguments("train", f"{variant}-{suffix}", *options)]

    def verify(variant, fault=None):
        options = [*options_of(workspace, variant), "execution.bitwise=false"]
        return ["faults.verify_with", fault, workspace.config_file, options]

    # The moved run changes its worker count at the end of a phase, and in the middle of one.
    for worker_count, steps_so_far in [(2, 2), (3, 5)]:
        jobs = {variant: train(variant, worker_count) for variant in VARIANTS}
        jobs |= {f"{v} moved": train(v, "moved", f"train.steps={steps_so_far}") for v in VARIANTS}
        if worker_count == 3:
            jobs |= {f"verify {variant}": verify(variant) for variant in VARIANTS}
            for fault in ("rope_of_a_phase_ignored", "rate_of_a_phase_ignored"):
                jobs[fault] = verify("modernbert", fault)
            jobs["slow disk"] = [
                "jobs.steps_saved_on_entering",
                3,
                str(workspace.root / "mlm-slow"),
            ]
            jobs["slow disk"].append(train("mlm", "slow", "train.steps=3")[1])
        results = run_jobs(worker_count, jobs, workspace.root / f"np{worker_count}")
    for variant in VARIANTS:
        for suffix in (1, "moved"):
            workspace.train(f"{variant}-{suffix}", *options_of(workspace, variant))
    return {name: ranks[-1] for name, ranks in results.items()}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("suffix", [2, 3, "moved"])
def test_the_export_and_the_log_are_the_same(shared_workspace, results, variant, suffix):
    one, other = (shared_workspace.root / f"{variant}-{each}" for each in (1, suffix))
    assert outcome(other) == outcome(one)


def test_batches_built_in_another_process_are_the_same(shared_workspace, results):
    options = [*options_of(shared_workspace, "rtd"), "execution.prefetch_processes=1"]
    out = shared_workspace.train("prefetched", *options)
    assert outcome(out) == outcome(shared_workspace.root / "rtd-1")


def test_no_worker_changes_its_model_before_the_end_of_the_phase_is_saved(results):
    assert results["slow disk"] == [2]


@pytest.mark.parametrize("variant", VARIANTS)
def test_verify_passes(results, variant):
    assert results[f"verify {variant}"]["passed"], render_table(results[f"verify {variant}"])


def test_verify_finds_faults_that_show_only_in_a_later_phase(results):
    assert not results["rope_of_a_phase_ignored"]["reference"]["passed"]
    assert not results["rate_of_a_phase_ignored"]["schedule"]["passed"]
