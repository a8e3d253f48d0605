"""The encoder, its CPU kernels, and the cases in which transformers' own layers run."""

import copy
import functools
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers.activations import GELUActivation
from transformers.models.bert import modeling_bert

from pretrain.data.sampler.order import evaluation_draws
from pretrain.models.encoder import encoder_of
from pretrain.models.kernels import fused, native
from pretrain.models.kernels.dropout import draw_mask
from pretrain.training.inputs import load_inputs
from pretrain.update.clipping import gradient_norm
from support.reference import relative_error
from support.stock_steps import assert_step_is_stock, gradient_of, trainer_for
from support.workspace import CONTRASTIVE, DROPOUT, ELECTRA, MODERNBERT, VOCABULARY, read_metrics

# For each custom objective, whether transformers' own layers must run.
OWN_OBJECTIVES = {
    "Tagger": False,
    "HasFrozenLayer": False,
    "MasksInPlace": False,
    "PenalizesGradient": False,
    "ReadsProbabilities": False,
    "HasHookOnHead": False,
    "HasNoKeyBias": False,
    "ReadsHiddenStates": True,
    "HasHook": True,
    "HasAdapter": True,
}


@pytest.fixture
def stock_layer_calls(monkeypatch):
    calls, run = [], modeling_bert.apply_chunking_to_forward
    monkeypatch.setattr(
        modeling_bert, "apply_chunking_to_forward", lambda *a: calls.append(1) or run(*a)
    )
    monkeypatch.setattr(native, "_is_switched_off", False)  # monkeypatch then restores it.
    return calls


@pytest.mark.parametrize("name", OWN_OBJECTIVES)
def test_a_custom_objective_gets_the_gradient_of_the_stock_model(
    shared_workspace, stock_layer_calls, name
):
    settings = [f"objective.name=support.own_objectives:{name}", "execution.micro_batch_size=11"]
    trainer = trainer_for(shared_workspace, *settings, "data={layout: blocks, max_length: 12}")
    result = trainer.compute_step(1)
    assert bool(stock_layer_calls) == OWN_OBJECTIVES[name]
    stock = trainer.plan.inputs.build_objective().double()
    batch = stock.make_batch(trainer.plan.train_examples.rows(trainer.plan.step(1).draws()))
    (loss,) = (s / batch.counts[term] for term, s in stock(batch).summed_losses.items())
    loss.backward()
    actual, expected = (
        {n: p.grad for n, p in module.named_parameters() if p.grad is not None}
        for module in (trainer.objective, stock)
    )
    assert result.loss == pytest.approx(loss.item(), rel=1e-5)
    assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("decorate", [lambda f: f, torch.enable_grad()], ids=["bare", "decorated"])
def test_a_patched_layer_class_is_used(shared_workspace, monkeypatch, decorate):
    usual, forward = trainer_for(shared_workspace).take_step(), modeling_bert.BertOutput.forward
    patched = functools.wraps(forward)(lambda self, hidden, other: forward(self, 5 * hidden, other))
    monkeypatch.setattr(modeling_bert.BertOutput, "forward", decorate(patched))
    assert_step_is_stock(trainer_for(shared_workspace), 1e-5)
    assert trainer_for(shared_workspace).take_step().loss != pytest.approx(usual.loss, rel=1e-3)


def test_a_subclass_may_copy_a_batch_or_replace_its_sampling_noise(shared_workspace):
    def losses(name):
        objective = f"objective={{name: '{name}', generator_width: 0.5}}"
        trainer = trainer_for(shared_workspace, objective, "model.config.embedding_size=8")
        return trainer.take_step().term_losses

    usual, without_noise = losses("rtd"), losses("support.own_objectives:HasOwnNoise")
    assert losses("support.own_objectives:CopiesExtras") == usual
    assert (without_noise["mlm"], without_noise["rtd"] != usual["rtd"]) == (usual["mlm"], True)


@pytest.mark.parametrize("objective", [[], CONTRASTIVE], ids=["mlm", "contrastive"])
def test_training_and_both_evaluations_use_the_encoder(workspace, stock_layer_calls, objective):
    last = read_metrics(workspace.train("out", workspace.with_eval, *objective))[-1]
    evaluated = json.loads(workspace.run("evaluate", workspace.with_eval, *objective).stdout)
    assert evaluated["eval/loss"] == last["eval/loss"]
    assert not stock_layer_calls


def test_evaluation_in_chunks_has_the_stock_models_loss_and_accuracy(workspace):
    settings = [workspace.with_eval, "execution.vocabulary_chunk_size=2", "optimizer.lr=0"]
    settings.append("objective.mask_prob=1")
    logged = read_metrics(workspace.train("out", *settings))[0]
    run_inputs = load_inputs(workspace.config(*settings))
    stock, examples = run_inputs.build_objective(), run_inputs.examples("eval")
    inputs = stock.make_batch(examples.rows(evaluation_draws(0, len(examples), None))).inputs
    output, masked = stock.model(**inputs), inputs["labels"] != -100
    accuracy = (output.logits.argmax(dim=-1) == inputs["labels"])[masked].double().mean().item()
    assert logged["eval/loss"] == pytest.approx(output.loss.item(), rel=1e-5)
    assert logged["eval/masked_accuracy"] == pytest.approx(accuracy)
    assert accuracy > 0


