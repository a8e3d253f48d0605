"""The multiplications and additions in a model's matrix products, forward and backward."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def training_flops(network: Any, lengths: NDArray[np.int64], head_share: float = 1.0) -> float:
    """On rows of these lengths, without padding, with the head at `head_share` of the tokens."""
    encoder = _matrix_entries(network.base_model)
    head = _matrix_entries(network) - encoder
    pooler = getattr(network.base_model, "pooler", None)  # It sees one token a row.
    per_token = encoder - (_matrix_entries(pooler) if pooler else 0) + head_share * head
    config = network.config
    per_pair = 2 * getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0)
    # Two operations an entry, and the backward pass has two products for each of the forward's.
    return 6 * (per_token * float(lengths.sum()) + per_pair * float(np.square(lengths).sum()))


def _matrix_entries(module: torch.nn.Module) -> int:
    return sum(m.weight.numel() for m in module.modules() if isinstance(m, torch.nn.Linear))
