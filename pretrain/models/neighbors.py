"""Initial attention biases with which a new ModernBERT looks at each token's neighbors.

A masked token has no content, so it must find its context by position. From random weights that
takes a long plateau. Under RoPE, a constant query and key give a score that depends only on the
distance, so the biases alone can put a peak at any offset. Training is free to move them.
"""

from itertools import cycle
from typing import Any

import torch

from pretrain.errors import SettingError

OFFSETS = (-1, 1, 0)  # Where the heads of a layer look, in turn.
PEAK_SCORE = 6.0
SLOWEST_FREQUENCY = 0.04  # A slower rotation cannot tell near tokens apart.
CONTENT_SCALE = 0.3  # Of the random weights of queries and keys, whose scores would blur the peak.


def check_has_biases(config: Any) -> None:
    if config.model_type != "modernbert" or not config.attention_bias:
        raise SettingError(
            "model.neighbor_init",
            "it sets the attention biases of a ModernBERT. Set model.architecture=modernbert and "
            "model.config.attention_bias=true, or set this key to false.",
        )


@torch.no_grad()
def attend_to_neighbors(base: Any) -> None:
    # The later layers must be free to find a repeated phrase anywhere in the row.
    for layer in base.layers[: len(base.layers) // 3 + 1]:
        projection, head_size = layer.attn.Wqkv, layer.attn.head_dim
        frequencies = getattr(base.rotary_emb, f"{layer.attention_type}_inv_freq").double()
        is_fast = frequencies >= SLOWEST_FREQUENCY
        radii = is_fast * (PEAK_SCORE * head_size**0.5 / is_fast.sum()).sqrt()
        queries, keys, _ = projection.bias.view(3, -1, 2, head_size // 2)
        for query, offset in zip(queries, cycle(OFFSETS)):
            angles = offset * frequencies
            query.copy_(radii * torch.stack([angles.cos(), angles.sin()]))
        keys[:, 0] = radii
        projection.weight[: 2 * projection.in_features] *= CONTENT_SCALE
