"""Random least-squares problems for the update, and their answers in closed form."""

from dataclasses import dataclass

import numpy as np
import torch

from pretrain.distributed.group import SingleWorker
from pretrain.update.step import Update


@dataclass
class Problem:
    weights: list  # Arrays of any shape.
    term_weights: dict
    # For each micro-batch and term, a matrix with a row per token. A token's loss is half the
    # square of that row times all the weights.
    micro_batches: list
    owners: np.ndarray  # Each micro-batch goes to this rank, modulo the worker count.
    max_norm: float | None
    normalization: str


def draw_problem(seed):
    rng = np.random.default_rng(seed)
    shapes = [rng.integers(1, 6, size=rng.integers(0, 4)) for _ in range(rng.integers(1, 5))]
    weights = [np.asarray(rng.normal(size=shape)) for shape in shapes]
    width = sum(array.size for array in weights)
    term_weights = {f"term{n}": 10 ** rng.uniform(-1, 2) for n in range(rng.integers(1, 4))}
    counts = {term: [0] if rng.random() < 0.15 else [0, 1, 7, 100] for term in term_weights}
    magnitude = 10.0 ** rng.choice([0, 0, 2, 5])  # The last is beyond the fixed point's range.
    micro_batches = [
        {t: magnitude * rng.normal(size=(rng.choice(counts[t]), width)) for t in term_weights}
        for _ in range(rng.integers(1, 9))
    ]
    max_norm = None if rng.random() < 0.2 else magnitude**2 * 10 ** rng.uniform(-2, 4)
    owners = rng.integers(0, 60, len(micro_batches))
    return Problem(
        weights, term_weights, micro_batches, owners, max_norm, rng.choice(["global", "local"])
    )


def closed_form(problem):
    """Compute the loss, the gradient's norm and the clipped gradient with NumPy alone."""
    weights = np.concatenate([array.ravel() for array in problem.weights])
    loss, gradient = 0.0, np.zeros_like(weights)
    for term, term_weight in problem.term_weights.items():
        matrices = [micro_batch[term] for micro_batch in problem.micro_batches]
        groups = matrices if problem.normalization == "local" else [np.concatenate(matrices)]
        for matrix in filter(len, groups):
            loss += term_weight * np.mean((matrix @ weights) ** 2) / 2 / len(groups)
            gradient += term_weight * matrix.T @ (matrix @ weights) / len(matrix) / len(groups)
    norm = np.linalg.norm(gradient)
    is_clipped = problem.max_norm is not None and norm > problem.max_norm
    return loss, norm, gradient * problem.max_norm / norm if is_clipped else gradient


@dataclass
class Matrices:
    by_term: dict

    @property
    def counts(self):
        return {term: len(matrix) for term, matrix in self.by_term.items()}


def _solve(problem, group, bitwise):
    parameters = [torch.nn.Parameter(torch.tensor(array)) for array in problem.weights]

    def summed_losses(local):
        flat = torch.cat([parameter.flatten() for parameter in parameters])
        return {t: (torch.tensor(m) @ flat).square().sum() / 2 for t, m in local.by_term.items()}

    update = Update(
        parameters,
        group,
        problem.term_weights,
        problem.max_norm,
        problem.normalization,
        bitwise=bitwise,
    )
    assigned = zip(problem.micro_batches, problem.owners, strict=True)
    local = [Matrices(matrices) for matrices, owner in assigned if owner % group.size == group.rank]
    result = update.compute(local, summed_losses)
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    return result.loss, result.grad_norm, torch.cat([g.flatten() for g in gradients]).tolist()


def solve_all(group, seed_count):
    """Solve each problem in floats, in fixed point, and in fixed point on one worker."""
    modes = [(group, False), (group, True), (SingleWorker(), True)]
    return [[_solve(draw_problem(seed), *mode) for mode in modes] for seed in range(seed_count)]


def extreme_gradient(group, slopes, bitwise):
    """Update one float32 weight, whose gradient on each worker is that worker's slope."""
    weight = torch.nn.Parameter(torch.zeros(()))
    weight.register_hook(lambda gradient: gradient * float(slopes[group.rank]))
    update = Update([weight], group, {"term": 1.0}, max_norm=None, bitwise=bitwise)
    result = update.compute([Matrices({"term": [0]})], lambda _: {"term": weight + 0})
    return result.is_finite, None if weight.grad is None else weight.grad.item()
