"""An allgather of rows, whose backward pass gives the gradient that a single device would."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pretrain.distributed.group import Group


def gather_views(
    views: Mapping[str, Mapping[int, Tensor]], group: Group, name: str, like: Tensor
) -> tuple[dict[str, Tensor], dict[str, dict[int, slice]]]:
    """For each view, return all workers' parts concatenated by index, and each part's slice.

    All views share two collectives. A worker may have no part, so `like` sets dtype and device.
    """
    local = {view: [(n, list(part.shape)) for n, part in views[view].items()] for view in views}
    by_rank = group.gather_values(f"{name} shapes", local)
    shapes: dict[str, list[int]] = {}
    slices: dict[str, dict[int, slice]] = {view: {} for view in views}
    for view in views:
        parts, row_count = sorted(part for theirs in by_rank for part in theirs[view]), 0
        for index, (rows, *_) in parts:
            slices[view][index] = slice(row_count, row_count + rows)
            row_count += rows
        shapes[view] = [row_count, *(parts[0][1][1:] if parts else [])]
    sizes = [math.prod(shape) for shape in shapes.values()]
    message = like.new_zeros(sum(sizes))
    joined = {v: part.view(shapes[v]) for v, part in zip(views, message.split(sizes), strict=True)}
    for view in views:
        for index, part in views[view].items():
            joined[view][slices[view][index]] = part.detach()
    group.sum_in_place({name: message})  # Each row is zero on all workers but one.
    return {view: rows.detach() for view, rows in joined.items()}, slices


def gather(rows: Tensor, group: Group, name: str = "gather") -> tuple[Tensor, slice]:
    """Return every worker's `rows` in order of rank, and the slice that holds this worker's.

    The gradient of each row is summed over the workers that used it, where `hvd.allgather` would
    average it. Workers may have any number of rows, even none, but all must call this and then run
    backward through the result. Give each gather of a step a different `name`.
    """
    like = rows.new_empty(0, dtype=torch.promote_types(rows.dtype, torch.float32))
    by_view, slices = gather_views({name: {group.rank: rows}}, group, name, like)
    # This makes a worker take part in the backward sum even if its rows need no gradient.
    joined, local = by_view[name].requires_grad_(), slices[name][group.rank]
    return _SumGradient.apply(rows, joined, local, group, name).to(rows.dtype), local


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, joined: Tensor, local: slice, group: Group, name: str
    ) -> Tensor:
        ctx.local, ctx.group, ctx.label = local, group, f"{name} gradient"
        return joined.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        summed = gradients[0].clone(memory_format=torch.contiguous_format)
        ctx.group.sum_in_place({ctx.label: summed})
        return summed[ctx.local], None, None, None, None
