"""Muon (Jordan et al., 2024) for the hidden matrices, and AdamW for all other parameters.

Muon orthogonalizes each matrix's momentum. The step is scaled as by Liu et al. (2025), so that it
is about as large as AdamW's, and one learning rate serves both.

Every worker has the same gradient and keeps every momentum, so a checkpoint does not depend on the
worker count. Only the orthogonalization, which is nearly all of the cost, is divided among them.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from pretrain.config.optimizers import MuonConfig
from pretrain.data.sampler.order import assign_to_workers
from pretrain.distributed.group import Group, SingleWorker
from pretrain.distributed.shared_memory import SumBuffer
from pretrain.errors import SettingError
from pretrain.models.linear import multiply, onednn_is_faster
from pretrain.optim.adamw import ADAM_SLOTS, FusedAdamW
from pretrain.optim.parameter_groups import head_matrices, hidden_matrices, weight_decay_groups

ADAMW_STEP_SIZE = 0.2  # The usual root mean square of AdamW's step, at a learning rate of 1.
MOMENTUM = "momentum_buffer"
ITERATIONS = 5
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
GRAM_ITERATIONS = 3  # With more in a row on one Gram matrix, its rounding errors would show.
BATCH_ENTRIES = 1 << 24  # The iteration holds about six tensors of this size.


def build(options: MuonConfig, module: torch.nn.Module) -> torch.optim.Optimizer:
    hidden = hidden_matrices(module)
    if not hidden and any(isinstance(m, torch.nn.Conv1d) for m in module.modules()):
        raise SettingError(
            "optimizer.name",
            "muon trains the matrices of linear layers, and this model's layers are made of "
            "convolutions. Set this key to adamw.",
        )
    hidden |= head_matrices(module) if options.includes_head else set()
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
        shapes = (sorted(matrix.shape) for matrix in matrices)
        costs = [short**2 * (2 * short + long) for short, long in shapes]  # About FLOPs / 10.
        self._workers = workers
        self._owned = {matrices[n] for n in assign_to_workers(costs, workers.size)[workers.rank]}
        self._buffer: SumBuffer | None = None

    def required_slots(self, group: dict[str, Any]) -> tuple[str, ...]:
        return (MOMENTUM,) if group["is_hidden"] else ADAM_SLOTS

    def _step_group(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        if not group["is_hidden"]:
            lr = group["lr"] * group["adamw_lr_ratio"]
            return self._adamw_step(parameters, parameters, group, lr, group["weight_decay"])
        # This is the first group, and nothing changes until the exchange has succeeded. So if a
        # worker is lost in it, the others still hold exactly the state of the step before.
        directions = self._exchange_directions(parameters, group["momentum"])
        momenta = [self.state[m].setdefault(MOMENTUM, self._momentum_of(m)) for m in parameters]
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
        directions = {m: part.view_as(m) for m, part in zip(matrices, parts, strict=True)}
        for batch in batches([matrix for matrix in matrices if matrix in self._owned]):
            # Adding to zero turns -0.0 into 0.0, as the sum over several workers would.
            torch._foreach_add_([directions[m] for m in batch], self._directions(batch, momentum))
        self._buffer.sum_in_place("muon directions")
        if not self._buffer.tensor.is_cpu:
            # When NCCL is aborted, Horovod can report a partial sum as done. This call then fails.
            self._workers.sum_in_place({"muon outcome": torch.zeros(1)})
        return list(directions.values())

    def _directions(self, batch: list[Tensor], momentum: float) -> tuple[Tensor, ...]:
        gradients = torch.stack([matrix.grad for matrix in batch if matrix.grad is not None])
        previous = torch.stack([self._momentum_of(matrix) for matrix in batch])
        # Nesterov's (1 - b) g + b m, where the new momentum m is (1 - b) g + b * previous.
        orthogonal = orthogonalize(gradients.lerp_(previous, momentum**2))
        return orthogonal.mul_(ADAMW_STEP_SIZE * math.sqrt(max(batch[0].shape))).unbind()

    def _momentum_of(self, matrix: Tensor) -> Tensor:
        state: dict[str, Tensor] = self.state.get(matrix, {})
        return state[MOMENTUM] if state else torch.zeros_like(matrix)


def batches(matrices: list[Tensor]) -> Iterator[list[Tensor]]:
    """On a GPU, matrices of one shape share their kernels. A CPU's cache is better with one."""
    for shape in dict.fromkeys(matrix.shape for matrix in matrices):
        alike = [matrix for matrix in matrices if matrix.shape == shape]
        # A product may round differently for each batch size, and so for each worker count.
        # Bitwise mode, which asks a GPU for deterministic algorithms, therefore does not batch.
        is_single = alike[0].is_cpu or torch.are_deterministic_algorithms_enabled()
        size = 1 if is_single else math.ceil(BATCH_ENTRIES / shape.numel())
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def orthogonalize(matrices: Tensor) -> Tensor:
    """The Newton-Schulz iteration, which moves each stacked matrix's singular values close to 1.

    It magnifies small singular values, and their rounding errors, up to 485 times. In bf16 or TF32
    a step would therefore depend visibly on the order of the gradient's sum, and so on the worker
    count.
    """
    _, rows, columns = matrices.shape
    if rows > columns:
        return orthogonalize(matrices.mT).mT
    in_a_row = GRAM_ITERATIONS if columns > 1.5 * rows else 1  # A squarer one would save nothing.
    # In float64, tiny squares do not underflow.
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True, dtype=torch.float64)
    wide: Tensor = matrices / norms.to(matrices.dtype).clamp_min(torch.finfo(matrices.dtype).tiny)
    with torch.autocast(wide.device.type, enabled=False), ExitStack() as stack:
        if wide.is_cuda and torch.backends.cuda.matmul.allow_tf32:
            torch.backends.cuda.matmul.allow_tf32 = False
            stack.callback(setattr, torch.backends.cuda.matmul, "allow_tf32", True)
        for left in range(ITERATIONS, 0, -in_a_row):
            wide = _iterate(wide, min(left, in_a_row))
    return wide


