"""StableAdamW (Wortsman et al., 2023): AdamW with Adafactor's update clipping.

When a tensor's gradient is larger than its second moment expects, AdamW takes too large a step,
and the loss may spike. StableAdamW divides that tensor's learning rate by the excess.
"""

import math
from typing import Any

import torch
from torch import Tensor

from pretrain.config.optimizers import StableAdamWConfig
from pretrain.optim.adamw import ADAM_SLOTS, FusedAdamW
from pretrain.optim.parameter_groups import weight_decay_groups


def build(options: StableAdamWConfig, module: torch.nn.Module) -> torch.optim.Optimizer:
    groups = weight_decay_groups(module, options.weight_decay)
    # The fused kernel cannot clip, so only AdamW's state is used.
    return StableAdamW(
        groups, options.model_dump(include={"lr", "betas", "eps"}) | {"fused": False}
    )


class StableAdamW(FusedAdamW):
    """The step counts stay on the host and the clipping on the device, so neither waits."""

    def _step_group(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        (beta1, beta2), eps = group["betas"], group["eps"]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        states = [self._state_of(parameter) for parameter in parameters]
        steps, means, squares = ([state[slot] for state in states] for slot in ADAM_SLOTS)
        torch._foreach_add_(steps, 1)
        counts = torch.stack(steps).tolist()
        torch._foreach_lerp_(means, gradients, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)

        roots = torch._foreach_sqrt(squares)
        torch._foreach_div_(roots, [math.sqrt(1 - beta2**count) for count in counts])
        excesses = _excesses(gradients, torch._foreach_clamp_min(roots, eps))

        torch._foreach_add_(roots, eps)
        torch._foreach_mul_(roots, [1 - beta1**count for count in counts])
        directions = torch._foreach_div(means, roots)
        torch._foreach_add_(directions, parameters, alpha=group["weight_decay"])
        torch._foreach_div_(directions, excesses.to(parameters[0].dtype).unbind())
        torch._foreach_sub_(parameters, directions, alpha=group["lr"])


def _excesses(gradients: list[Tensor], expected_sizes: tuple[Tensor, ...]) -> Tensor:
    """For each tensor, the root mean square of gradient over expected size, but at least 1."""
    ratios = torch._foreach_div(gradients, expected_sizes)
    # In float32, the squares of a large embedding table do not add up accurately.
    norms = torch._foreach_norm(ratios, 2, dtype=torch.float64)
    torch._foreach_div_(norms, [math.sqrt(max(1, ratio.numel())) for ratio in ratios])
    return torch.stack(norms).clamp_min(1)
