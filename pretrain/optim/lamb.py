"""LAMB (You et al., 2020): AdamW's step, scaled to the norm of each weight matrix."""

import math
from typing import Any

import torch
from torch import Tensor

from pretrain.config.optimizers import LambConfig
from pretrain.optim.adamw import ADAM_SETTINGS, FusedAdamW
from pretrain.optim.parameter_groups import weight_decay_groups

# A step is proportional to its matrix's norm, so a matrix that starts at or near zero would stay
# there. Such a matrix takes steps as if its entries had at least the usual initial size.
NEAR_ZERO_SIZE = 1e-3
USUAL_INITIAL_SIZE = 0.02


def build(options: LambConfig, module: torch.nn.Module) -> torch.optim.Optimizer:
    matrices, others = weight_decay_groups(module, options.weight_decay)
    groups = [matrices | {"trust_ratio": True}, others | {"trust_ratio": False}]
    return Lamb(groups, options.model_dump(include=ADAM_SETTINGS))


class Lamb(FusedAdamW):
    """A parameter group whose `trust_ratio` is false takes AdamW's step unscaled."""

    def _step_group(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        if not group["trust_ratio"]:
            return super()._step_group(parameters, group)
        least_norms = torch.stack([self._least_norm(parameter) for parameter in parameters])
        directions = list(torch._foreach_mul(parameters, group["weight_decay"]))
        # With a learning rate of -1, the kernel adds Adam's direction to the weight decay term.
        self._adamw_step(parameters, directions, group, lr=-1.0, weight_decay=0.0)
        # In float32, the squares of a large embedding table do not add up accurately.
        weight_norms, step_norms = (
            torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float64))
            for tensors in (parameters, directions)
        )
        weight_norms = torch.maximum(weight_norms, least_norms)
        ratios = torch.where((weight_norms > 0) & (step_norms > 0), weight_norms / step_norms, 1.0)
        torch._foreach_mul_(directions, ratios.to(parameters[0].dtype).unbind())
        torch._foreach_sub_(parameters, directions, alpha=group["lr"])

    def _least_norm(self, parameter: Tensor) -> Tensor:
        """It is decided at the first step, and is then part of the state."""
        is_first_step = not self.state[parameter]
        state = self._state_of(parameter)
        if is_first_step:
            scale = math.sqrt(parameter.numel())
            is_near_zero = torch.linalg.vector_norm(parameter) < NEAR_ZERO_SIZE * scale
            state["least_norm"] = is_near_zero.to(parameter.dtype) * USUAL_INITIAL_SIZE * scale
        return state["least_norm"]
