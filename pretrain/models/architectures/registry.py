"""The architectures by their transformers model type.

A name in `config.registry.ARCHITECTURES` may have a row in table.py, or else a module of that name
in this package, with underscores for hyphens, that defines `ARCHITECTURE`. If it has neither, the
defaults describe it.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from transformers import MODEL_FOR_MASKED_LM_MAPPING
from transformers.tokenization_utils_base import VERY_LARGE_INTEGER

from pretrain.config import registry
from pretrain.models.architectures.base import Architecture
from pretrain.models.architectures.table import TABLE

_DEFAULTS = Architecture()


def _find(name: str) -> Architecture:
    if name in TABLE:
        return TABLE[name]
    module = f"{__package__}.{name.replace('-', '_')}"
    return import_module(module).ARCHITECTURE if find_spec(module) else _DEFAULTS


ARCHITECTURES: dict[str, Architecture] = {name: _find(name) for name in registry.ARCHITECTURES}
ARCHITECTURES[registry.OWN_CODE] = Architecture(
    float64_tolerance=1e-6,
    can_add_positions=False,
    why_all_layers_stay="its code may treat a layer by its position",
)


def architecture_of(config: Any) -> Architecture:
    """A user's objective may have networks of other types. Those get the defaults."""
    return ARCHITECTURES.get(type_name(config), _DEFAULTS)


def type_name(config: Any) -> str:
    """The value of `model.architecture`. Models with custom code often borrow BERT's type."""
    return registry.OWN_CODE if has_custom_code(config) else getattr(config, "model_type", "")


def has_custom_code(config: Any) -> bool:
    """`read_config` drops the `auto_map`, so a config has one only if the user trusts its code."""
    return bool(getattr(config, "auto_map", None))


def position_count(config: Any) -> int:
    """A model with custom code may have no limit."""
    return int(getattr(config, "max_position_embeddings", None) or VERY_LARGE_INTEGER)


def reserved_positions(config: Any) -> int:
    """The number of rows at the start of the position embeddings that no token uses."""
    architecture = architecture_of(config)
    if not architecture.positions_follow_padding_id:
        return 0
    return int(architecture.fixed_padding_id or config.pad_token_id) + 1


def usable_positions(config: Any) -> int:
    """The most tokens that a row can have."""
    return position_count(config) - reserved_positions(config)


def output_layer(model: Any) -> Any:
    """The linear layer that has a row for each token, or None if the model has no such layer."""
    # DeBERTa's newer head multiplies by the embeddings, and reports its hidden layer as this one.
    return None if hasattr(model, "lm_predictions") else model.get_output_embeddings()


def output_bias_names(config: Any) -> tuple[str, str] | None:
    """The head's name for the output layer's bias and that layer's name for it, if it has both."""
    if type_name(config) not in registry.ARCHITECTURES:
        return None
    model_class = MODEL_FOR_MASKED_LM_MAPPING.get(type(config), None)
    for names in (getattr(model_class, "_tied_weights_keys", None) or {}).items():
        if names[0].endswith(".bias"):
            in_head, in_layer = sorted(names, key=len)
            return in_head, in_layer
    return None
