"""Every supported model type on real workers, against transformers."""

import pytest
import torch
from transformers import AutoModel, AutoModelForMaskedLM

from pretrain.config.registry import ARCHITECTURES
from pretrain.training.plan import plan_run
from pretrain.verify.report import render_table
from support.launching import run_jobs
from support.model_types import clipped_gradient, contrastive_loss, masked_loss, tiny_model
from support.published import fields_in
from support.reference import relative_error
from support.workspace import CONTRASTIVE, read_metrics

MAX_NORM, LEARNING_RATE = 0.005, 1.0
FLOAT64 = torch.float64, 1e-6  # transformers still computes parts of many types in float32.
OBJECTIVES = {
    "mlm": (AutoModelForMaskedLM, masked_loss),
    "contrastive": (AutoModel, contrastive_loss),
}
# Settings that make a step draw other random numbers than dropout's, or that keep a model small.
NEW_FIELDS = {
    "bart": "encoder_layerdrop: 0.3",
    "flaubert": "layerdrop: 0.3",
    "longformer": "attention_window: 4",
    "neomme": "patch_size: 2, embedding_rank: 8",
}
WITHOUT_MORE_POSITIONS = ("bart", "ibert", "mbart", "mvp", "roformer")
VERIFIED = ("albert", "deberta-v2", "esm", "longformer")


def continuing(workspace, model_type, objective):
    pairs = [*CONTRASTIVE, f"data.train={workspace.root}/pairs.jsonl", "train.batch_size=7"]
    return [
        f"model={{config: null, init_from: {workspace.root}/published/{model_type}}}",
        f"train={{steps: 1, max_grad_norm: {MAX_NORM}}}",
        f"optimizer.lr={LEARNING_RATE}",
        "execution.precision=fp64",
        *(pairs if objective == "contrastive" else []),
    ]


def from_scratch(workspace, model_type):
    """Two steps with dropout and Muon. The second has longer rows, and both have packed rows."""
    positions = 32 if model_type in WITHOUT_MORE_POSITIONS else 18
    return [
        f"model={{architecture: {model_type}, config: null}}",
        "model.config={hidden_size: 16, num_hidden_layers: 2, num_attention_heads: 2}",
        f"model.config={{intermediate_size: 64, max_position_embeddings: {positions}}}",
        *([f"model.config={{{NEW_FIELDS[model_type]}}}"] if model_type in NEW_FIELDS else []),
        f"data={{train: {workspace.root}/documents.txt, layout: packed, max_length: 16}}",
        f"optimizer={{name: {'adamw' if model_type == 'squeezebert' else 'muon'}, lr: 0.01}}",
        "phases=[{start_step: 2, data: {max_length: 30}}]",
        "train.batch_size=3",
        "execution={micro_batch_size: 1, checkpoint_every: 1}",
    ]


@pytest.fixture(scope="module", params=ARCHITECTURES)
def model_type(request, shared_workspace):
    """The type's name, after three workers have trained a published model and a new one."""
    workspace, name = shared_workspace, request.param
    tiny_model(name).save_pretrained(workspace.root / "published" / name)
    runs = {objective: continuing(workspace, name, objective) for objective in OBJECTIVES}
    runs["new"] = [*from_scratch(workspace, name), "execution.bitwise=true"]
    jobs = {
        run: ["jobs.command", workspace.arguments("train", f"{name}-{run}", *options)]
        for run, options in runs.items()
    }
    run_jobs(3, jobs, workspace.root / f"jobs-{name}")
    return name


@pytest.fixture(scope="module")
def batches(shared_workspace):
    """The first step's rows for each objective. They do not depend on the model."""
    batches = {}
    for objective in OBJECTIVES:
        _, *options = continuing(shared_workspace, "bert", objective)
        plan = plan_run(shared_workspace.config(*options))
        rows = plan.train_examples.rows(plan.step(1).draws())
        batches[objective] = plan.inputs.build_objective().make_batch(rows).inputs
    return batches


def load_whole(auto_class, folder):
    model, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_three_workers_export_the_clipped_step_of_transformers(
    shared_workspace, batches, model_type, objective
):
    root, (auto_class, loss_of) = shared_workspace.root, OBJECTIVES[objective]
    # Longformer's gradient is NaN in float64, so that one is compared in float32.
    dtype, tolerance = (torch.float32, 1e-5) if model_type == "longformer" else FLOAT64
    reference = auto_class.from_pretrained(root / "published" / model_type).to(dtype)
    loss = loss_of(reference, batches[objective])
    expected, norm = clipped_gradient(reference, loss, MAX_NORM)
    assert norm > MAX_NORM

    [logged] = read_metrics(root / f"{model_type}-{objective}")
    assert [logged["loss"], logged["grad_norm"]] == pytest.approx([loss.item(), norm], tolerance)
    exported = load_whole(auto_class, root / f"{model_type}-{objective}/export").double()
    after = dict(exported.named_parameters())
    # A pooler that the published model lacks has other random values here, and gets no gradient.
    applied = {
        name: (before - after[name]).detach() / LEARNING_RATE
        for name, before in reference.named_parameters()
        if "pooler" not in name
    }
    assert relative_error(applied, {name: expected[name] for name in applied}) < tolerance


def test_a_new_model_has_the_same_bits_on_three_workers_and_resumed_on_one(
    shared_workspace, model_type
):
    options = [*from_scratch(shared_workspace, model_type), "execution.bitwise=true"]
    one = shared_workspace.train(f"{model_type}-one", *options, "train.steps=1", "phases=null")
    shared_workspace.train(one.name, *options)
    three = shared_workspace.root / f"{model_type}-new"
    weights = [(out / "export/model.safetensors").read_bytes() for out in (one, three)]
    assert weights[0] == weights[1]
    assert all(row["grad_norm"] > 0 for row in read_metrics(three))
    model = load_whole(AutoModelForMaskedLM, three / "export")
    assert (model.config.hidden_size, fields_in(three / "export")["model_type"]) == (16, model_type)
    assert sum(parameter.numel() for parameter in model.parameters()) < 100_000
    assert model(input_ids=torch.arange(5, 35)[None]).logits.isfinite().all()


@pytest.mark.parametrize("name", VERIFIED)
def test_verify_passes(workspace, name):
    job = ["faults.verify_with", None, workspace.config_file, from_scratch(workspace, name)]
    result = run_jobs(3, {"verify": job}, workspace.root / "jobs")["verify"][0]
    assert result["passed"], render_table(result)
