"""Muon and StableAdamW against their formulas, written out in NumPy."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import BertConfig, BertModel

from benchmarks.meta_device import OperatorLog, meta_trainer
from pretrain.config.optimizers import MuonConfig
from pretrain.optim.muon import orthogonalize
from pretrain.optim.registry import build_optimizer, optimizer_tensors, restore_optimizer
from pretrain.training.inputs import load_inputs
from pretrain.training.plan import plan_run
from support.workspace import CONTRASTIVE, ELECTRA, MODERNBERT, SEGMENTS

BERT_MATRICES = [
    *(f"attention.self.{name}" for name in ("query", "key", "value")),
    *(f"{name}.dense" for name in ("attention.output", "intermediate", "output")),
]


def bert_matrices(prefix, layers=(0, 1)):
    return {f"{prefix}.encoder.layer.{n}.{name}.weight" for n in layers for name in BERT_MATRICES}


HIDDEN = {
    "bert with a pooler": ([SEGMENTS, "objective.sentence_task=nsp"], bert_matrices("model.bert")),
    "roberta": (["model.architecture=roberta"], bert_matrices("model.roberta")),
    "electra": (
        ["model.architecture=electra", "model.config.embedding_size=8"],
        bert_matrices("model.electra"),
    ),
    "untied": (["model.config.tie_word_embeddings=false"], bert_matrices("model.bert")),
    "modernbert": (
        MODERNBERT,
        {
            f"model.model.layers.{n}.{name}.weight"
            for n in (0, 1)
            for name in ("attn.Wqkv", "attn.Wo", "mlp.Wi", "mlp.Wo")
        },
    ),
    "rtd": (
        [*ELECTRA, "objective.embeddings=disentangled"],
        bert_matrices("discriminator.electra") | bert_matrices("generator.electra"),
    ),
    "contrastive": ([*CONTRASTIVE, "objective.learn_temperature=true"], bert_matrices("encoder")),
    "own": (["objective.name=support.custom_objectives:Tagger"], bert_matrices("model.bert")),
}


def build(workspace, *overrides):
    config = workspace.config("execution.precision=fp64", *overrides)
    module = load_inputs(config).build_objective()
    return module, build_optimizer(config.optimizer, module)


def random_step(module, optimizer, size=1.0):
    for parameter in module.parameters():
        parameter.grad = size * torch.randn_like(parameter)
    optimizer.step()


def adam_moments(state, g, betas):
    state["t"] = state.get("t", 0) + 1
    state["m"] = betas[0] * state.get("m", 0) + (1 - betas[0]) * g
    state["v"] = betas[1] * state.get("v", 0) + (1 - betas[1]) * g * g
    return state["m"] / (1 - betas[0] ** state["t"]), state["v"] / (1 - betas[1] ** state["t"])


def plain_muon(w, g, state, lr, wd):
    m = state["m"] = 0.95 * state.get("m", 0) + 0.05 * g
    x = 0.05 * g + 0.95 * m
    is_tall = x.shape[0] > x.shape[1]
    x = (x.T if is_tall else x) / np.linalg.norm(x)
    for _ in range(5):
        s = x @ x.T
        x = 3.4445 * x + (-4.7750 * s + 2.0315 * s @ s) @ x
    return w * (1 - lr * wd) - lr * 0.2 * np.sqrt(max(w.shape)) * (x.T if is_tall else x)


def follow(module, optimizer, plain_step):
    """Gradients that jump in size make StableAdamW clip, and tiny ones make `eps` matter."""
    weights = {name: p.detach().numpy().copy() for name, p in module.named_parameters()}
    states = {name: {} for name in weights}
    for size in (1e-7, 1e-3, 1, 1, 0.01, 30):
        random_step(module, optimizer, size)
        for name, parameter in module.named_parameters():
            weights[name] = plain_step(name, weights[name], parameter.grad.numpy(), states[name])
            np.testing.assert_allclose(parameter.detach(), weights[name], 0, 1e-12, err_msg=name)


@pytest.mark.parametrize("model", HIDDEN)
def test_muon_takes_the_layers_matrices_and_adamw_the_rest(shared_workspace, model):
    overrides, hidden = HIDDEN[model]
    settings = "optimizer={name: muon, lr: 0.02, weight_decay: 0.1, adamw_lr_ratio: 0.25}"

    def plain_step(name, w, g, state):
        if name in hidden:
            return plain_muon(w, g, state, lr=0.02, wd=0.1)
        m, v = adam_moments(state, g, (0.9, 0.999))
        return w * (1 - 0.005 * (0.1 if w.ndim > 1 else 0)) - 0.005 * m / (np.sqrt(v) + 1e-6)

    follow(*build(shared_workspace, *overrides, settings), plain_step)


def test_stable_adamw_follows_its_formula(shared_workspace):
    settings = "optimizer={name: stable_adamw, lr: 0.02, weight_decay: 0.1, betas: [0.9, 0.98]}"
    excesses = []

    def plain_step(name, w, g, state):
        m, v = adam_moments(state, g, (0.9, 0.98))
        excesses.append(np.sqrt(np.mean(g * g / np.maximum(v, 1e-6**2))))
        a = 0.02 / max(1, excesses[-1])
        return w * (1 - (0.1 if w.ndim > 1 else 0) * a) - a * m / (np.sqrt(v) + 1e-6)

    follow(*build(shared_workspace, settings), plain_step)
    assert min(excesses) < 0.5
    assert max(excesses) > 2


@pytest.mark.parametrize("shape", [(48, 32), (32, 32), (32, 128), (128, 32)])
def test_the_iteration_is_accurate_at_any_scale_and_under_autocast(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", torch.bfloat16):
        results = orthogonalize(matrices * torch.tensor([1e-30, 1, 1e30]).view(3, 1, 1))
    for matrix, actual in zip(matrices.double().numpy(), results.numpy(), strict=True):
        exact = -plain_muon(np.zeros(shape), matrix, {}, 1, 0) / (0.2 * max(shape) ** 0.5)
        assert np.linalg.norm(actual - exact) < 1e-5 * np.linalg.norm(exact)


def test_a_feed_forward_matrix_takes_two_thirds_of_the_plain_iterations_flops():
    with FlopCounterMode(display=False) as counter:
        orthogonalize(torch.ones(2, 128, 32))
    plain = 2 * 5 * 2 * (2 * 32 * 32 * 128 + 32**3)
    assert counter.get_total_flops() == plain * 2 // 3


def operators_of_a_base_size_step():
    with torch.device("meta"):
        model = BertModel(BertConfig(), add_pooling_layer=False)
    model.requires_grad_(False)
    for layer in model.encoder.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.requires_grad_().grad = torch.empty_like(layer.weight)
    optimizer = build_optimizer(MuonConfig(name="muon"), model)
    with patch("torch.autocast"):  # It does not know the meta device.
        optimizer.step()
        with OperatorLog() as log:
            optimizer.step()
    return log


def test_off_the_cpu_matrices_of_one_shape_share_their_kernels():
    assert len(operators_of_a_base_size_step().names) < 200


def test_deterministic_kernels_take_one_matrix_at_a_time():
    """Otherwise the worker count would set the batch size, which a GPU's rounding depends on."""
    torch.use_deterministic_algorithms(True)
    try:
        assert operators_of_a_base_size_step().counts["linalg_vector_norm"] == 12 * 6
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_zero_gradient_only_decays_a_matrix(shared_workspace):
    module, optimizer = build(shared_workspace, "optimizer={name: muon, lr: 1, weight_decay: 0.5}")
    matrix = module.model.bert.encoder.layer[0].output.dense.weight
    before = matrix.detach().clone()
    random_step(module, optimizer, size=0)
    assert matrix.equal(before / 2)


