"""Dropout on the CPU from 16 random bits an entry, where torch draws 64 and takes 10 times as long.

The bits are seeded from torch's generator, so whatever seeds or replays that covers them too.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

LEVELS = 1 << 16


def dropout(values: Tensor, rate: float) -> Tensor:
    """The rate is rounded to a multiple of 1/65536, and the rest are scaled up to match."""
    dropped_levels = round(rate * LEVELS)
    if not 0 < dropped_levels < LEVELS:
        return torch.nn.functional.dropout(values, rate)
    count, seed = values.numel(), int(torch.randint(2**62, ()))
    bits = np.random.SFC64(seed).random_raw((count + 3) // 4).view(np.uint16)[:count]
    kept = torch.from_numpy((bits >= dropped_levels).view(np.uint8)).view(values.shape)
    result: Tensor = _Keep.apply(values, kept, LEVELS / (LEVELS - dropped_levels))
    return result


class Dropout(torch.nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input


class _Keep(torch.autograd.Function):
    """Holds a byte an entry for the backward pass, and not a float."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, kept: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(kept)
        ctx.scale = scale
        return _masked(values, kept, scale)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _masked(gradients[0], ctx.saved_tensors[0], ctx.scale), None, None


def _masked(values: Tensor, kept: Tensor, scale: float) -> Tensor:
    result = kept.to(values.dtype)  # A product of mixed types would not be vectorized.
    return torch.addcmul(values.new_zeros(()), result, values, value=scale, out=result)
