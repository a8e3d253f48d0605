"""EuroBERT (Boizard et al., 2025): Llama's layers, with attention in both directions."""

from typing import Any

from pretrain.models.architectures.base import Architecture, Layers
from pretrain.models.layer import Layer


def _roles(layer: Any) -> Layer:
    attention, mlp = layer.self_attn, layer.mlp
    return Layer(
        projections=[attention.q_proj, attention.k_proj, attention.v_proj],
        head_size=attention.head_dim,
        scale=attention.scaling,
        attention_rate=attention.attention_dropout if attention.training else 0.0,
        attention_output=attention.o_proj,
        attention_norm=layer.input_layernorm,
        mlp_inputs=[mlp.gate_proj, mlp.up_proj],
        activation=mlp.act_fn,
        mlp_output=mlp.down_proj,
        mlp_norm=layer.post_attention_layernorm,
        norms_first=True,
    )


ARCHITECTURE = Architecture(
    float64_tolerance=1e-6,  # transformers always computes the norms in float32.
    layers=Layers(
        "layers", _roles, lambda base, tokens: base.embed_tokens(tokens.ids), final_norm="norm"
    ),
    head_features=lambda model, hidden: hidden,
)
