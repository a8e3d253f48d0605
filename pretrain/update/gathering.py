"""Gathering rows from all workers, with the gradient that one device would send back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pretrain.distributed.group import Group


def gather_parts(
    parts: Mapping[int, Tensor], group: Group, name: str, like: Tensor
) -> tuple[Tensor, dict[int, slice]]:
    """All workers' numbered parts, joined in order of number, and where each one lies.

    A worker may have no part, so the type and device are those of `like`.
    """
    own_shapes = [(number, list(part.shape)) for number, part in parts.items()]
    shapes = dict(
        pair for pairs in group.gather_values(f"{name} shapes", own_shapes) for pair in pairs
    )
    places, row_count = {}, 0
    for number in sorted(shapes):
        places[number] = slice(row_count, row_count + shapes[number][0])
        row_count += shapes[number][0]
    joined = like.new_zeros(row_count, *next(iter(shapes.values()), [0])[1:])
    for number, part in parts.items():
        joined[places[number]] = part.detach()
    group.sum_in_place({name: joined})  # Each row is zero on all workers but one.
    return joined, places


def gather(rows: Tensor, group: Group, name: str = "gather") -> tuple[Tensor, slice]:
    """Every worker's `rows`, in order of rank, and where this worker's lie among them.

    The gradient of each row is summed over the workers that used it, where `hvd.allgather` would
    average it. Workers may have any number of rows, even none, but all must call this and then run
    backward through the result. Give each gather of a step its own `name`.
    """
    like = rows.new_empty(0, dtype=torch.promote_types(rows.dtype, torch.float32))
    joined, places = gather_parts({group.rank: rows}, group, name, like)
    # This makes a worker take part in the backward sum even if its own rows need no gradient.
    joined.requires_grad_()
    own = places[group.rank]
    return _SumGradient.apply(rows, joined, own, group, name).to(rows.dtype), own


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, joined: Tensor, own: slice, group: Group, name: str
    ) -> Tensor:
        ctx.own, ctx.group, ctx.label = own, group, f"{name} gradient"
        return joined.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        summed = gradients[0].clone(memory_format=torch.contiguous_format)
        ctx.group.sum_in_place({ctx.label: summed})
        return summed[ctx.own], None, None, None, None