def _iterate(wide: Tensor, count: int) -> Tensor:
    """Take `count` iterations X = (a + P) X, where P = b S + c S S and S = X X'.

    They turn the small Gram matrix S into (a + P) S (a + P), so X itself is multiplied only once,
    by the product of their factors. That product is kept as a ** count + `rest`.
    """
    a, b, c = COEFFICIENTS
    gram = multiply(wide[0], wide[0])[None] if _suits_onednn(wide) else torch.bmm(wide, wide.mT)
    rest = polynomial = _add_product(gram, gram, gram, beta=b, alpha=c)
    for done in range(1, count):
        half = _add_product(gram, polynomial, gram, beta=a)
        gram = _add_product(half, half, polynomial.mT, beta=a)
        polynomial = _add_product(gram, gram, gram, beta=b, alpha=c)
        rest = _add_product(rest, polynomial, rest, beta=a).add_(polynomial, alpha=a**done)
    if wide.is_contiguous():
        return _add_product(wide, rest, wide, beta=a**count)
    # A transposed matrix keeps its layout, which saves a slow copy.
    return _add_product(wide.mT, wide.mT, rest.mT, beta=a**count).mT


def _add_product(
    base: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float = 1
) -> Tensor:
    """beta * base + alpha * left @ right, for stacks of matrices."""
    if not _suits_onednn(base):
        return torch.baddbmm(base, left, right, beta=beta, alpha=alpha)
    product = multiply(left[0], right[0].T)[None]
    return (product if alpha == 1 else product.mul_(alpha)).add_(base, alpha=beta)


def _suits_onednn(stack: Tensor) -> bool:
    return len(stack) == 1 and stack.is_cpu and onednn_is_faster()
