"""The optimizers as plain formulas, and transformers' schedules. None shares code with `optim/`."""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import torch
import transformers
from torch import Tensor

PLAIN_OPTIMIZERS = ("adamw", "lamb", "sgd", "muon", "stable_adamw")


class PlainOptimizer(torch.optim.Optimizer):
    def __init__(self, options: Any, module: torch.nn.Module) -> None:
        super().__init__(module.parameters(), {"lr": options.lr})
        self.options = options
        self.hidden = _matrices_of_layers(module) if options.name == "muon" else set()
        if getattr(options, "includes_head", False):
            self.hidden |= _square_matrices_of_heads(module)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weights in group["params"]:
            if weights.grad is not None:
                weights -= group["lr"] * self._direction(weights, weights.grad)

    def _direction(self, weights: Tensor, gradient: Tensor) -> Tensor:
        options, state = self.options, self.state[weights]
        is_matrix = weights.dim() > 1  # Biases and the gains of normalization layers are vectors.
        decay = options.weight_decay * weights if is_matrix else 0
        if options.name == "sgd":
            velocity: Tensor = options.momentum * state.get("velocity", 0) + gradient + decay
            state["velocity"] = velocity
            return velocity
        if weights in self.hidden:
            beta = options.momentum
            momentum = state["momentum"] = beta * state.get("momentum", 0) + (1 - beta) * gradient
            orthogonal = _orthogonalized((1 - beta) * gradient + beta * momentum)
            return 0.2 * math.sqrt(max(weights.shape)) * orthogonal + decay

        beta1, beta2 = options.betas
        count = state["count"] = state.get("count", 0) + 1
        mean = state["mean"] = beta1 * state.get("mean", 0) + (1 - beta1) * gradient
        square = state["square"] = beta2 * state.get("square", 0) + (1 - beta2) * gradient**2
        if getattr(options, "bias_correction", True):
            mean, square = mean / (1 - beta1**count), square / (1 - beta2**count)
        direction: Tensor = mean / (square.sqrt() + options.eps) + decay
        if options.name == "muon":
            return direction * float(options.adamw_lr_ratio)
        if options.name == "stable_adamw":
            excess = math.sqrt((gradient**2 / square.clamp(min=options.eps**2)).mean().item())
            return direction / max(1, excess)
        if options.name == "adamw" or not is_matrix:
            return direction

        # LAMB's step is as large as the matrix. One that began near zero counts as 0.02 or more.
        size, step_size = _root_mean_square(weights), _root_mean_square(direction)
        size = max(size, state.setdefault("least size", 0.02 if size < 0.001 else 0))
        return direction * (size / step_size) if size and step_size else direction


def _matrices_of_layers(module: torch.nn.Module) -> set[Tensor]:
    """They are found by name: transformers numbers the layers, as in `encoder.layer.3.output`."""
    return {
        weights
        for network in module.modules()
        if isinstance(network, transformers.PreTrainedModel)
        for name, weights in network.base_model.named_parameters()
        if weights.dim() == 2 and re.search(r"\.\d+\.", name) and "embedding" not in name
    }


def _square_matrices_of_heads(module: torch.nn.Module) -> set[Tensor]:
    """A tied output matrix is listed only once, under the name that it has in the base model."""
    return {
        weights
        for network in module.modules()
        if isinstance(network, transformers.PreTrainedModel) and network.base_model is not network
        for name, weights in network.named_parameters()
        if weights.shape == (len(weights),) * 2 and name.split(".")[0] != network.base_model_prefix
    }


def _orthogonalized(matrix: Tensor) -> Tensor:
    """Muon's iteration applies a polynomial to each singular value, so this does that directly."""
    if not (matrix.any() and matrix.isfinite().all()):
        return matrix
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    result: Tensor = left * values @ right
    return result.to(matrix.dtype)


def magnified_rounding(options: Any, dtype: torch.dtype) -> float:
    """The relative error of a step that comes on top of the usual rounding.

    Each of Muon's five iterations multiplies a singular value that is only rounding by 3.4445.
    """
    return 3.4445**5 * torch.finfo(dtype).eps if options.name == "muon" else 0.0


def _root_mean_square(tensor: Tensor) -> float:
    return math.sqrt(tensor.square().mean().item())


def needs_plan_for_lengths(config: Any) -> bool:
    """Whether the lengths are taken in steps from the run's plan, and not worked out here."""
    train, schedule = config.train, config.schedule
    has_tokens = train.tokens or schedule.warmup_tokens or schedule.decay_tokens
    return bool(has_tokens or config.phases or not isinstance(train.batch_size, int))


def planned_steps(config: Any, example_count: int) -> int:
    """The length of the schedule, from the config as the user wrote it."""
    train = config.train
    if given := config.schedule.total_steps or train.steps:
        return int(given)
    return _part_of(example_count, train.epochs, train.batch_size) if train.epochs else 1


def transformers_schedule(config: Any, total: int) -> tuple[Callable[[int], float], list[int]]:
    """The learning rate of each step up to `total`, and the steps at which its curve bends."""
    schedule, name, floor = config.schedule, config.schedule.name, config.schedule.final_ratio or 0
    if (warmup := schedule.warmup_steps) is None:
        has_ratio = schedule.warmup_ratio is not None
        warmup = _part_of(total, schedule.warmup_ratio if has_ratio else 0.1) * (total > 1)
        warmup = warmup if has_ratio else min(warmup, 10_000)
    decay = schedule.decay_steps or _part_of(total, schedule.decay_ratio or 0.1)
    decay = min(decay, max(1, total - warmup))
    optimizer = torch.optim.SGD([torch.zeros(())])
    if name == "wsd":
        shape = "1-sqrt" if schedule.decay_shape == "one_minus_sqrt" else schedule.decay_shape
        scheduler = transformers.get_wsd_schedule(
            optimizer, warmup, decay, total, decay_type=shape or "linear"
        )
    else:
        name = "constant_with_warmup" if name == "constant" else name
        scheduler = transformers.get_scheduler(name, optimizer, warmup, total)
    (factor,) = scheduler.lr_lambdas
    peaks = {1: config.optimizer.lr}
    peaks |= {p.start_step: p.optimizer.lr for p in config.phases if p.optimizer.lr is not None}

    def rate(step: int) -> float:
        peak = peaks[max(start for start in peaks if start <= step)]
        lowest = floor if step > warmup else 0
        return float(peak * (lowest + (1 - lowest) * factor(step - 1)))

    return rate, [*peaks, warmup, total - decay, total]


def _part_of(count: int, ratio: float, divisor: int = 1) -> int:
    return math.ceil(Decimal(str(ratio)) * count / divisor)
