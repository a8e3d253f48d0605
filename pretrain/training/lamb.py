"""The two relatives of AdamW that torch lacks: LAMB, and AdamW without bias correction."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class AdamVariant(torch.optim.Optimizer):
    """In a group with `trust_ratio`, each tensor's step is scaled to that tensor's own norm.

    That is LAMB (You et al., 2020).
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.sub_(
                        self._direction(parameter, parameter.grad, group), alpha=group["lr"]
                    )

    def _direction(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> Tensor:
        state, (beta1, beta2) = self.state[parameter], group["betas"]
        if not state:  # Named as torch's AdamW names them.
            state["step"] = torch.zeros(())
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        state["step"] += 1
        mean: Tensor = state["exp_avg"].lerp_(gradient, 1 - beta1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        if group["bias_correction"]:
            step = state["step"].item()
            mean, square = mean / (1 - beta1**step), square / (1 - beta2**step)
        direction = mean.div(square.sqrt().add_(group["eps"]))
        direction.add_(parameter, alpha=group["weight_decay"])
        if group["trust_ratio"]:
            # In float32, the squares of a large embedding table do not add up accurately.
            size, length = (t.norm(dtype=torch.float64) for t in (parameter, direction))
            direction *= torch.where((size > 0) & (length > 0), size / length, 1.0)
        return direction
