"""Each fast path gives the loss and the gradients of transformers."""

import json
import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from pretrain.models import head, linear
from pretrain.models.dropout import dropout
from pretrain.training.hardware import gpu_peak_flops
from pretrain.training.plan import plan_run
from support.transformers_steps import assert_step_is_that_of_transformers, gradient_of, trainer_for
from support.workspace import DROPOUT, ELECTRA, MODERNBERT, SEGMENTS

FP64 = "execution.precision=fp64"
CHUNKS = "execution.vocabulary_chunk_size=3"
CHECKPOINTING = "execution.activation_checkpointing=true"
CASES = {
    "bert": [],
    "full rows": ["data.layout=blocks"],
    "one layer": ["model.config.num_hidden_layers=1"],
    "roberta": ["model.architecture=roberta"],
    "electra as a masked LM": ["model.architecture=electra", "model.config.embedding_size=8"],
    "rtd": ELECTRA,
    "sentence order": [SEGMENTS, "objective.sentence_task=sop"],
    "chunks": [CHUNKS],
    "rtd in chunks": [*ELECTRA, CHUNKS, "objective={temperature: 2, disallow_correct: true}"],
    "checkpointing": [*ELECTRA, CHECKPOINTING],
}


@pytest.mark.parametrize("case", CASES)
def test_the_step_matches_transformers(shared_workspace, case):
    assert_step_is_that_of_transformers(trainer_for(shared_workspace, FP64, *CASES[case]), 1e-11)


def test_modernbert_in_chunks_with_checkpointing(shared_workspace):
    trainer = trainer_for(shared_workspace, FP64, *MODERNBERT, CHUNKS, CHECKPOINTING)
    assert_step_is_that_of_transformers(trainer, 1e-6)  # transformers rotates in float32.


@pytest.mark.parametrize("library", ["onednn", "mkl"])
def test_our_linear_layers_on_any_processor(shared_workspace, monkeypatch, library):
    monkeypatch.setattr(linear, "onednn_is_faster", lambda: library == "onednn")
    monkeypatch.setattr(linear, "MIN_MULTIPLICATIONS", 1)
    trainer = trainer_for(shared_workspace, *ELECTRA)
    with torch.profiler.profile() as profile:
        trainer.compute_step(1)
    assert "aten::addmm" not in {event.key for event in profile.key_averages()}
    assert_step_is_that_of_transformers(trainer, 1e-5)


@pytest.mark.parametrize("model", [[], MODERNBERT], ids=["bert", "modernbert"])
def test_our_attention_in_a_whole_model(shared_workspace, model):
    """The dropout rate is too small to drop anything, but it selects the kernel with dropout."""
    key = "attention_dropout" if model else "attention_probs_dropout_prob"
    trainer = trainer_for(shared_workspace, FP64, *model, f"model.config.{key}=1e-14")
    assert_step_is_that_of_transformers(trainer, 1e-6 if model else 1e-11)


@pytest.mark.parametrize("model", [[], MODERNBERT], ids=["bert", "modernbert"])
def test_our_attention_in_bf16(shared_workspace, model):
    key = "attention_dropout" if model else "attention_probs_dropout_prob"
    settings = ["execution.precision=bf16", f"model.config.{key}=1e-14"]
    assert_step_is_that_of_transformers(trainer_for(shared_workspace, *model, *settings), 5e-2)


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.5, 0.999, 1.0])
def test_dropout_has_its_rate_keeps_the_mean_and_draws_a_new_mask(rate):
    torch.manual_seed(0)
    count, values = 1001 * 1001, torch.ones(1001, 1001, requires_grad=True)
    first, second = dropout(values, rate), dropout(values, rate)
    for dropped, expected in [
        (first == 0, rate),
        ((first == 0) & (second == 0), rate**2),
        ((first == 0) & (first.roll(1) == 0), rate**2),
    ]:
        error = abs(dropped.double().mean().item() - expected)
        assert error <= 6 * math.sqrt(expected * (1 - expected) / count)
    if rate < 1:
        assert abs(first.mean().item() - 1) <= 5 * math.sqrt(rate / (1 - rate) / count)
    assert torch.equal(torch.autograd.grad(first.sum(), values)[0], first)


def test_checkpointing_replays_dropout_and_saves_fewer_activations(shared_workspace):
    gradients, held = [], []
    for overrides in ([], [CHECKPOINTING, CHUNKS]):
        trainer, sizes = trainer_for(shared_workspace, FP64, *ELECTRA, *DROPOUT, *overrides), []
        note = lambda tensor, sizes=sizes: sizes.append(tensor.nbytes) or tensor  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            trainer.compute_step(1)
        gradients.append(gradient_of(trainer.objective))
        held.append(sum(sizes))
    torch.testing.assert_close(*gradients, rtol=1e-10, atol=1e-13)
    assert held[1] < held[0] / 2


