"""The encoder, and the cases in which transformers' layers run."""

import copy
import functools
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.models.bert import modeling_bert

from pretrain.data.sampler.order import evaluation_draws
from pretrain.models.encoder import encoder_of
from pretrain.training.inputs import load_inputs
from pretrain.update.step import gradient_norm
from support.reference import relative_error
from support.transformers_steps import assert_step_is_that_of_transformers, trainer_for
from support.workspace import CONTRASTIVE, DROPOUT, ELECTRA, MODERNBERT, VOCABULARY, read_metrics

# For each custom objective, whether transformers' layers must run.
CUSTOM_OBJECTIVES = {
    "Tagger": False,
    "HasFrozenLayer": False,
    "MasksInPlace": True,  # Its mask has gaps.
    "PenalizesGradient": False,
    "HasHookOnHead": False,
    "HasNoKeyBias": False,
    "ReadsHiddenStates": True,
    "HasHook": True,
    "HasAdapter": True,
}


@pytest.fixture
def transformers_layer_calls(monkeypatch):
    calls, run = [], modeling_bert.apply_chunking_to_forward
    monkeypatch.setattr(
        modeling_bert, "apply_chunking_to_forward", lambda *a: calls.append(1) or run(*a)
    )
    return calls


@pytest.mark.parametrize("name", CUSTOM_OBJECTIVES)
def test_a_custom_objective_gets_the_gradient_of_transformers(
    shared_workspace, transformers_layer_calls, name
):
    settings = [f"objective.name=support.custom_objectives:{name}", "execution.micro_batch_size=11"]
    trainer = trainer_for(shared_workspace, *settings, "data={layout: blocks, max_length: 12}")
    result = trainer.compute_step(1)
    assert bool(transformers_layer_calls) == CUSTOM_OBJECTIVES[name]
    reference = trainer.plan.inputs.build_objective().double()
    batch = reference.make_batch(trainer.plan.train_examples.rows(trainer.plan.step(1).draws()))
    (loss,) = (s / batch.counts[term] for term, s in reference(batch).summed_losses.items())
    loss.backward()
    actual, expected = (
        {n: p.grad for n, p in module.named_parameters() if p.grad is not None}
        for module in (trainer.objective, reference)
    )
    assert result.loss == pytest.approx(loss.item(), rel=1e-5)
    assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("decorate", [lambda f: f, torch.enable_grad()], ids=["bare", "decorated"])
def test_a_patched_layer_class_is_used(shared_workspace, monkeypatch, decorate):
    usual, forward = trainer_for(shared_workspace).take_step(), modeling_bert.BertOutput.forward
    patched = functools.wraps(forward)(lambda self, hidden, other: forward(self, 5 * hidden, other))
    monkeypatch.setattr(modeling_bert.BertOutput, "forward", decorate(patched))
    assert_step_is_that_of_transformers(trainer_for(shared_workspace), 1e-5)
    assert trainer_for(shared_workspace).take_step().loss != pytest.approx(usual.loss, rel=1e-3)


def test_a_subclass_may_copy_a_batch(shared_workspace):
    def losses(name):
        objective = f"objective={{name: '{name}', generator_width: 0.5}}"
        trainer = trainer_for(shared_workspace, objective, "model.config.embedding_size=8")
        return trainer.take_step().term_losses

    assert losses("support.custom_objectives:CopiesExtras") == losses("rtd")


@pytest.mark.parametrize("objective", [[], CONTRASTIVE], ids=["mlm", "contrastive"])
def test_training_and_both_evaluations_use_the_encoder(
    workspace, transformers_layer_calls, objective
):
    last = read_metrics(workspace.train("out", workspace.with_eval, *objective))[-1]
    evaluated = json.loads(workspace.run("evaluate", workspace.with_eval, *objective).stdout)
    assert evaluated["eval/loss"] == last["eval/loss"]
    assert not transformers_layer_calls


def test_evaluation_in_chunks_has_transformers_loss_and_accuracy(workspace):
    settings = [workspace.with_eval, "execution.vocabulary_chunk_size=2", "optimizer.lr=0"]
    settings.append("objective.mask_prob=1")
    logged = read_metrics(workspace.train("out", *settings))[0]
    run_inputs = load_inputs(workspace.config(*settings))
    reference, examples = run_inputs.build_objective(), run_inputs.examples("eval")
    inputs = reference.make_batch(examples.rows(evaluation_draws(0, len(examples), None))).inputs
    output, masked = reference.model(**inputs), inputs["labels"] != -100
    accuracy = (output.logits.argmax(dim=-1) == inputs["labels"])[masked].double().mean().item()
    assert logged["eval/loss"] == pytest.approx(output.loss.item(), rel=1e-5)
    assert logged["eval/masked_accuracy"] == pytest.approx(accuracy)
    assert accuracy > 0


@pytest.mark.parametrize("model", [[], ["model.architecture=roberta"], MODERNBERT, ELECTRA])
def test_float32_gives_transformers_loss_and_gradient(shared_workspace, model):
    trainer = trainer_for(shared_workspace, *model)
    networks = list(trainer.objective.children())
    assert networks
    assert all(encoder_of(network).can_run_layers() for network in networks)
    assert_step_is_that_of_transformers(trainer, 1e-5)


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
