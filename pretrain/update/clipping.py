"""clip(x, c) = x * c / max(|x|, c), with one norm over all parameters."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pretrain.update.gradients import chunk_size


def gradient_norm(flat: Tensor) -> float:
    """In float64, where millions of squares neither overflow nor lose their small terms."""
    squares = [(wide := chunk.double()).dot(wide) for chunk in flat.split(chunk_size(flat))]
    return math.sqrt(torch.stack(squares).sum().item())


def clip_factor(norm: float, limit: float | None) -> float:
    # torch's clip_grad_norm_ adds 1e-6 to the norm, which would not scale with the worker count.
    return 1.0 if limit is None else limit / max(norm, limit)
