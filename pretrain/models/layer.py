"""One transformer layer, computed from the modules of any model type that has a fast path.

A layer is split into the parts before and after attention. Those parts treat each token separately,
so they take [tokens, features] and need no rows or masks. One compiled graph therefore serves every
layer and every micro-batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pretrain.models.attention import Heads
from pretrain.models.dropout import DropoutMask, draw_mask, rate_of
from pretrain.models.linear import bias_of, linear


@dataclass(frozen=True, kw_only=True)
class Layer:
    """The modules of a transformers layer, by their roles."""

    projections: Sequence[Any]  # Of the queries, keys and values: one for each, or one for all.
    head_size: int
    scale: float  # Of the attention scores.
    attention_rate: float  # The dropout rate of the attention weights, at this moment.
    window: int | None = None
    rotation_kind: tuple[str, ...] = ()  # Further arguments for the model's `rotary_emb`.
    attention_output: Any
    attention_norm: Any
    mlp_inputs: Sequence[Any]  # In a gated MLP, the activation gets the first half of their output.
    activation: Callable[[Tensor], Tensor]
    mlp_output: Any
    mlp_norm: Any
    norms_first: bool = False  # Whether a norm comes before its block, or after the residual sum.
    # The dropout modules after `attention_output`, before `mlp_output` and after it, or None.
    dropouts: tuple[Any, Any, Any] = (None, None, None)

    def draw_masks(self, hidden: Tensor) -> list[DropoutMask]:
        widths = hidden.shape[1], self.mlp_output.in_features, hidden.shape[1]
        return [
            draw_mask((len(hidden), width), rate_of(module), hidden.device)
            for module, width in zip(self.dropouts, widths, strict=True)
        ]


class Rotation(NamedTuple):
    """Rotary position embeddings. The two halves of a head are the two coordinates that turn."""

    cosines: Tensor  # [tokens, 1, 1, head size / 2]
    sines: Tensor  # [tokens, 1, 2, head size / 2], negated for the first half.

    @classmethod
    def at(cls, columns: Tensor, tables: Sequence[Tensor]) -> "Rotation":
        """`tables` are transformers' cosines and sines, each [1, positions, head size]."""
        cosines, sines = (table[0, :, None, None].chunk(2, dim=3)[0] for table in tables)
        return cls(cosines[columns], torch.cat([-sines, sines], dim=2)[columns])

    def apply(self, heads: Tensor) -> Tensor:
        halves = heads.unflatten(2, (2, -1)).float()  # float32, as in transformers.
        turned = torch.addcmul(halves * self.cosines, halves.flip(2), self.sines)
        return turned.flatten(2).to(heads.dtype)


def before_attention(layer: Layer, hidden: Tensor, rotation: Rotation | None) -> Heads:
    rows = layer.attention_norm(hidden) if layer.norms_first else hidden
    heads = _project(rows, layer.projections).unflatten(1, (-1, layer.head_size))
    query_count = layer.attention_output.in_features // layer.head_size
    key_count = (heads.shape[1] - query_count) // 2
    query, key, value = heads.split([query_count, key_count, key_count], dim=1)
    if rotation:
        query, key = rotation.apply(query), rotation.apply(key)
    if key_count < query_count:
        key, value = (x.repeat_interleave(query_count // key_count, dim=1) for x in (key, value))
    return query, key, value


def after_attention(
    layer: Layer, hidden: Tensor, attended: Tensor, masks: Sequence[DropoutMask]
) -> Tensor:
    """The layer's output, in the dtype of its input `hidden`."""
    hidden = masks[0].add(hidden, _project(attended, [layer.attention_output]))
    if layer.norms_first:
        rows = layer.mlp_norm(hidden)
    else:
        rows = hidden = layer.attention_norm(hidden).to(hidden.dtype)
    inner = _project(rows, layer.mlp_inputs)
    if inner.shape[1] == layer.mlp_output.in_features:
        inner = layer.activation(inner)
    else:
        inner, gate = inner.chunk(2, dim=1)
        inner = layer.activation(inner) * gate
    hidden = masks[2].add(hidden, _project(masks[1].apply(inner), [layer.mlp_output]))
    return hidden if layer.norms_first else layer.mlp_norm(hidden).to(hidden.dtype)


def between_attentions(
    layer: Layer,
    hidden: Tensor,
    attended: Tensor,
    masks: Sequence[DropoutMask],
    following: Layer,
    rotation: Rotation | None,
) -> tuple[Tensor, Heads]:
    """This is one function so that the compiler can fuse a layer's end with the next's start."""
    hidden = after_attention(layer, hidden, attended, masks)
    return hidden, before_attention(following, hidden, rotation)


def _project(rows: Tensor, modules: Sequence[Any]) -> Tensor:
    """Several linear layers take one matrix multiplication, but stay separate parameters."""
    if len(modules) == 1:
        return linear(rows, modules[0].weight, modules[0].bias)
    has_bias = any(module.bias is not None for module in modules)
    bias = torch.cat([bias_of(module) for module in modules]) if has_bias else None
    return linear(rows, torch.cat([module.weight for module in modules]), bias)
