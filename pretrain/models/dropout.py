"""Dropout whose mask is drawn first and applied later.

Masks are drawn outside compiled code. So `execution.compile` does not change them, and a forward
pass that is repeated with the same seed gets the same masks whether or not it records a graph.

On a CPU each entry uses 16 random bits; torch draws 64, and takes 10 times as long. The bits
are seeded from torch's generator, so whatever seeds or restores that generator covers them too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

LEVELS = 1 << 16
# The names that transformers' configs have for the dropout rates of an encoder.
DROPOUT_FIELDS = (
    "hidden_dropout_prob",
    "attention_probs_dropout_prob",
    "embedding_dropout",
    "attention_dropout",
    "mlp_dropout",
    "dropout",
    "activation_dropout",
)


class DropoutMask(NamedTuple):
    kept: Tensor | None = None  # None means that nothing is dropped.
    scale: float = 1.0

    def apply(self, values: Tensor) -> Tensor:
        return values if self.kept is None else (values * self.kept).mul_(self.scale)

    def add(self, residual: Tensor, values: Tensor) -> Tensor:
        """Return residual + dropout(values)."""
        # The compiler cannot recompute `addcmul`, and would store more for the backward pass.
        if self.kept is None or torch.compiler.is_compiling():
            return residual + self.apply(values)
        return torch.addcmul(residual, values, self.kept, value=self.scale)


def rate_of(module: Any) -> float:
    """Return a dropout module's current rate. It is zero for `Identity` and for None."""
    return float(module.p) if isinstance(module, torch.nn.Dropout) and module.training else 0.0


def draw_mask(shape: Sequence[int], rate: float, device: torch.device) -> DropoutMask:
    """On a CPU the rate is rounded to a multiple of 1/65536, and the scale matches that rate."""
    if not rate:
        return DropoutMask()
    dropped_levels = round(rate * LEVELS)
    if device.type != "cpu" or not 0 < dropped_levels < LEVELS:
        kept = torch.empty(shape, dtype=torch.bool, device=device).bernoulli_(1 - rate)
        return DropoutMask(kept, 1 / (1 - rate) if rate < 1 else 0.0)
    count, seed = int(np.prod(shape)), torch.randint(2**62, (1,)).numpy()
    bits = np.random.SFC64(seed).random_raw((count + 3) // 4).view(np.uint16)[:count]
    # torch multiplies by bytes three times as fast as by booleans.
    kept = torch.from_numpy((bits >= dropped_levels).view(np.uint8)).view(*shape)
    return DropoutMask(kept, LEVELS / (LEVELS - dropped_levels))


def dropout(values: Tensor, rate: float) -> Tensor:
    return draw_mask(values.shape, rate, values.device).apply(values)


class Dropout(torch.nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, rate_of(self))
