"""The path that a GPU takes. Most tests run on the CPU too, which is how launch/gpu-check.sh is
rehearsed. This file may import only what that script's host has."""

import json
import re
import time
import warnings

import pytest
import torch

from pretrain.distributed.group import SingleWorker
from pretrain.objectives.mlm.objective import MaskedLanguageModel
from pretrain.verify.report import render_table
from pretrain.verify.run import verify
from support.reference import relative_error
from support.transformers_steps import assert_step_is_that_of_transformers, trainer_for
from support.workspace import (
    CONTRASTIVE,
    DROPOUT,
    ELECTRA,
    MODERNBERT,
    OBJECTIVES,
    SEGMENTS,
    made_up_lines,
    read_metrics,
    read_weights,
)

COMPILE = "execution.compile=true"
CHECKPOINTING = "execution.activation_checkpointing=true"
CHUNKS = "execution.vocabulary_chunk_size=4"
BF16 = "execution.precision=bf16"
MODELS = {
    "bert": [],
    "nsp": [SEGMENTS, "objective.sentence_task=nsp"],
    "electra": ELECTRA,
    "modernbert": [*MODERNBERT, "model.config.num_hidden_layers=3"],
    "contrastive": CONTRASTIVE,
}
STOCK_STEPS = {
    "fp64": (["execution.precision=fp64", *ELECTRA, CHUNKS, CHECKPOINTING], 1e-11),
    "compiled": ([COMPILE], 1e-5),
    "tf32": (["execution.tf32=true"], 1e-2),
    "bf16": ([BF16], 5e-2),
    "bf16 on full rows": ([BF16, "data.layout=blocks"], 5e-2),
    "modernbert in bf16, compiled": ([*MODELS["modernbert"], BF16, COMPILE], 5e-2),
}


@pytest.fixture(autouse=True)
def usual_settings_afterwards():
    """A run on a GPU sets these for its whole process."""
    yield
    torch.use_deterministic_algorithms(False)
    torch.backends.cuda.matmul.allow_tf32 = False


def on(device):
    return f"execution={{device: {device}, prefetch_processes: 1}}"


def settings_of(workspace, model):
    return [workspace.data("documents.txt"), *MODELS[model]]


def long_lines(workspace, layout):
    parts = made_up_lines(2000, seed=5)
    lines = (" ".join(parts[start : start + 1 + start % 17]) for start in range(0, 2000, 5))
    path = workspace.write("long.txt", "\n".join(lines) + "\n")
    return f"data={{train: {path}, layout: {layout}, document: line, max_length: 256}}"


@pytest.mark.parametrize("case", STOCK_STEPS)
def test_the_step_is_the_stock_models(shared_workspace, device, case):
    overrides, tolerance = STOCK_STEPS[case]
    assert_step_is_that_of_transformers(
        trainer_for(shared_workspace, on(device), *overrides), tolerance
    )


@pytest.mark.parametrize("model", ["bert", "contrastive"])
def test_compiling_and_repeating_a_pass_draw_the_same_dropout(shared_workspace, device, model):
    """The contrastive step encodes twice, and checkpointing computes each layer twice."""
    gradients = []
    for overrides in ([], [COMPILE], [COMPILE, CHECKPOINTING]):
        settings = [on(device), *settings_of(shared_workspace, model), *DROPOUT, *overrides]
        trainer = trainer_for(shared_workspace, *settings)
        trainer.compute_step(1)
        gradients.append(trainer.update.gradients.flat.clone())
    for compiled in gradients[1:]:
        assert (compiled - gradients[0]).norm() < 1e-4 * gradients[0].norm()


@pytest.mark.parametrize(
    "optimizer", ["{name: adamw}", "{name: adamw, bias_correction: false}", "{name: lamb}"]
)
def test_a_resumed_run_ends_on_the_bits_of_an_unbroken_one(workspace, device, optimizer):
    settings = [on(device), *ELECTRA, *DROPOUT, workspace.with_eval, f"optimizer={optimizer}"]
    settings.append("execution={precision: bf16, bitwise: true, checkpoint_every: 1}")
    workspace.train("resumed", *settings)
    outputs = [workspace.train(name, *settings, "train.steps=4") for name in ("resumed", "whole")]
    assert relative_error(*(read_weights(out / "export") for out in outputs)) == 0
    state = json.loads((outputs[0] / "checkpoints/step-00000004/state.json").read_text())
    assert state["bits_depend_on"]["execution.precision"] == "bf16"


