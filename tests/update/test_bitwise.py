"""Bitwise mode gives the same export on any number of workers."""

import hashlib
import json

import pytest
import torch

from pretrain.config.loader import load_config
from pretrain.distributed.group import SingleWorker
from pretrain.training import hardware
from support.launching import run_jobs
from support.reference import relative_error
from support.workspace import DROPOUT, ELECTRA, OBJECTIVES, read_metrics, read_weights

BITWISE = [
    *DROPOUT,
    "optimizer={name: adamw, lr: 0.01}",
    "train.steps=6",
    "execution={bitwise: true, threads: auto, micro_batch_size: 2}",
]
VARIANTS = {
    **OBJECTIVES,
    "bf16": [*ELECTRA, "execution.precision=bf16"],
    "fp16": [*ELECTRA, "execution.precision=fp16"],
    "local, with idle workers": ["train={loss_normalization: local, batch_size: 3}"],
    "beyond the fixed point's range": [*ELECTRA, "objective.rtd_weight=1e12"],
}


def folder_name(variant, suffix):
    return f"{list(VARIANTS).index(variant)}-{suffix}"


def file_digests(output_dir):
    paths = sorted((output_dir / "export").rglob("model.safetensors"))
    return [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]


@pytest.fixture(scope="module")
def printed(shared_workspace):
    workspace, results = shared_workspace, {}

    def job(variant, suffix, *more):
        options = [*BITWISE, *VARIANTS[variant], *more]
        return [
            "jobs.command",
            workspace.arguments("train", folder_name(variant, suffix), *options),
        ]

    for worker_count, steps_so_far in [(2, 2), (4, 3), (3, 5)]:
        jobs = {variant: job(variant, worker_count) for variant in VARIANTS}
        jobs |= {f"{v} moved": job(v, "moved", f"train.steps={steps_so_far}") for v in VARIANTS}
        jobs["floats"] = job("rtd", f"floats{worker_count}", "execution.bitwise=false")
        results[worker_count] = run_jobs(worker_count, jobs, workspace.root / f"np{worker_count}")
    for variant, options in VARIANTS.items():
        for suffix in (1, "moved"):
            workspace.train(folder_name(variant, suffix), *BITWISE, *options)
    return results


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("suffix", [2, 3, 4, "moved"])
def test_export_has_one_sha256_on_any_worker_count(shared_workspace, printed, variant, suffix):
    one, other = (shared_workspace.root / folder_name(variant, each) for each in (1, suffix))
    assert file_digests(other) == file_digests(one) != []
    assert read_metrics(other) == read_metrics(one)
    assert all(row["grad_norm"] for row in read_metrics(one))


def test_compiled_layers_give_one_sha256_too(workspace):
    """Each worker begins with a micro-batch of another size, and the compiler must not mind."""
    settings = [*BITWISE, "execution={compile: true, precision: bf16}"]
    alone = workspace.train("alone", *settings)
    job = ["jobs.command", workspace.arguments("train", "three", *settings)]
    run_jobs(3, {"train": job}, workspace.root / "jobs")
    assert file_digests(workspace.root / "three") == file_digests(alone) != []


def test_without_bitwise_mode_results_differ_only_by_rounding(shared_workspace, printed):
    two, three, exact = (
        shared_workspace.root / folder_name("rtd", suffix) for suffix in ("floats2", "floats3", 1)
    )
    assert file_digests(two) != file_digests(three)
    assert relative_error(read_weights(two / "export"), read_weights(exact / "export")) < 1e-5


@pytest.mark.parametrize(("job", "suffix"), [("rtd", 3), ("floats", "floats3")])
def test_every_run_prints_the_sha256_of_its_export(shared_workspace, printed, job, suffix):
    for digest in file_digests(shared_workspace.root / folder_name("rtd", suffix)):
        assert digest in printed[3][job][0].stdout


def test_resume_on_another_worker_count_gives_no_warning_about_bits(printed):
    assert "Resuming" in printed[3]["rtd moved"][0].stdout
    assert "bits" not in printed[3]["rtd moved"][0].stderr


@pytest.mark.parametrize(("bitwise", "expected"), [("true", [1, 1, 1]), ("false", [12, 6, 4])])
def test_bitwise_thread_count_does_not_depend_on_the_worker_count(monkeypatch, bitwise, expected):
    monkeypatch.setattr(hardware, "usable_core_count", lambda: 12)
    monkeypatch.setattr(torch, "set_num_threads", (threads := []).append)
    execution = load_config(
        "quickstart", [f"execution={{bitwise: {bitwise}, device: cpu}}"]
    ).execution
    group = SingleWorker()
    for group.local_size in (1, 2, 3):
        hardware.claim_hardware(execution, group)
    assert threads == expected


def test_resume_warns_about_changes_that_affect_rounding(workspace, monkeypatch):
    out = workspace.train("out", *BITWISE)
    state = json.loads((out / "checkpoints/step-00000006/state.json").read_text())
    assert state["bits_depend_on"]["torch"] == torch.__version__
    real_version = hardware.version
    monkeypatch.setattr(hardware, "version", lambda p: "9" if p == "torch" else real_version(p))
    result = workspace.run("train", *BITWISE, "train.steps=7", "execution.threads=2")
    assert result.status == 0
    assert f"execution.threads from 1 to 2; torch from {torch.__version__} to 9." in result.stderr


def test_divergence_ends_the_run_as_in_the_float_path(workspace):
    options = ["optimizer.lr=1e38", "train={steps: 50, max_grad_norm: null}"]
    floats = workspace.run("train", *options, name="floats")
    integers = workspace.run("train", *options, "execution.bitwise=true", name="integers")
    assert (integers.status, integers.stderr) == (
        1,
        floats.stderr.replace("/floats/", "/integers/"),
    )


@pytest.mark.parametrize("variant", ["mlm", "rtd", "contrastive"])
def test_objectives_run_under_the_deterministic_mode_used_on_gpus(workspace, variant):
    torch.use_deterministic_algorithms(True)
    try:
        options = OBJECTIVES.get(variant, ["objective.name=contrastive"])
        assert (
            len(read_metrics(workspace.train("out", *BITWISE, *options, workspace.with_eval))) == 7
        )
    finally:
        torch.use_deterministic_algorithms(False)
