"""ESM-1b and ESM-2 (Lin et al., 2023): norms before the blocks, and rotary positions in ESM-2."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from pretrain.models.architectures.base import Architecture, Layers, Requirement, Tokens
from pretrain.models.architectures.bert import roberta_features
from pretrain.models.layer import Layer

USUAL_MASKED_SHARE = 0.15 * 0.8  # transformers has this share fixed.


def _roles(layer: Any) -> Layer:
    attention, output = layer.attention.self, layer.attention.output
    return Layer(
        projections=[attention.query, attention.key, attention.value],
        head_size=attention.attention_head_size,
        scale=attention.attention_head_size**-0.5,
        attention_rate=attention.dropout if attention.training else 0.0,
        attention_output=output.dense,
        attention_norm=layer.attention.LayerNorm,
        mlp_inputs=[layer.intermediate.dense],
        activation=F.gelu,
        mlp_output=layer.output.dense,
        mlp_norm=layer.LayerNorm,
        norms_first=True,
        dropouts=(output.dropout, None, layer.output.dropout),
    )


def _embed(base: Any, tokens: Tokens) -> Any:
    embeddings, layout = base.embeddings, tokens.layout
    if not (embeddings.token_dropout and layout.is_packed):
        return embeddings(tokens.ids, tokens.mask, tokens.positions)
    # Token dropout scales by the share of masked tokens, which transformers would take by row.
    is_masked = tokens.ids == embeddings.mask_token_id
    factors = (1 - USUAL_MASKED_SHARE) / (1 - layout.share_in_span(is_masked))
    words: Tensor = embeddings.word_embeddings(tokens.ids)
    words = words * factors.masked_fill(is_masked, 0)[..., None]
    return embeddings(position_ids=tokens.positions, inputs_embeds=words)


ARCHITECTURE = Architecture(
    float64_tolerance=1e-6,  # transformers always rotates the queries and keys in float32.
    positions_follow_padding_id=True,
    requirements=(Requirement("is_folding_model", False, "ESMFold predicts no tokens"),),
    # transformers would save a new model's norms under other names than a resumed one's.
    prepare=lambda network: vars(network).setdefault("_weight_conversions", []),
    note="ESM-1b and ESM-2 have this type.",
    layers=Layers("encoder.layer", _roles, _embed, final_norm="encoder.emb_layer_norm_after"),
    head_features=roberta_features,
    output_parameters=lambda model: (model.lm_head.decoder.weight, model.lm_head.bias),
)
