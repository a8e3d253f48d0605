"""Builds the optimizer that the config names, and converts its state to and from named tensors.

For each name in `config.registry.OPTIMIZERS`, this package has a module of that name with a
function `build(options, module)`. If the module has a class `Options`, a subclass of
`OptimizerBase`, then `options` is an instance of it. If the optimizer has a method
`divide_work(group)`, that is called with the workers that take each step together.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from pretrain.config.explain import check_options
from pretrain.config.optimizers import OptimizerBase
from pretrain.config.values import Section
from pretrain.distributed.group import Group
from pretrain.optim.adamw import ADAM_SLOTS

# The fused kernels trust these to have their parameter's shape, and would write out of bounds.
_SHAPED_SLOTS = ("exp_avg", "exp_avg_sq", "momentum_buffer")


def build_optimizer(
    config: OptimizerBase, module: torch.nn.Module, group: Group | None = None
) -> torch.optim.Optimizer:
    definition = import_module(f"pretrain.optim.{config.name}")
    options: Section = config
    if hasattr(definition, "Options"):
        options = check_options(definition.Options, dict(config), "optimizer", config.name)
    optimizer: torch.optim.Optimizer = definition.build(options, module)
    if group and hasattr(optimizer, "divide_work"):
        optimizer.divide_work(group)
    return optimizer


def optimizer_tensors(
    optimizer: torch.optim.Optimizer, module: torch.nn.Module, copies: bool = False
) -> dict[str, Tensor]:
    """The keys are like `model.bias/exp_avg`, so the order of the parameters does not matter."""
    return {
        f"{name}/{slot}": tensor.detach().to("cpu", copy=copies)
        for name, parameter in module.named_parameters()
        for slot, tensor in optimizer.state.get(parameter, {}).items()
    }


def restore_optimizer(
    optimizer: torch.optim.Optimizer, module: torch.nn.Module, tensors: dict[str, Tensor]
) -> None:
    """Raise `ValueError` if the tensors are not the state of this module's optimizer."""
    parameters = dict(module.named_parameters())
    ordered = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    numbers = {parameter: number for number, parameter in enumerate(ordered)}
    state: dict[int, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        name, _, slot = key.rpartition("/")
        if name not in parameters:
            raise ValueError(f"the model has no parameter for '{key}'")
        if slot in _SHAPED_SLOTS and tensor.shape != parameters[name].shape:
            raise ValueError(f"'{key}' does not have the shape of its parameter")
        if slot in ("step", "least_norm") and tensor.numel() != 1:
            raise ValueError(f"'{key}' is not one number")
        state.setdefault(numbers[parameters[name]], {})[slot] = tensor.clone()
    for group in optimizer.param_groups:
        required = set(_required_slots(optimizer, group))
        for slots in filter(None, (state.get(numbers[p]) for p in group["params"])):
            if missing := required - slots.keys():
                raise ValueError(f"a parameter has no {min(missing)}")
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def grow_state(optimizer: torch.optim.Optimizer, table: Tensor, rows: Tensor) -> None:
    """Each row of `table` is now a copy of one of its old `rows`, and gets that row's state."""
    state = optimizer.state.get(table, {})
    state.update({slot: value[rows] for slot, value in state.items() if value.ndim == table.ndim})


def _required_slots(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> Sequence[str]:
    if isinstance(optimizer, torch.optim.AdamW):
        return ADAM_SLOTS
    return optimizer.required_slots(group) if hasattr(optimizer, "required_slots") else ()
