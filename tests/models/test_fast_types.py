"""Our forward pass of each model type, beside transformers' pass on each sequence alone."""

import copy

import pytest
import torch
import torch.nn.functional as F

from pretrain.api import Batch, hidden_states
from pretrain.models import attention, layer
from pretrain.models.encoder import EncoderOptions, attach_encoder, encoder_of, vocabulary_head_of
from pretrain.update.loss_scale import LossScale
from support.model_types import tiny_model
from support.reference import relative_error
from support.transformers_steps import trainer_for
from support.workspace import CONTRASTIVE, ELECTRA, MASK

DEBERTA_V3 = {"conv_kernel_size": 0}
TYPES = {
    "bert": ("bert", {}),
    # This rate drops nothing, but it selects the kernels for attention with dropout.
    "bert with attention dropout": ("bert", {"attention_probs_dropout_prob": 1e-12}),
    "electra": ("electra", {}),
    "xlm-roberta": ("xlm-roberta", {}),
    "modernbert": ("modernbert", {}),
    "modernbert with attention dropout": ("modernbert", {"attention_dropout": 1e-12}),
    "distilbert": ("distilbert", {}),
    "mpnet": ("mpnet", {}),
    "deberta-v3": ("deberta-v2", DEBERTA_V3),
    "deberta with position projections": (
        "deberta-v2",
        {**DEBERTA_V3, "share_att_key": False, "position_buckets": -1, "legacy": True},
    ),
    "deberta with one term and few distances": (
        "deberta-v2",
        {**DEBERTA_V3, "pos_att_type": "p2c", "position_buckets": -1, "max_relative_positions": 9},
    ),
    "deberta with absolute positions": (
        "deberta-v2",
        {**DEBERTA_V3, "relative_attention": False, "position_biased_input": True},
    ),
    "esm-2": ("esm", {"pad_token_id": 1}),
    "esm-1b": (
        "esm",
        {"pad_token_id": 1, "position_embedding_type": "absolute", "emb_layer_norm_before": True},
    ),
    "eurobert": ("eurobert", {"num_key_value_heads": 2}),
    "eurobert with shared keys": ("eurobert", {"num_key_value_heads": 1, "attention_bias": True}),
}
LENGTH = 150  # FlashAttention works in blocks of 128.
# For each row, the lengths of its sequences.
LAYOUTS = {
    "full": [[150], [150]],
    "padded": [[2], [150], [17], [131], [17]],
    "packed": [[150], [3, 140, 7], [40, 41, 1, 9]],
}
# These types have parts that transformers computes in float32.
PARTLY_FLOAT32 = ("modernbert", "esm", "eurobert")


def inputs_for(layout, pad_id):
    numbers = torch.zeros(len(LAYOUTS[layout]), LENGTH, dtype=torch.long)
    for row, lengths in zip(numbers, LAYOUTS[layout], strict=True):
        row[: sum(lengths)] = torch.arange(1, len(lengths) + 1).repeat_interleave(
            torch.tensor(lengths)
        )
    words = torch.randint(5, 60, numbers.shape, generator=torch.Generator().manual_seed(0))
    words[:, 5::7] = MASK
    inputs = {
        "input_ids": words.masked_fill(numbers == 0, pad_id),
        "attention_mask": (numbers > 0).long(),
    }
    return inputs | ({"document_ids": numbers} if layout == "packed" else {})


def gradients_of(model):
    return {n: p.grad.cpu().double() for n, p in model.named_parameters() if p.grad is not None}


