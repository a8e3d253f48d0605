"""What differs between the supported encoders."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

# From a masked-LM model and hidden states at any positions, to those positions' logits.
_VOCABULARY_HEADS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "bert": lambda model, hidden: model.cls(hidden),
    "electra": lambda model, hidden: model.generator_lm_head(model.generator_predictions(hidden)),
}
ARCHITECTURES = tuple(_VOCABULARY_HEADS)


def logits_at(model: Any, inputs: dict[str, Tensor], positions: Tensor) -> Tensor:
    """A masked-LM model's logits at `positions` of the flattened batch, and nowhere else.

    The stock forward pass runs the vocabulary head everywhere, and 85% of that is thrown away.
    """
    hidden = model.base_model(**inputs).last_hidden_state
    chosen = hidden.flatten(0, 1).index_select(0, positions)
    return _VOCABULARY_HEADS[model.config.model_type](model, chosen)
