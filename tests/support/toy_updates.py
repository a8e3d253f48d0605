"""The update on 3 workers, with losses simple enough to work out the right answer by hand."""

from dataclasses import dataclass

import torch

from pretrain.api import LossScale, Update, gather


@dataclass
class Tokens:
    count: int
    slope: float = 1.0

    @property
    def counts(self):
        return {"term": self.count}


def _scalars(count, dtype=torch.float64):
    return [torch.nn.Parameter(torch.ones((), dtype=dtype)) for _ in range(count)]


def uneven_counts(group, normalization):
    """Workers hold 1, 7 and 100 tokens, whose losses are 1, 2 and 3 times the weight."""
    (weight,) = _scalars(1)
    update = Update([weight], group, {"term": 1.0}, None, normalization)
    local = Tokens([1, 7, 100][group.rank], slope=group.rank + 1.0)
    result = update.compute([local], lambda m: {"term": m.count * m.slope * weight})
    return result.loss, weight.grad.item()


def norms_three_and_four(group):
    first, second = _scalars(2)
    update = Update([first, second, first], group, {"term": 1.0}, max_norm=1.0)
    result = update.compute([Tokens(2)], lambda m: {"term": m.count * (3 * first + 4 * second)})
    return result.grad_norm, first.grad.item(), second.grad.item()


def partly_used_parameters(group):
    everywhere, on_one, nowhere = parameters = _scalars(3)
    optimizer = torch.optim.SGD(parameters, lr=1.0, weight_decay=0.5)
    update = Update(parameters, group, {"term": 1.0}, max_norm=None)
    update.compute(
        [Tokens(1)], lambda m: {"term": everywhere + (3 * on_one if group.rank == 2 else 0)}
    )
    optimizer.step()
    return everywhere.item(), on_one.item(), nowhere.item()


def overflow_on_one_worker(group):
    """Worker 1's fp16 gradient is 8 times the scale, and fp16 ends at 65504."""
    (weight,) = _scalars(1, torch.float32)
    update = Update([weight], group, {"term": 1.0}, None, loss_scale=LossScale(2.0**15))
    attempts = []

    def losses(tokens):
        attempts.append(tokens)
        return {"term": (weight.half() * tokens.slope).float()}

    update.compute([Tokens(1, slope=8.0 if group.rank == 1 else 0.5)], losses)
    return len(attempts), update.loss_scale.scale, weight.grad.item()


def nan_on_one_worker(group):
    (weight,) = _scalars(1)
    update = Update([weight], group, {"term": 1.0}, loss_scale=LossScale(4.0))
    slope = float("nan") if group.rank == 1 else 1.0
    result = update.compute([Tokens(1, slope)], lambda m: {"term": m.slope * weight})
    return result.is_finite, weight.grad, update.loss_scale.scale


def gathered_rows(group):
    """Workers hold 3, 1 and 0 rows. Worker r's loss is r + 1 times the sum of i * row i."""
    rows = torch.full(([3, 1, 0][group.rank], 2), group.rank + 1.0, requires_grad=group.rank < 2)
    all_rows, local = gather(rows, group)
    (all_rows.T * torch.arange(4.0) * (group.rank + 1)).sum().backward()  # A strided gradient.
    gradient = None if rows.grad is None else rows.grad[:, 0].tolist()
    return all_rows[:, 0].tolist(), (local.start, local.stop), gradient


def gather_with_an_empty_worker_under_local(group):
    (weight,) = _scalars(1)

    def losses(tokens):
        all_rows, _ = gather(weight.expand(tokens.count), group)
        return {"term": tokens.count * all_rows.sum()}

    Update([weight], group, {"term": 1.0}, None, "local").compute(
        [Tokens([3, 1, 0][group.rank])], losses
    )
    return weight.grad.item()
