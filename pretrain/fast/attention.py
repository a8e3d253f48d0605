"""Attention with our dropout. torch's fused CPU kernel has none, and its fallback is slow."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from pretrain.fast.dropout import dropout as drop

NAME = "sdpa_with_cpu_dropout"


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float = 1.0,
    **options: Any,
) -> Any:
    """An attention function as transformers defines them. The mask is true where a key counts."""
    if not dropout:
        fused = AttentionInterface()["sdpa"]
        return fused(module, query, key, value, attention_mask, scaling=scaling, **options)
    scores = (query * scaling) @ key.mT
    if attention_mask is not None:
        # Not -inf: under a sliding window, a padding position may have no key at all.
        excluded = scores.new_full((), torch.finfo(scores.dtype).min / 2)
        scores += torch.where(attention_mask, 0, excluded)
    return (drop(scores.softmax(dim=-1), dropout) @ value).transpose(1, 2), None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
