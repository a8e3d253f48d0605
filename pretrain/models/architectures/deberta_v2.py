"""DeBERTa-v2 and v3 (He et al., 2021): a token also attends to the others' relative positions."""

from typing import Any

import numpy as np
from torch import Tensor

from pretrain.models.architectures.base import Architecture, Layers, decoder_parameters
from pretrain.models.architectures.bert import bert_mlp, embed_with_types
from pretrain.models.attention import RelativePositions
from pretrain.models.dropout import dropout, rate_of
from pretrain.models.layer import Layer
from pretrain.models.linear import linear


def _scale(attention: Any) -> float:
    term_count = 1 + len({"c2p", "p2c"} & set(attention.pos_att_type))
    # The root is taken in float32, as in transformers.
    return 1 / float(np.sqrt(np.float32(attention.attention_head_size * term_count)))


def _roles(layer: Any) -> Layer:
    attention, output = layer.attention.self, layer.attention.output
    return Layer(
        projections=[attention.query_proj, attention.key_proj, attention.value_proj],
        head_size=attention.attention_head_size,
        scale=_scale(attention),
        attention_rate=rate_of(attention.dropout),
        attention_output=output.dense,
        attention_norm=output.LayerNorm,
        dropouts=(output.dropout, None, layer.output.dropout),
        **bert_mlp(layer),
    )


def _relative_positions(base: Any, distances: Tensor) -> list[RelativePositions]:
    from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

    encoder = base.encoder
    if not encoder.relative_attention:
        return [RelativePositions()] * len(encoder.layer)
    if (count := encoder.position_buckets) > 0:
        distances = make_log_bucket_position(distances, count, encoder.max_relative_positions)
    embeddings = encoder.get_rel_embedding()
    # DeBERTa's distance is the query's position less the key's.
    from_query, from_key = (
        (len(embeddings) // 2 + sign * distances.long()).clamp(0, len(embeddings) - 1)
        for sign in (-1, 1)
    )
    return [
        _tables(layer.attention.self, embeddings, from_query, from_key) for layer in encoder.layer
    ]


def _tables(
    attention: Any, embeddings: Tensor, from_query: Tensor, from_key: Tensor
) -> RelativePositions:
    embeddings = dropout(embeddings, rate_of(attention.pos_dropout))

    def table(term: str, name: str, rows: Tensor) -> Tensor | None:
        if term not in attention.pos_att_type:
            return None
        module = getattr(attention, name if attention.share_att_key else f"pos_{name}")
        projected = linear(embeddings.index_select(0, rows), module.weight, module.bias)
        by_head = projected.view(len(rows), -1, attention.attention_head_size).transpose(0, 1)
        return by_head * _scale(attention)

    return RelativePositions(
        keys=table("c2p", "key_proj", from_query), queries=table("p2c", "query_proj", from_key)
    )


def _head_features(model: Any, hidden: Tensor) -> Any:
    if model.legacy:
        return model.cls.predictions.transform(hidden)
    head = model.lm_predictions.lm_head
    return head.LayerNorm(head.transform_act_fn(head.dense(hidden)))


def _output_parameters(model: Any) -> tuple[Tensor, Tensor | None]:
    if model.legacy:
        return decoder_parameters(model)
    return model.get_input_embeddings().weight, model.lm_predictions.lm_head.bias


ARCHITECTURE = Architecture(
    why_first_layer_stays=lambda config: (
        "a convolution follows that one" if getattr(config, "conv_kernel_size", 0) else ""
    ),
    undeclared_fields={
        **dict.fromkeys(("embedding_size", "attention_head_size", "position_buckets"), int),
        "conv_kernel_size": int,
        "conv_groups": int,
        "conv_act": str,
        "norm_rel_ebd": str,
        "share_att_key": bool,
    },
    note="DeBERTa-v3 has this type too.",
    layers=Layers(
        "encoder.layer",
        _roles,
        embed_with_types,
        relative_positions=_relative_positions,
        # The largest v2 models have a convolution, which mixes neighbouring tokens.
        suits=lambda base: base.encoder.conv is None and base.z_steps <= 1,
    ),
    head_features=_head_features,
    output_parameters=_output_parameters,
)
