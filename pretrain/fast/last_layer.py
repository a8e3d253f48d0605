"""The one departure from transformers' forward pass: a last layer that skips unmasked positions.

Nothing reads a masked LM's output there. The last layer needs their keys and values, and no more.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers import AttentionInterface

MODEL_TYPES = ("bert", "electra", "roberta")


def encode_at(encoder: Any, inputs: dict[str, Any], positions: Tensor) -> Tensor:
    """The last hidden states at `positions`: for each row, some places in the flattened batch.

    The attention mask in `inputs` must be four-dimensional, or None.
    """
    mask = inputs["attention_mask"]
    hidden = encoder.embeddings(inputs["input_ids"], token_type_ids=inputs.get("token_type_ids"))
    if hasattr(encoder, "embeddings_project"):
        hidden = encoder.embeddings_project(hidden)
    *layers, last = encoder.encoder.layer
    for layer in layers:
        hidden = layer(hidden, mask)

    attention = last.attention.self
    asking = hidden.flatten(0, 1).index_select(0, positions.flatten()).unflatten(0, positions.shape)
    query, key, value = (
        projected.unflatten(2, (attention.num_attention_heads, -1)).transpose(1, 2)
        for projected in (attention.query(asking), attention.key(hidden), attention.value(hidden))
    )
    rate = attention.dropout.p if attention.training else 0.0
    context, _ = AttentionInterface()[encoder.config._attn_implementation](
        attention, query, key, value, mask, dropout=rate, scaling=attention.scaling
    )
    output: Tensor = last.feed_forward_chunk(last.attention.output(context.flatten(2), asking))
    return output