@pytest.mark.parametrize("model", [[], ["model.architecture=roberta"], MODERNBERT, ELECTRA])
def test_the_cpu_kernels_give_the_stock_loss_and_gradient(shared_workspace, model):
    trainer = trainer_for(shared_workspace, *model)
    assert native.is_available()
    networks = list(trainer.objective.children())
    assert networks
    assert all(encoder_of(network).has_stock_layers() for network in networks)
    assert_step_is_stock(trainer, 1e-5)


@pytest.mark.parametrize("threads", [1, 2])
def test_the_step_is_the_same_without_a_c_compiler(shared_workspace, monkeypatch, threads):
    settings = [*ELECTRA, *DROPOUT, f"execution={{threads: {threads}, micro_batch_size: 6}}"]
    trainers = [trainer_for(shared_workspace, *settings) for _ in range(2)]
    trainers[0].compute_step(1)
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(native, "_library", native._library.__wrapped__)
    assert not native.is_available()
    monkeypatch.setattr(native, "_library", lambda: None)
    trainers[1].compute_step(1)
    fused_gradient, plain = (gradient_of(trainer.objective) for trainer in trainers)
    assert 0 < (fused_gradient - plain).norm() < 1e-5 * plain.norm()


@pytest.mark.parametrize("spread", [1e-3, 1, 30])
@pytest.mark.parametrize("shape", [(1, 5), (33, 7), (70, 100)])
def test_fused_layers_match_torch_in_float64(shape, spread):
    torch.manual_seed(0)
    dense, norm = torch.nn.Linear(shape[1], shape[1]), torch.nn.LayerNorm(shape[1])
    torch.nn.init.normal_(norm.weight)
    rows, weights = (spread * torch.randn(shape)).requires_grad_(), torch.randn(shape)
    mask = draw_mask(shape, 0.3, rows.device)
    inner = fused.linear_and_activation(rows, dense, GELUActivation())
    actual = inner + fused.linear_and_norm(rows, dense, mask, rows, norm)
    wide_rows, (wide_dense, wide_norm) = (
        rows.double(),
        (copy.deepcopy(m).double() for m in (dense, norm)),
    )
    product = wide_dense(wide_rows)
    expected = F.gelu(product) + wide_norm(wide_rows + product * mask.kept * mask.scale)
    results = [
        dict(
            enumerate(
                [x, *torch.autograd.grad(x, [rows, *d.parameters(), *n.parameters()], weights)]
            )
        )
        for x, d, n in [(actual, dense, norm), (expected, wide_dense, wide_norm)]
    ]
    assert relative_error(*results) < 1e-5


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_weight_gives_a_non_finite_step(shared_workspace, value):
    for name in ("intermediate.dense.bias", "attention.self.key.bias", "output.dense.bias"):
        trainer = trainer_for(shared_workspace, *DROPOUT)
        trainer.objective.get_parameter(f"model.bert.encoder.layer.0.{name}").data[0] = value
        assert not trainer.compute_step(1).is_finite


def test_the_norm_of_a_large_gradient_neither_overflows_nor_rounds():
    values = np.random.default_rng(0).normal(size=1_100_003).astype(np.float32) * 1e30
    expected = np.linalg.norm(values.astype(np.float64))
    assert gradient_norm(torch.from_numpy(values)) == pytest.approx(expected, rel=1e-13)


def test_a_copy_of_the_model_uses_its_own_weights(shared_workspace):
    model = trainer_for(shared_workspace).objective.model
    twin, input_ids = copy.deepcopy(model), torch.tensor([[2, 9, 10, 3]])
    expected = model(input_ids).logits
    model.bert.encoder.layer[0].output.dense.weight.data *= 2
    assert torch.equal(twin(input_ids).logits, expected)
    assert not torch.equal(model(input_ids).logits, expected)


def test_neither_joined_projections_nor_a_padded_vocabulary_are_saved(workspace):
    out = workspace.train("out", "execution.precision=bf16", "optimizer.name=adamw")
    weights = load_file(out / "export/model.safetensors")
    moments = load_file(out / "checkpoints/step-00000002/optimizer.safetensors")
    for name, shape in {
        "bert.embeddings.word_embeddings.weight": (len(VOCABULARY), 16),
        "cls.predictions.bias": (len(VOCABULARY),),
        "bert.encoder.layer.0.attention.self.key.weight": (16, 16),
    }.items():
        assert weights[name].shape == moments[f"model.{name}/exp_avg"].shape == shape
