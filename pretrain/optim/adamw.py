"""AdamW, with or without bias correction, on torch's fused kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from pretrain.config.optimizers import AdamWConfig
from pretrain.optim.parameter_groups import weight_decay_groups

ADAM_SETTINGS = {"lr", "betas", "eps", "bias_correction"}
ADAM_SLOTS = ("step", "exp_avg", "exp_avg_sq")
# The bias corrections are 1 - beta ** step, so at this step count they are exactly 1.
HUGE_STEP_COUNT = 1e30


def build(options: AdamWConfig, module: torch.nn.Module) -> torch.optim.Optimizer:
    groups = weight_decay_groups(module, options.weight_decay)
    if options.bias_correction:
        return torch.optim.AdamW(groups, options.lr, options.betas, options.eps, fused=True)
    return FusedAdamW(groups, options.model_dump(include=ADAM_SETTINGS))


class FusedAdamW(torch.optim.Optimizer):
    """Unlike torch's AdamW, this one can leave out the bias correction."""

    def __init__(self, params: Any, defaults: dict[str, Any]) -> None:
        super().__init__(params, {"fused": True, **defaults})

    def required_slots(self, group: dict[str, Any]) -> tuple[str, ...]:
        """What a stored state must have for each parameter of `group` that has taken a step."""
        return ADAM_SLOTS

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if parameters := [p for p in group["params"] if p.grad is not None]:
                self._step_group(parameters, group)

    def _step_group(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        self._adamw_step(parameters, parameters, group, group["lr"], group["weight_decay"])

    def _adamw_step(
        self,
        parameters: list[Tensor],
        targets: list[Tensor],
        group: dict[str, Any],
        lr: float,
        weight_decay: float,
    ) -> None:
        """Update the moments of `parameters`, and apply AdamW's step to `targets`."""
        states = [self._state_of(parameter) for parameter in parameters]
        steps = [state["step"] for state in states]
        if not group["bias_correction"]:
            torch._foreach_add_(steps, 1)
            steps = list(steps[0].new_full((len(steps),), HUGE_STEP_COUNT).unbind())
        adamw(
            targets,
            [parameter.grad for parameter in parameters if parameter.grad is not None],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=lr,
            weight_decay=weight_decay,
            eps=group["eps"],
            maximize=False,
        )

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self.state[parameter]
        if not state:  # The keys are those of torch's AdamW.
            # torch loads a stored step count onto this device too.
            device = parameter.device if self.defaults["fused"] else "cpu"
            state["step"] = torch.zeros((), dtype=torch.float32, device=device)
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        return state
