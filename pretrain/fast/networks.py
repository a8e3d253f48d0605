"""Switching a transformers model to the fast paths, in place. Its parameters stay as they are."""

from __future__ import annotations

from typing import Any

import torch

from pretrain.config.schema import ExecutionConfig
from pretrain.errors import SettingError
from pretrain.fast import attention, linear
from pretrain.fast.dropout import Dropout


def has_plain_attention(network: Any) -> bool:
    """Whether `model.config` has left attention as it comes: bidirectional, and by `sdpa`."""
    config = network.config
    is_causal = getattr(config, "is_decoder", False) or getattr(config, "is_causal", False)
    return config._attn_implementation in ("sdpa", attention.NAME) and not is_causal


def use_cpu_kernels(network: Any, precision: str) -> None:
    replacements: dict[type, type] = {torch.nn.Dropout: Dropout}
    if precision == "fp32":
        replacements[torch.nn.Linear] = linear.Linear
    for module in network.modules():
        module.__class__ = replacements.get(type(module), type(module))
    if has_plain_attention(network):
        network.config._attn_implementation = attention.NAME
    # Its gradient is then added row by row into the flat buffer, and never stands as a whole table.
    network.get_input_embeddings().sparse = True


def apply_choices(network: Any, execution: ExecutionConfig) -> None:
    """The settings that cost something, and so are off by default."""
    if execution.activation_checkpointing:
        if not network.supports_gradient_checkpointing:
            raise SettingError(
                "execution.activation_checkpointing",
                f"{type(network).__name__} does not support it. Set it to false.",
            )
        network.activation_checkpointing_enable()
    if execution.compile:
        # Layer by layer, so that one compiled graph serves them all, and every shape.
        for stack in network.modules():
            for layer in stack if isinstance(stack, torch.nn.ModuleList) else ():
                layer.compile(dynamic=True)
