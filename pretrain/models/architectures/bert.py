"""BERT (Devlin et al., 2019), and ELECTRA and RoBERTa, which have the same layers."""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from pretrain.models.architectures.base import PAD_BOS_EOS, Architecture, Layers, Tokens
from pretrain.models.dropout import rate_of
from pretrain.models.layer import Layer


def bert_mlp(layer: Any) -> dict[str, Any]:
    """The roles of the MLP's modules, whose names other model types have kept."""
    return {
        "mlp_inputs": [layer.intermediate.dense],
        "activation": layer.intermediate.intermediate_act_fn,
        "mlp_output": layer.output.dense,
        "mlp_norm": layer.output.LayerNorm,
    }


def _roles(layer: Any) -> Layer:
    attention, output = layer.attention.self, layer.attention.output
    return Layer(
        projections=[attention.query, attention.key, attention.value],
        head_size=attention.attention_head_size,
        scale=attention.scaling,
        attention_rate=rate_of(attention.dropout),
        attention_output=output.dense,
        attention_norm=output.LayerNorm,
        dropouts=(output.dropout, None, layer.output.dropout),
        **bert_mlp(layer),
    )


def embed_with_types(base: Any, tokens: Tokens) -> Tensor:
    hidden: Tensor = base.embeddings(
        input_ids=tokens.ids, token_type_ids=tokens.types, position_ids=tokens.positions
    )
    if hasattr(base, "embeddings_project"):  # ELECTRA's embeddings can be narrower than its layers.
        return base.embeddings_project(hidden).to(hidden.dtype)  # type: ignore[no-any-return]
    return hidden


def roberta_features(model: Any, hidden: Tensor) -> Any:
    return model.lm_head.layer_norm(F.gelu(model.lm_head.dense(hidden)))


BERT = Architecture(
    vocabulary_head=lambda model, hidden: model.cls.predictions(hidden),
    special_ids=(("pad_token_id", "pad_id"),),
    layers=Layers("encoder.layer", _roles, embed_with_types),
    head_features=lambda model, hidden: model.cls.predictions.transform(hidden),
)
# ELECTRA (Clark et al., 2020) has another head.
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
    head_features=roberta_features,
)