def test_cross_entropy_of_a_target_whose_probability_underflows():
    logits = torch.tensor([[0.0, 500.0, -500.0], [1.0, 2.0, 3.0], [4.0, 0, 0]], requires_grad=True)
    targets, decoder = torch.tensor([2, 0, -100]), torch.nn.Linear(3, 3)
    decoder.weight.data = torch.eye(3)
    losses = (
        head.CpuCrossEntropy.apply(logits, decoder.weight, decoder.bias, targets, lambda _: None),
        head.cross_entropy(head.padded_logits(logits, *decoder.parameters()), targets),
        F.cross_entropy(decoder(logits), targets, reduction="sum"),
    )
    *ours, expected = (
        [loss, *torch.autograd.grad(3 * loss, [logits, *decoder.parameters()])] for loss in losses
    )
    for actual in ours:
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("library", ["onednn", "mkl"])
def test_linear_layers_and_the_loss_have_a_second_derivative(monkeypatch, library):
    monkeypatch.setattr(linear, "onednn_is_faster", lambda: library == "onednn")
    monkeypatch.setattr(linear, "MIN_MULTIPLICATIONS", 1)
    torch.manual_seed(0)
    dense, decoder = torch.nn.Linear(4, 4), torch.nn.Linear(4, 7)
    rows, targets = torch.randn(3, 4), torch.tensor([6, -100, 0])
    parameters = [*dense.parameters(), *decoder.parameters()]
    features = linear.linear(rows, *dense.parameters())
    results = []
    for loss in (
        head.CpuCrossEntropy.apply(features, *decoder.parameters(), targets, lambda _: None),
        F.cross_entropy(decoder(dense(rows)), targets, reduction="sum"),
    ):
        gradients = torch.autograd.grad(loss, parameters, create_graph=True)
        results.append(torch.autograd.grad(sum(g.square().sum() for g in gradients), parameters))
    torch.testing.assert_close(*results)


def test_a_prefetched_step_is_the_one_built_on_demand(shared_workspace):
    def contents(trainer, step):
        return [
            m.batch.inputs["input_ids"].tolist()
            for m in trainer.batches.for_step(step).micro_batches
        ]

    trainer = trainer_for(shared_workspace)
    for step in (1, 2, 2, 7, 8):
        assert contents(trainer, step) == contents(trainer_for(shared_workspace), step)


@pytest.mark.parametrize("objective", [[], ELECTRA], ids=["mlm", "rtd"])
def test_flops_are_those_that_torch_counts(shared_workspace, objective):
    full_rows = ["data={layout: blocks, max_length: 40}", "objective.mask_prob=1"]
    plan = plan_run(shared_workspace.config(*objective, *full_rows))
    reference, input_ids = plan.inputs.build_objective(), torch.ones(3, 40, dtype=torch.int64)
    with FlopCounterMode(display=False) as counter:
        for network in reference.networks().values():
            network.set_attn_implementation("eager")
            network(input_ids).logits.sum().backward()
    assert reference.count_training_flops(input_ids.sum(dim=1).numpy()) == counter.get_total_flops()


def test_utilization_follows_the_peak_and_a_trace_is_written(workspace):
    settings = "execution={peak_tflops: 1e-6, profile: true}"
    output = workspace.train("out", "train.steps=7", "data.layout=blocks", settings)
    row = json.loads((output / "metrics.jsonl").read_text().splitlines()[-1])
    layers = 2 * (4 * 16 * 16 + 2 * 16 * 24 + 2 * 48 * 16)
    per_token = 6 * (layers + 0.15 * (16 * 16 + 16 * 71))
    expected = row["tokens_per_second"] * per_token / 1e6
    assert row["flop_utilization"] == pytest.approx(expected, rel=0.02)  # One row is short.
    assert 0 < row["data_wait_share"] < 1
    events = json.loads((output / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"].startswith("Optimizer.step") for event in events) == 3


def test_a_run_of_one_step_has_a_trace(workspace):
    assert (
        workspace.train("out", "train.steps=1", "execution.profile=true") / "trace.json"
    ).exists()


def test_the_peak_of_a_gpu_follows_its_name_and_the_precision():
    def peak(name, **settings):
        return gpu_peak_flops(name, **{"precision": "fp32", **settings})

    assert peak("NVIDIA H100 PCIe", precision="bf16") < peak("NVIDIA H100 80GB", precision="bf16")
    assert peak("NVIDIA A100-SXM4-40GB", tf32=True) == 8 * peak("NVIDIA A100-SXM4-40GB")
    assert peak("Some other card") is None


def test_freed_memory_is_used_again_without_page_faults():
    script = (
        "import resource; from pretrain.resources import keep_freed_memory\n"
        "def faults():\n"
        "    before = resource.getrusage(0).ru_minflt; b'x' * (64 << 20)\n"
        "    return resource.getrusage(0).ru_minflt - before\n"
        "usual = faults(); keep_freed_memory(); faults(); print(usual, faults())"
    )
    usual, kept = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert kept < usual / 10
