"""MPNet (Song et al., 2020): BERT's layers, and a learned attention bias for each distance."""

from typing import Any

from torch import Tensor

from pretrain.models.architectures.base import Architecture, Layers
from pretrain.models.architectures.bert import bert_mlp, roberta_features
from pretrain.models.attention import RelativePositions
from pretrain.models.dropout import rate_of
from pretrain.models.layer import Layer


def _roles(layer: Any) -> Layer:
    attention = layer.attention.attn
    return Layer(
        projections=[attention.q, attention.k, attention.v],
        head_size=attention.attention_head_size,
        scale=attention.attention_head_size**-0.5,
        attention_rate=rate_of(attention.dropout),
        attention_output=attention.o,
        attention_norm=layer.attention.LayerNorm,
        dropouts=(layer.attention.dropout, None, layer.output.dropout),
        **bert_mlp(layer),
    )


def _relative_positions(base: Any, distances: Tensor) -> list[RelativePositions]:
    encoder = base.encoder
    bias = encoder.relative_attention_bias(encoder.relative_position_bucket(distances))
    return [RelativePositions(bias=bias.T[..., None])] * len(encoder.layer)


ARCHITECTURE = Architecture(
    positions_follow_padding_id=True,
    fixed_padding_id=1,
    layers=Layers("encoder.layer", _roles, relative_positions=_relative_positions),
    head_features=roberta_features,
)
