"""The optimizers on a small module. tests/training/ checks AdamW and LAMB in a whole run."""

import copy

import pytest
import torch

from pretrain.checkpoint.migrate import upgrade_optimizer
from pretrain.config.loader import load_config
from pretrain.config.registry import OPTIMIZERS
from pretrain.optim.registry import build_optimizer, optimizer_tensors, restore_optimizer


def small_module():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.LayerNorm(4)).double()


def optimizer_for(module, settings):
    return build_optimizer(load_config("quickstart", [f"optimizer={settings}"]).optimizer, module)


def step_with_gradient(optimizer, module, value):
    for parameter in module.parameters():
        parameter.grad = torch.full_like(parameter, value)
    optimizer.step()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weight_decay_changes_only_the_matrices(name):
    module, before = small_module(), small_module().state_dict()
    step_with_gradient(optimizer_for(module, f"{{name: {name}, weight_decay: 0.5}}"), module, 0)
    changed = [n for n, tensor in module.state_dict().items() if not tensor.equal(before[n])]
    assert changed == ["0.weight"]


def test_sgd_takes_the_heavy_ball_step():
    module, before = small_module(), small_module()[0].weight
    optimizer = optimizer_for(module, "{name: sgd, lr: 0.1, momentum: 0.5}")
    step_with_gradient(optimizer, module, 1)
    step_with_gradient(optimizer, module, 2)
    torch.testing.assert_close(module[0].weight, before - 0.1 * (1 + (0.5 * 1 + 2)))


@pytest.mark.parametrize(
    "settings",
    [
        "{name: adamw}",
        "{bias_correction: false}",
        "{name: lamb}",
        "{name: sgd, momentum: 0.9}",
        "{name: stable_adamw}",
    ],
)
def test_restored_state_gives_the_same_next_step(settings):
    module = small_module()
    optimizer = optimizer_for(module, settings)
    step_with_gradient(optimizer, module, 1)
    resumed_module = copy.deepcopy(module)
    resumed = optimizer_for(resumed_module, settings)
    restore_optimizer(resumed, resumed_module, optimizer_tensors(optimizer, module))
    step_with_gradient(optimizer, module, -3)
    step_with_gradient(resumed, resumed_module, -3)
    torch.testing.assert_close(resumed_module.state_dict(), module.state_dict(), rtol=0, atol=0)


def lamb_steps(module, optimizer, count):
    for step in range(count):
        for group in optimizer.param_groups:
            group["lr"] = (
                1e-4 * step
            )  # A warm-up, which leaves a tiny matrix after its first steps.
        step_with_gradient(optimizer, module, 1)


@pytest.mark.parametrize("size", [0, 1e-5])
def test_lamb_moves_a_matrix_that_starts_near_zero_like_one_of_the_usual_size(size):
    module = small_module()
    torch.nn.init.constant_(module[0].weight, size)
    lamb_steps(module, optimizer_for(module, "{name: lamb, weight_decay: 0}"), 20)
    expected = size - 0.02 * 1e-4 * sum(range(20))
    torch.testing.assert_close(module[0].weight, torch.full((4, 3), expected, dtype=torch.float64))


def test_lamb_keeps_its_old_step_for_a_state_from_before_that_rule():
    module = small_module()
    torch.nn.init.constant_(module[0].weight, 1e-5)
    optimizer, resumed = (optimizer_for(module, "{name: lamb, lr: 0.1}") for _ in range(2))
    lamb_steps(module, optimizer, 1)
    stored = optimizer_tensors(optimizer, module)
    del stored["0.weight/least_norm"]
    restore_optimizer(resumed, module, upgrade_optimizer("lamb", stored))
    step_with_gradient(resumed, module, 1)
    assert module[0].weight.flatten().tolist() == pytest.approx([0.9e-5] * 12)
