"""ModernBERT (Warner et al., 2024): rotary positions, local attention and gated MLPs."""

from collections.abc import Mapping
from typing import Any

from pretrain.models.architectures.base import PAD_BOS_EOS, Architecture, Layers
from pretrain.models.layer import Layer

# transformers 4 has global attention in every n-th layer, starting with the first, and one RoPE
# theta for each kind of layer. Version 5 lists the kind of each layer, and can scale the rotations.
_INTERVAL = "global_attn_every_n_layers"
_THETAS = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}
_DEFAULTS_IN_4 = {
    _INTERVAL: 3,
    "global_rope_theta": 160_000.0,
    "local_rope_theta": 10_000.0,
}


def _roles(layer: Any) -> Layer:
    attention, mlp = layer.attn, layer.mlp
    return Layer(
        projections=[attention.Wqkv],
        head_size=attention.head_dim,
        scale=attention.head_dim**-0.5,
        attention_rate=attention.attention_dropout if attention.training else 0.0,
        window=layer.config.sliding_window if layer.attention_type == "sliding_attention" else None,
        rotation_kind=(layer.attention_type,),
        attention_output=attention.Wo,
        attention_norm=layer.attn_norm,
        mlp_inputs=[mlp.Wi],
        activation=mlp.act,
        mlp_output=mlp.Wo,
        mlp_norm=layer.mlp_norm,
        norms_first=True,
        dropouts=(attention.out_drop, mlp.drop, None),
    )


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
    why_first_layer_stays=lambda config: "that one alone has no norm before its attention",
    transformers4_fields=_transformers4_fields,
    misread_fields=_misread_fields,
    layers=Layers(
        "layers", _roles, lambda base, tokens: base.embeddings(tokens.ids), final_norm="final_norm"
    ),
    head_features=lambda model, hidden: model.head(hidden),
)