@pytest.mark.parametrize("name", ["muon", "stable_adamw"])
def test_a_step_never_waits_for_the_device(shared_workspace, name):
    settings = f"optimizer={{name: {name}, averaging: {{ema_decay: 0.9}}}}"
    plan = plan_run(shared_workspace.config(settings, "train.batch_size=2"))
    with meta_trainer(plan) as trainer:
        for _ in range(2):
            with OperatorLog() as log:
                trainer.take_step()
            assert log.counts["wait"] == 1  # The gradient's norm.


@pytest.mark.parametrize(
    ("name", "written_by", "missing"),
    [
        ("muon", "{name: adamw}", "momentum_buffer"),
        ("muon", "{name: sgd, momentum: 0.9}", "exp_avg"),
        ("stable_adamw", "{name: muon}", "exp_avg"),
    ],
)
def test_another_optimizers_state_is_refused(shared_workspace, name, written_by, missing):
    module, other = build(shared_workspace, f"optimizer={written_by}")
    random_step(module, other)
    optimizer = build_optimizer(shared_workspace.config(f"optimizer.name={name}").optimizer, module)
    with pytest.raises(ValueError, match=f"a parameter has no {missing}"):
        restore_optimizer(optimizer, module, optimizer_tensors(other, module))


def test_a_momentum_of_another_shape_is_refused(shared_workspace):
    module, optimizer = build(shared_workspace, "optimizer.name=muon")
    random_step(module, optimizer)
    stored = optimizer_tensors(optimizer, module)
    key = "model.bert.encoder.layer.0.output.dense.weight/momentum_buffer"
    with pytest.raises(ValueError, match="does not have the shape of its parameter"):
        restore_optimizer(optimizer, module, stored | {key: stored[key].T})
