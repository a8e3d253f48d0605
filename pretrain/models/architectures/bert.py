"""BERT (Devlin et al., 2019), and ELECTRA and RoBERTa, which have the same layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from pretrain.models.architectures.base import (
    PAD_BOS_EOS,
    Architecture,
    AttentionSettings,
    Layers,
    Rotation,
)
from pretrain.models.dropout import DropoutMask, rate_of
from pretrain.models.linear import bias_of, linear


class BertLayers(Layers):
    def stack(self, base: Any) -> Any:
        return base.encoder.layer

    def embed(
        self,
        base: Any,
        input_ids: Tensor,
        token_type_ids: Tensor | None,
        position_ids: Tensor | None,
    ) -> tuple[Tensor, list[Rotation]]:
        hidden = base.embeddings(
            input_ids=input_ids, token_type_ids=token_type_ids, position_ids=position_ids
        )
        if hasattr(base, "embeddings_project"):
            # Under autocast the projection returns 16 bits, but the layers expect float32.
            hidden = base.embeddings_project(hidden).to(hidden.dtype)
        return hidden.flatten(0, 1), [None] * len(self.stack(base))

    def before_attention(self, layer: Any, hidden: Tensor, rotation: Rotation) -> Tensor:
        # The weights are concatenated for one matrix multiplication, but stay separate parameters.
        attention = layer.attention.self
        parts = (attention.query, attention.key, attention.value)
        weight, bias = torch.cat([p.weight for p in parts]), torch.cat([bias_of(p) for p in parts])
        return linear(hidden, weight, bias).view(len(hidden), 3, attention.num_attention_heads, -1)

    def attention_settings(self, layer: Any) -> AttentionSettings:
        attention = layer.attention.self
        return AttentionSettings(attention.scaling, rate_of(attention.dropout))

    def dropouts(self, layer: Any) -> list[tuple[Any, int]]:
        blocks = (layer.attention.output, layer.output)
        return [(block.dropout, block.dense.out_features) for block in blocks]

    def after_attention(
        self, layer: Any, hidden: Tensor, attended: Tensor, masks: Sequence[DropoutMask]
    ) -> Tensor:
        first, middle, last = layer.attention.output, layer.intermediate, layer.output
        hidden = _add_and_normalize(first, attended, masks[0], hidden)
        inner = middle.intermediate_act_fn(linear(hidden, middle.dense.weight, middle.dense.bias))
        return _add_and_normalize(last, inner, masks[1], hidden)

    def finish(self, base: Any, hidden: Tensor) -> Tensor:
        return hidden

    def output(self, base: Any, hidden: Tensor) -> Any:
        pooler = getattr(base, "pooler", None)
        return BaseModelOutputWithPoolingAndCrossAttentions(
            last_hidden_state=hidden, pooler_output=None if pooler is None else pooler(hidden)
        )


def _add_and_normalize(block: Any, rows: Tensor, mask: DropoutMask, residual: Tensor) -> Tensor:
    summed = mask.add(residual, linear(rows, block.dense.weight, block.dense.bias))
    normalized: Tensor = block.LayerNorm(summed)
    return normalized


BERT = Architecture(
    vocabulary_head=lambda model, hidden: model.cls.predictions(hidden),
    special_ids=(("pad_token_id", "pad_id"),),
    layers=BertLayers(),
    head_features=lambda model, hidden: model.cls.predictions.transform(hidden),
)
# ELECTRA (Clark et al., 2020) has embeddings that can be narrower than its layers.
ELECTRA = replace(
    BERT,
    vocabulary_head=lambda model, hidden: model.generator_lm_head(
        model.generator_predictions(hidden)
    ),
    head_features=lambda model, hidden: model.generator_predictions(hidden),
)
# RoBERTa (Liu et al., 2019) has other position ids.
ROBERTA = replace(
    BERT,
    vocabulary_head=lambda model, hidden: model.lm_head(hidden),
    special_ids=PAD_BOS_EOS,
    positions_follow_padding_id=True,
    head_features=lambda model, hidden: model.lm_head.layer_norm(
        F.gelu(model.lm_head.dense(hidden))
    ),
)
