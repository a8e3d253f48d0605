"""Decides which parameters get weight decay, and which are hidden matrices."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


def weight_decay_groups(module: torch.nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Two groups: the matrices, and then the biases and normalization gains, which do not decay."""
    return [
        {"params": [p for p in module.parameters() if p.ndim >= 2], "weight_decay": weight_decay},
        {"params": [p for p in module.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]


def hidden_matrices(module: torch.nn.Module) -> set[Tensor]:
    """The trained matrices in the stack of layers of each transformers model within `module`.

    That leaves out embeddings and their projections, poolers, heads, and an objective's own layers.
    """
    encoders = {m.base_model for m in module.modules() if isinstance(m, PreTrainedModel)}
    stacks = [m for encoder in encoders for m in encoder.modules() if isinstance(m, nn.ModuleList)]
    tables = {m.weight for m in module.modules() if isinstance(m, nn.Embedding)}
    in_stacks = {parameter for stack in stacks for parameter in stack.parameters()}
    return {p for p in in_stacks - tables if p.ndim == 2 and p.requires_grad}


def head_matrices(module: torch.nn.Module) -> set[Tensor]:
    """The square matrices with which a head transforms the hidden states before it scores them."""
    models = [m for m in module.modules() if isinstance(m, PreTrainedModel)]
    in_heads = {p for m in models for p in set(m.parameters()) - set(m.base_model.parameters())}
    return {p for p in in_heads if p.ndim == 2 and p.shape[0] == p.shape[1] and p.requires_grad}
