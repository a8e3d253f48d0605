"""The pooling and the dense layers of an embedding model, written plainly for one text."""

import math
from typing import Any

import torch
from torch import Tensor

from pretrain.objectives.contrastive.sentence_model import Dense, LayerNorm


def embed_text(head: Any, states: Tensor, view: str) -> Tensor:
    """`states` has no padding. Only the settings and the weights of `head` are used."""
    model = head.model
    states = states.to(torch.promote_types(states.dtype, torch.float32))
    first = min(head.skipped_tokens.get(view, 0), len(states) - 1)
    vector = torch.cat([_pool(states, first, mode) for mode in model.pooling])
    for config, layer in zip(model.layers.values(), head.layers, strict=True):
        weights = dict(layer.named_parameters())
        if isinstance(config, Dense):
            vector = _dense(vector, config, weights)
        elif isinstance(config, LayerNorm):
            centred = vector - vector.mean()
            scaled = centred / (centred.square().mean() + 1e-5).sqrt()
            vector = scaled * weights["norm.weight"] + weights["norm.bias"]
        else:
            vector = vector / vector.norm()
    vector = vector[: model.settings.truncate_dim]
    return vector.div(vector.norm())


def _pool(states: Tensor, first: int, mode: str) -> Tensor:
    """The tokens before `first` belong to a prompt that is left out."""
    kept = states[first:]
    if mode in ("cls", "lasttoken"):
        return kept[0 if mode == "cls" else -1]
    if mode == "max":
        return kept.max(dim=0).values
    if mode == "weightedmean":
        positions = torch.arange(first + 1, len(states) + 1).to(kept)
        return positions @ kept / positions.sum()
    return kept.sum(dim=0) / (len(kept) if mode == "mean" else math.sqrt(len(kept)))


def _dense(vector: Tensor, config: Dense, weights: dict[str, Tensor]) -> Tensor:
    activation = getattr(torch.nn, config.activation)()
    output: Tensor = activation(weights["linear.weight"] @ vector + weights.get("linear.bias", 0))
    if not config.use_residual:
        return output
    return output + (
        weights["residual.weight"] @ vector if "residual.weight" in weights else vector
    )
