"""What the masked objectives share: from a masked batch to the loss of its masked tokens."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pretrain.fast import last_layer
from pretrain.fast.networks import has_plain_attention
from pretrain.fast.vocabulary import Look, summed_cross_entropy
from pretrain.models.architectures import ARCHITECTURES
from pretrain.objectives.base import Batch, at_least_float32


@dataclass(frozen=True)
class MaskedPass:
    loss: Tensor
    hidden: Tensor  # Each row starts with its first token's. The other places may be any.
    seen: Tensor  # For each masked token, what `look` returned.
    outputs: dict[str, Tensor]


class _LazyOutputs(dict[str, Tensor]):
    """Has `log_probabilities` for whoever asks. Training does not."""

    def __init__(self, head: Callable[[Tensor], Tensor], hidden: Tensor) -> None:
        super().__init__()
        self.head, self.hidden = head, hidden.detach()

    def __missing__(self, name: str) -> Tensor:
        if name != "log_probabilities":
            raise KeyError(name)
        with torch.no_grad():
            logits = self.head(self.hidden)
        return at_least_float32(logits).log_softmax(dim=-1)


def encoder_inputs(batch: Batch) -> dict[str, Tensor]:
    names = ("input_ids", "attention_mask", "token_type_ids")
    return {name: batch.inputs[name] for name in names if name in batch.inputs}


def ready_inputs(model: Any, batch: Batch) -> dict[str, Any]:
    """With the mask as attention takes it. transformers would wait for the GPU to work that out."""
    if not _is_classic(model):
        return encoder_inputs(batch)
    return encoder_inputs(batch) | {"attention_mask": batch.extras.get("key_mask")}


def fast_masked_pass(
    model: Any, batch: Batch, chunk_size: int | None, look: Look | None = None
) -> MaskedPass:
    inputs, extras = ready_inputs(model, batch), batch.extras
    if _is_classic(model):
        hidden = last_layer.encode_at(model.base_model, inputs, extras["query_positions"])
        places = extras["masked_queries"]
    else:
        hidden, places = model.base_model(**inputs).last_hidden_state, extras["masked_positions"]
    head = partial(ARCHITECTURES[model.config.model_type].vocabulary_head, model)
    chosen = hidden.flatten(0, 1).index_select(0, places)
    loss, seen = summed_cross_entropy(head, chosen, extras["masked_ids"], chunk_size, look)
    return MaskedPass(loss, hidden, seen, _LazyOutputs(head, chosen))


def _is_classic(model: Any) -> bool:
    return model.config.model_type in last_layer.MODEL_TYPES and has_plain_attention(model)
