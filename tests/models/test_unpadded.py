"""The layers that skip padding, beside transformers' forward pass."""

import pytest
import torch

from pretrain.models.architectures import bert
from pretrain.models.encoder import states_of_real_tokens
from pretrain.update.loss_scale import LossScale
from support.reference import relative_error
from support.transformers_steps import trainer_for
from support.workspace import CONTRASTIVE, MODERNBERT, PAD

MODELS = {
    "bert": [],
    # This rate drops nothing, but it selects the kernel for attention with dropout.
    "bert with attention dropout": ["model.config.attention_probs_dropout_prob=1e-12"],
    "bert with checkpointing": ["execution.activation_checkpointing=true"],
    "roberta": ["model.architecture=roberta"],
    "modernbert": MODERNBERT,
}


def rows_of(lengths):
    mask = (torch.arange(48) < torch.tensor(lengths)[:, None]).long()
    words = torch.randint(5, 60, mask.shape, generator=torch.Generator().manual_seed(0))
    return words.masked_fill(mask == 0, PAD), mask


def gradients_of(module):
    return {n: p.grad.to_dense() for n, p in module.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("model", MODELS)
def test_real_tokens_get_transformers_states_and_gradient(shared_workspace, model):
    trainer = trainer_for(
        shared_workspace, *CONTRASTIVE, "execution.precision=fp32", *MODELS[model]
    )
    ours, reference = trainer.objective.encoder, trainer.plan.inputs.build_objective().encoder
    with_a_gap = rows_of([30, 9])
    with_a_gap[1][0, 4:7] = 0
    for input_ids, mask in (rows_of([48, 2, 17, 34]), rows_of([48, 48]), rows_of([3]), with_a_gap):
        actual = states_of_real_tokens(ours, input_ids, mask, extra_rows=1)[mask == 1]
        expected = reference(input_ids=input_ids, attention_mask=mask).last_hidden_state[mask == 1]
        torch.testing.assert_close(actual, expected)
        weights = torch.randn(expected.shape, generator=torch.Generator().manual_seed(1))
        for states in (actual, expected):
            (states * weights).sum().backward()
    assert relative_error(gradients_of(ours), gradients_of(reference)) < 1e-5


def test_layers_compute_hardly_any_padding_in_a_contrastive_step(shared_workspace, monkeypatch):
    counts, original = [], bert.linear

    def linear(rows, *parameters):
        counts.append(len(rows))
        return original(rows, *parameters)

    monkeypatch.setattr(bert, "linear", linear)
    settings = [shared_workspace.data("pairs.jsonl"), "execution.bitwise=true"]
    report = trainer_for(shared_workspace, *CONTRASTIVE, *settings).compute_step(1)
    # Each of the two layers has four matrix multiplications, and runs in both passes.
    assert 1 <= sum(counts) / (2 * 4 * 2 * report.token_count) <= 17 / 16


def test_loss_scale_applies_to_the_gradient_of_both_views(shared_workspace):
    trainer = trainer_for(shared_workspace, *CONTRASTIVE, shared_workspace.data("pairs.jsonl"))
    trainer.compute_step(1)
    unscaled = trainer.update.gradients.flat.clone()
    trainer.update.loss_scale = LossScale()
    assert trainer.compute_step(1).loss_scale > 1
    torch.testing.assert_close(trainer.update.gradients.flat, unscaled)