@pytest.mark.gpu
@pytest.mark.parametrize("bitwise", [False, True])
@pytest.mark.parametrize("model", ["bert", "electra", "modernbert"])
@pytest.mark.parametrize("layout", ["lines", "packed"])
def test_long_sequences_of_any_lengths_get_flash_attention(workspace, layout, model, bitwise):
    """cuDNN would plan again for each batch, and its backward pass is not deterministic."""
    settings = [on("cuda"), BF16, long_lines(workspace, layout), *DROPOUT, *MODELS[model]]
    trainer = trainer_for(workspace, *settings, f"execution.bitwise={bitwise}")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trainer.compute_step(1)
    names = {event.name for event in profile.events() if re.match("aten::.*attention", event.name)}
    assert names == {"aten::_flash_attention_forward", "aten::_flash_attention_backward"}
    first = trainer.update.gradients.flat.clone()
    trainer.compute_step(1)
    assert torch.equal(trainer.update.gradients.flat, first) or not bitwise


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["bert", "modernbert"])
def test_compiled_kernels_of_full_size_give_the_uncompiled_gradient(workspace, model):
    """Only at such a size does the compiler fuse a norm's two kinds of sums."""
    wide = "model.config={hidden_size: 768, num_attention_heads: 12, initializer_range: 0.02}"
    settings = [on("cuda"), long_lines(workspace, "packed"), *MODELS[model], wide]
    settings += ["train.batch_size=36", "execution.micro_batch_size=36"]
    gradients = []
    for overrides in ([], [COMPILE], [COMPILE, BF16]):
        trainer = trainer_for(workspace, *settings, *overrides)
        assert trainer.compute_step(1).token_count > 8192
        gradients.append({n: p.grad.clone() for n, p in trainer.objective.named_parameters()})
    for compiled, tolerance in zip(gradients[1:], (1e-4, 5e-2), strict=True):
        for name, expected in gradients[0].items():
            if "key.bias" not in name:  # Its gradient is zero, up to rounding.
                assert (compiled[name] - expected).norm() < tolerance * expected.norm(), name


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
def test_each_objective_trains_resumes_evaluates_and_verifies_by_default(workspace, model):
    defaults = "execution={device: auto, precision: auto, micro_batch_size: auto}"
    settings = [defaults, *DROPOUT, *settings_of(workspace, model), "data.eval_max_examples=8"]
    workspace.train("out", *settings)
    last = read_metrics(workspace.train("out", *settings, "train.steps=3"))[-1]
    evaluated = json.loads(workspace.run("evaluate", *settings).stdout)
    assert (last["step"], evaluated["eval/loss"]) == (3, pytest.approx(last["eval/loss"]))
    result = verify(workspace.config(*settings), SingleWorker(), step_count=1)
    assert (result["passed"], result["precision"]) == (True, "bf16"), render_table(result)


def test_a_dry_run_reports_times_memory_and_a_size(workspace, device):
    flags = ["--dry-run", "--json", "--simulate-workers", 512]
    result = workspace.run("train", on(device), *ELECTRA, "train.batch_size=4096", *flags)
    figures = json.loads(result.stdout)
    assert (
        min(figures[name] for name in ("host_seconds", "device_seconds", "peak_memory_bytes")) > 0
    )
    assert (figures["device"], figures["suggested_micro_batch_size"]) == (device, 4096 // 512)


@pytest.mark.gpu
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.03), ("fp16", 0.03)]
)
def test_gpu_step_matches_the_cpu(workspace, objective, precision, tolerance):
    options = [*OBJECTIVES[objective], workspace.with_eval, "optimizer.name=adamw"]
    on_cpu = read_metrics(workspace.train("cpu", *options))[1]
    gpu = f"execution={{device: cuda, precision: {precision}}}"
    on_gpu = read_metrics(workspace.train("gpu", *options, gpu))[1]
    for name in ("loss", "grad_norm"):
        assert on_gpu[name] == pytest.approx(on_cpu[name], rel=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["adamw", "lamb"])
def test_optimizers_without_bias_correction_match_the_cpu(workspace, optimizer):
    options = [
        f"optimizer={{name: {optimizer}, bias_correction: false}}",
        "execution.precision=fp64",
    ]
    outputs = [workspace.train(device, *options, on(device)) for device in ("cuda", "cpu")]
    assert relative_error(*(read_weights(out / "export") for out in outputs)) < 1e-7


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [COMPILE, "execution.bitwise=true", "optimizer.name=lamb"])
@pytest.mark.parametrize("model", MODELS)
def test_the_host_waits_for_the_gpu_once_in_a_step(shared_workspace, model, mode):
    settings = [on("cuda"), BF16, *DROPOUT, *settings_of(shared_workspace, model), mode]
    trainer = trainer_for(shared_workspace, *settings)
    trainer.take_step()
    trainer.compute_step(2)  # Whatever this step's shapes need is compiled now.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            trainer.take_step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [
        f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)
    ]
    assert len(waits) == 1, waits


@pytest.mark.gpu
def test_a_run_with_a_slow_host_is_told_what_to_change(workspace, monkeypatch):
    forward = MaskedLanguageModel.forward
    monkeypatch.setattr(MaskedLanguageModel, "forward", lambda *a: time.sleep(0.02) or forward(*a))
    result = workspace.run("train", on("cuda"), "train.steps=30")
    assert "The GPU waits" in result.stderr
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.gpu
def test_a_dry_run_that_does_not_fit_names_a_smaller_size(workspace):
    large = ["model.config={hidden_size: 1024, intermediate_size: 4096, vocab_size: 250000}"]
    large += [on("cuda"), "data={layout: blocks, max_length: 256}", "train.batch_size=4096"]
    # Other tests share the card, so this one is limited to a tenth of it.
    torch.cuda.set_per_process_memory_fraction(0.1)
    try:
        result = workspace.run("train", *large, "execution.micro_batch_size=4096", "--dry-run")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.empty_cache()
    assert "Lower execution.micro_batch_size from 4096 to " in result.stderr
