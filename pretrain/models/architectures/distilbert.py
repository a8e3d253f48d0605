"""DistilBERT (Sanh et al., 2019): BERT's layers under other names, and no token types."""

from typing import Any

from pretrain.models.architectures.base import PLAIN_DROPOUT_NAMES, Architecture, Layers
from pretrain.models.dropout import rate_of
from pretrain.models.layer import Layer


def _roles(layer: Any) -> Layer:
    attention, mlp = layer.attention, layer.ffn
    return Layer(
        projections=[attention.q_lin, attention.k_lin, attention.v_lin],
        head_size=attention.attention_head_size,
        scale=attention.scaling,
        attention_rate=rate_of(attention.dropout),
        attention_output=attention.out_lin,
        attention_norm=layer.sa_layer_norm,
        mlp_inputs=[mlp.lin1],
        activation=mlp.activation,
        mlp_output=mlp.lin2,
        mlp_norm=layer.output_layer_norm,
        dropouts=(None, None, mlp.dropout),
    )


ARCHITECTURE = Architecture(
    field_names={"intermediate_size": ("hidden_dim",), **PLAIN_DROPOUT_NAMES},
    layers=Layers("transformer.layer", _roles),
    head_features=lambda model, hidden: model.vocab_layer_norm(
        model.activation(model.vocab_transform(hidden))
    ),
)