def error_of(name, layout, device, precision, options=None):
    model_type, fields = TYPES[name]
    reference = tiny_model(model_type, max_position_embeddings=160, **fields).double().train()
    if precision == "bf16":  # Large random weights would magnify the rounding.
        for parameter in reference.parameters():
            parameter.data *= 0.4 if parameter.ndim == 2 else 1
    ours = copy.deepcopy(reference).to(device, torch.double if precision == "fp64" else torch.float)
    attach_encoder(ours, options or EncoderOptions())
    assert encoder_of(ours).can_run_layers()
    inputs = inputs_for(layout, 1 if model_type == "mpnet" else reference.config.pad_token_id)
    real = inputs["attention_mask"] == 1
    targets = (inputs["input_ids"][real] * 7) % 60

    lengths = [length for row in LAYOUTS[layout] for length in row]
    sequences = inputs["input_ids"][real].split(lengths)
    logits = torch.cat([reference(input_ids=ids[None]).logits[0] for ids in sequences])
    expected = F.cross_entropy(logits, targets, reduction="sum")

    with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
        hidden = hidden_states(ours, Batch(inputs, {}).to(torch.device(device)).inputs)
        actual, _ = vocabulary_head_of(ours).summed_loss(
            ours, hidden[real.to(device)], targets.to(device)
        )
    assert hidden.isfinite().all()
    torch.autograd.backward([actual, expected])
    gradient_error = relative_error(gradients_of(ours), gradients_of(reference))
    return max(gradient_error, abs(actual.item() / expected.item() - 1))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", TYPES)
def test_the_loss_and_gradient_are_those_of_transformers(monkeypatch, device, name, layout):
    tolerance = 1e-6 if TYPES[name][0] in PARTLY_FLOAT32 else 1e-11
    for call_cost in (0, 1e18):  # A group for each length, and one group for all.
        monkeypatch.setattr(attention, "CPU_CALL_COST", call_cost)
        monkeypatch.setattr(attention, "GPU_CALL_COST", call_cost)
        assert error_of(name, layout, device, "fp64") < tolerance
    assert error_of(name, layout, device, "fp32") < 1e-5
    assert error_of(name, layout, device, "bf16") < 5e-2


@pytest.mark.parametrize("name", ["deberta-v3", "esm-2"])
def test_checkpointing_keeps_the_gradient_of_the_positions(device, name):
    options = EncoderOptions(activation_checkpointing=True)
    assert error_of(name, "packed", device, "fp32", options) < 1e-5


@pytest.mark.parametrize("name", ["bert", "modernbert", "deberta-v3"])
@pytest.mark.parametrize("hidden", [slice(0, 9), slice(4, 7), slice(None)])
def test_any_mask_gives_the_states_of_transformers(name, hidden):
    """The first row has padding on the left, has a gap, or is all padding."""
    reference = tiny_model(TYPES[name][0], max_position_embeddings=160, **TYPES[name][1]).base_model
    ours, inputs = copy.deepcopy(reference), inputs_for("full", 0)
    attach_encoder(ours, EncoderOptions())
    inputs["attention_mask"][0, hidden] = 0
    actual, expected = (m(**inputs)[0][inputs["attention_mask"] == 1] for m in (ours, reference))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "pass_count"),
    [
        ([], 1),
        ([*ELECTRA, "objective.generator_width=1"], 2),
        ([*CONTRASTIVE, "execution.bitwise=true"], 2),
        (["objective.name=support.custom_objectives:Tagger"], 1),
    ],
    ids=["mlm", "rtd", "contrastive", "custom"],
)
def test_layers_compute_hardly_any_padding(shared_workspace, monkeypatch, settings, pass_count):
    counts, original = [], layer.linear

    def linear(rows, weight, bias):
        counts.append(len(rows) * (len(weight) == 3 * 16))  # The queries, keys and values.
        return original(rows, weight, bias)

    monkeypatch.setattr(layer, "linear", linear)
    monkeypatch.setattr(attention, "CPU_CALL_COST", 0)  # As it is beside a layer of usual width.
    report = trainer_for(shared_workspace, *settings, "execution.micro_batch_size=11").compute_step(
        1
    )
    assert 1 <= sum(counts) / (2 * pass_count * report.token_count) <= 17 / 16


def test_loss_scale_applies_to_the_gradient_of_both_views(shared_workspace):
    trainer = trainer_for(shared_workspace, *CONTRASTIVE, shared_workspace.data("pairs.jsonl"))
    trainer.compute_step(1)
    unscaled = trainer.update.gradients.flat.clone()
    trainer.update.loss_scale = LossScale()
    assert trainer.compute_step(1).loss_scale > 1
    torch.testing.assert_close(trainer.update.gradients.flat, unscaled)
