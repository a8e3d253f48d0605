"""Muon (Jordan et al., 2024) for the hidden matrices, and AdamW for all other parameters.

Muon orthogonalizes each matrix's momentum. The step is scaled as by Liu et al. (2025), so that it
is about as large as AdamW's, and one learning rate serves both.

Every worker has the same gradient and keeps every momentum, so a checkpoint does not depend on the
worker count. Only the orthogonalization, which is nearly all of the cost, is divided among them.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pretrain.config.optimizers import MuonConfig
from pretrain.distributed.group import Group, SingleWorker
from pretrain.distributed.shared_memory import SumBuffer
from pretrain.errors import SettingError
from pretrain.optim.adamw import ADAM_SLOTS, FusedAdamW
from pretrain.optim.parameter_groups import hidden_matrices, weight_decay_groups

ADAMW_STEP_SIZE = 0.2  # The usual root mean square of AdamW's step, at a learning rate of 1.
ITERATIONS = 5
COEFFICIENTS = (3.4445, -4.7750, 2.0315)


def build(options: MuonConfig, module: torch.nn.Module) -> torch.optim.Optimizer:
    hidden = hidden_matrices(module)
    if not hidden and any(isinstance(m, torch.nn.Conv1d) for m in module.modules()):
        raise SettingError(
            "optimizer.name",
            "muon trains the matrices of linear layers, and this model's layers are made of "
            "convolutions. Set this key to adamw.",
        )
    matrices, others = weight_decay_groups(module, options.weight_decay)
    groups = [
        matrices | {"params": [p for p in matrices["params"] if p in hidden], "is_hidden": True},
        matrices | {"params": [p for p in matrices["params"] if p not in hidden]},
        others,
    ]
    settings = options.model_dump(include={"lr", "momentum", "betas", "eps", "adamw_lr_ratio"})
    return Muon(groups, settings | {"bias_correction": True, "is_hidden": False})


class Muon(FusedAdamW):
    """The first parameter group has the hidden matrices. The other groups take AdamW's step."""

    def __init__(self, params: Any, defaults: dict[str, Any]) -> None:
        super().__init__(params, defaults)
        self.divide_work(SingleWorker())

    def divide_work(self, workers: Group) -> None:
        """From now on, all of these workers must take every step together."""
        matrices = self.param_groups[0]["params"]
        owners = assign_owners([orthogonalization_flops(m) for m in matrices], workers.size)
        self._workers = workers
        self._owned = {m for m, rank in zip(matrices, owners, strict=True) if rank == workers.rank}
        self._buffer: SumBuffer | None = None

    def required_slots(self, group: dict[str, Any]) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["is_hidden"] else ADAM_SLOTS

    def _step_group(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        if not group["is_hidden"]:
            lr = group["lr"] * group["adamw_lr_ratio"]
            return self._adamw_step(parameters, parameters, group, lr, group["weight_decay"])
        # This is the first group, and nothing changes until the exchange has succeeded. So if a
        # worker is lost in it, the others still hold exactly the state of the step before.
        directions = self._exchange_directions(parameters, group["momentum"])
        for matrix in parameters:
            if not self.state[matrix]:
                self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
        momenta = [self.state[matrix]["momentum_buffer"] for matrix in parameters]
        gradients = [matrix.grad for matrix in parameters if matrix.grad is not None]
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(parameters, directions, alpha=group["lr"])

    def _exchange_directions(self, matrices: list[Tensor], momentum: float) -> list[Tensor]:
        """Each worker fills in the directions of its own matrices, and an allreduce joins them."""
        sizes = [matrix.numel() for matrix in matrices]
        if self._buffer is None or len(self._buffer.tensor) != sum(sizes):
            first = matrices[0]
            self._buffer = SumBuffer(sum(sizes), first.dtype, first.device, self._workers)
        parts = self._buffer.tensor.zero_().split(sizes)
        directions = [part.view_as(matrix) for part, matrix in zip(parts, matrices, strict=True)]
        for matrix, direction in zip(matrices, directions, strict=True):
            if matrix in self._owned:
                # Adding to zero turns -0.0 into 0.0, as the sum over several workers would.
                direction += self._direction(matrix, momentum)
        self._buffer.sum_in_place("muon directions")
        if not self._buffer.tensor.is_cpu:
            # When NCCL is aborted, Horovod can report a partial sum as done. This call then fails.
            self._workers.sum_in_place({"muon outcome": torch.zeros(1)})
        return directions

    def _direction(self, matrix: Tensor, momentum: float) -> Tensor:
        assert matrix.grad is not None
        previous = self.state.get(matrix, {}).get("momentum_buffer")
        if previous is None:
            previous = torch.zeros_like(matrix)
        # Nesterov's (1 - b) g + b m, where the new momentum m is (1 - b) g + b * previous.
        look_ahead = matrix.grad.lerp(previous, momentum**2)
        return orthogonalize(look_ahead).mul_(ADAMW_STEP_SIZE * math.sqrt(max(matrix.shape)))


def assign_owners(costs: list[int], worker_count: int) -> list[int]:
    """The rank for each cost. From the largest down, each goes to the worker with the least."""
    loads, owners = [0] * worker_count, [0] * len(costs)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += costs[index]
    return owners


def orthogonalize(matrix: Tensor) -> Tensor:
    """The Newton-Schulz iteration, which moves a matrix's singular values close to 1.

    It magnifies small singular values, and their rounding errors, up to 485 times. In bf16 or TF32
    a step would therefore depend visibly on the order of the gradient's sum, and so on the worker
    count. It takes one matrix, since a batched product may round differently for each batch size.
    """
    a, b, c = COEFFICIENTS
    is_tall = matrix.shape[0] > matrix.shape[1]
    norm = torch.linalg.vector_norm(matrix, dtype=torch.float64)  # Tiny squares do not underflow.
    wide = (matrix.T if is_tall else matrix).div(norm.clamp_min(torch.finfo(matrix.dtype).tiny))
    with _full_precision(matrix.device):
        for _ in range(ITERATIONS):
            gram = wide @ wide.T
            polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)
            wide = torch.addmm(wide, polynomial, wide, beta=a)
    return wide.T if is_tall else wide


def orthogonalization_flops(matrix: Tensor) -> int:
    short, long = sorted(matrix.shape)
    return ITERATIONS * 2 * short * short * (2 * long + short)


@contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    uses_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32
    if uses_tf32:
        torch.backends.cuda.matmul.allow_tf32 = False
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        if uses_tf32:
            torch.backends.cuda.matmul.allow_tf32 = True
