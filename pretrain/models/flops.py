"""Counts the FLOPs of a model's matrix multiplications in the forward and backward passes."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

# Counting them takes milliseconds, in which a GPU would wait at the start of each step.
_ENTRIES: WeakKeyDictionary[torch.nn.Module, int] = WeakKeyDictionary()


def training_flops(network: Any, lengths: NDArray[np.int64], head_ratio: float = 1.0) -> float:
    """The FLOPs for unpadded sequences, if the head runs on `head_ratio` of their tokens."""
    encoder = _matrix_entries(network.base_model)
    head = _matrix_entries(network) - encoder
    pooler = getattr(network.base_model, "pooler", None)  # It runs on one token per row.
    per_token = encoder - (_matrix_entries(pooler) if pooler else 0) + head_ratio * head
    if groups := getattr(getattr(network.base_model, "encoder", None), "albert_layer_groups", None):
        # ALBERT runs each group of layers several times.
        per_token += _matrix_entries(groups) * (network.config.num_hidden_layers / len(groups) - 1)
    per_pair = 2 * getattr(network.config, "hidden_size", 0)
    pair_count = _attention_pairs(network.config, lengths)
    # Each matrix entry costs 2 FLOPs in the forward pass and 4 in the backward pass.
    return 6 * (per_token * float(lengths.sum()) + per_pair * pair_count)


def _attention_pairs(config: Any, lengths: NDArray[np.int64]) -> float:
    """The number of query-key pairs that attention scores, summed over the layers."""
    pair_count = getattr(config, "num_hidden_layers", 0) * float(np.square(lengths).sum())
    for number, kind in enumerate(getattr(config, "layer_types", None) or []):
        if kind == "sliding_attention":
            layer = config.per_layer_config[number] if config.model_type == "neomme" else config
            # A local layer skips two triangles of the score matrix, one on each side of its window.
            sides = np.maximum(lengths - 1 - layer.sliding_window, 0)
            pair_count -= float((sides * (sides + 1)).sum())
    return float(pair_count)


def _matrix_entries(module: torch.nn.Module) -> int:
    if module not in _ENTRIES:
        kinds = (torch.nn.Linear, torch.nn.Conv1d)
        _ENTRIES[module] = sum(m.weight.numel() for m in module.modules() if isinstance(m, kinds))
    return _ENTRIES[module]
