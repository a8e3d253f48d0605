"""ModernBERT (Warner et al., 2024): rotary positions, local attention and gated MLPs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from pretrain.models.architectures.base import (
    PAD_BOS_EOS,
    Architecture,
    AttentionSettings,
    Layers,
    Rotation,
)
from pretrain.models.dropout import DropoutMask
from pretrain.models.linear import linear

# transformers 4 has global attention in every n-th layer, starting with the first, and one RoPE
# theta for each kind of layer. Version 5 lists the kind of each layer, and can scale the rotations.
_INTERVAL = "global_attn_every_n_layers"
_THETAS = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}
_DEFAULTS_IN_4 = {
    _INTERVAL: 3,
    "global_rope_theta": 160_000.0,
    "local_rope_theta": 10_000.0,
}


class ModernBertLayers(Layers):
    def stack(self, base: Any) -> Any:
        return base.layers

    def embed(
        self,
        base: Any,
        input_ids: Tensor,
        token_type_ids: Tensor | None,
        position_ids: Tensor | None,
    ) -> tuple[Tensor, list[Rotation]]:
        hidden = base.embeddings(input_ids=input_ids)
        row_count, length = input_ids.shape
        if position_ids is None:
            position_ids = torch.arange(length, device=input_ids.device)[None]
        rotations: dict[str, Rotation] = {}
        for kind in set(base.config.layer_types):
            # Both halves of a head rotate by the same angles, so one half of each table is enough.
            cosines, sines = (
                table.chunk(2, dim=2)[0].repeat(row_count // len(table), 1, 1).flatten(0, 1)
                for table in base.rotary_emb(hidden, position_ids, kind)
            )
            rotations[kind] = cosines, sines
        return hidden.flatten(0, 1), [rotations[layer.attention_type] for layer in base.layers]

    def before_attention(self, layer: Any, hidden: Tensor, rotation: Rotation) -> Tensor:
        assert rotation is not None
        attention = layer.attn
        projected = linear(layer.attn_norm(hidden), attention.Wqkv.weight, attention.Wqkv.bias)
        queries_and_keys, values = projected.view(len(hidden), 3, -1, attention.head_dim).split(
            2, 1
        )
        first, second = queries_and_keys.float().chunk(2, dim=3)  # float32, as in transformers.
        cosines, sines = (table[:, None, None] for table in rotation)
        rotated = torch.cat([first * cosines - second * sines, second * cosines + first * sines], 3)
        return torch.cat([rotated.to(values.dtype), values], dim=1)

    def attention_settings(self, layer: Any) -> AttentionSettings:
        attention = layer.attn
        return AttentionSettings(
            attention.head_dim**-0.5,
            attention.attention_dropout if attention.training else 0.0,
            layer.config.sliding_window if layer.attention_type == "sliding_attention" else None,
        )

    def dropouts(self, layer: Any) -> list[tuple[Any, int]]:
        return [
            (layer.attn.out_drop, layer.attn.Wo.out_features),
            (layer.mlp.drop, layer.mlp.Wo.in_features),
        ]

    def after_attention(
        self, layer: Any, hidden: Tensor, attended: Tensor, masks: Sequence[DropoutMask]
    ) -> Tensor:
        attention, mlp = layer.attn, layer.mlp
        hidden = masks[0].add(hidden, linear(attended, attention.Wo.weight, attention.Wo.bias))
        inner, gate = linear(layer.mlp_norm(hidden), mlp.Wi.weight, mlp.Wi.bias).chunk(2, dim=1)
        return hidden + linear(masks[1].apply(mlp.act(inner) * gate), mlp.Wo.weight, mlp.Wo.bias)

    def finish(self, base: Any, hidden: Tensor) -> Tensor:
        normalized: Tensor = base.final_norm(hidden)
        return normalized

    def output(self, base: Any, hidden: Tensor) -> Any:
        return BaseModelOutput(last_hidden_state=hidden)


def _transformers4_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    kinds = fields["layer_types"]
    interval = next((n for n in range(1, len(kinds)) if kinds[n] == "full_attention"), len(kinds))
    thetas = {name: fields["rope_parameters"][kind]["rope_theta"] for kind, name in _THETAS.items()}
    return {_INTERVAL: interval, **thetas}


def _misread_fields(fields: Mapping[str, Any]) -> list[str]:
    values, kinds = _DEFAULTS_IN_4 | dict(fields), fields["layer_types"]
    names = []
    if any((n % values[_INTERVAL] == 0) != (k == "full_attention") for n, k in enumerate(kinds)):
        names.append("layer_types")
    rotations = {kind: fields["rope_parameters"][kind] for kind in kinds}
    if any(
        (rotation["rope_type"], rotation["rope_theta"]) != ("default", values[_THETAS[kind]])
        for kind, rotation in rotations.items()
    ):
        names.append("rope_parameters")
    return names


ARCHITECTURE = Architecture(
    vocabulary_head=lambda model, hidden: model.decoder(model.head(hidden)),
    special_ids=(*PAD_BOS_EOS, ("cls_token_id", "cls_id"), ("sep_token_id", "sep_id")),
    intermediate_ratio=1.5,
    float64_tolerance=1e-6,  # transformers always rotates the queries and keys in float32.
    transformers4_fields=_transformers4_fields,
    misread_fields=_misread_fields,
    layers=ModernBertLayers(),
    head_features=lambda model, hidden: model.head(hidden),
)
