"""What describes a model type: an `Architecture`, and for a fast path its `Layers`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pretrain.models.attention import RelativePositions
from pretrain.models.layer import Layer
from pretrain.models.layout import Layout

PAD_BOS_EOS = (("pad_token_id", "pad_id"), ("bos_token_id", "cls_id"), ("eos_token_id", "sep_id"))
SPECIAL_IDS = (
    *PAD_BOS_EOS,
    *(("cls_token_id", "cls_id"), ("sep_token_id", "sep_id"), ("mask_token_id", "mask_id")),
)
PLAIN_DROPOUT_NAMES = {
    "hidden_dropout_prob": ("dropout",),
    "attention_probs_dropout_prob": ("attention_dropout",),
}

# If the package `kernels` is installed, it wraps some of transformers' forward passes.
_LIBRARIES = ("torch.", "transformers.", "kernels.", "pretrain.")


class Requirement(NamedTuple):
    """A field of the config that must have one value. A new model has it by default."""

    name: str
    value: Any
    reason: str  # What goes wrong with any other value.
    suits_trained_weights: bool = False  # Weights trained with another value work with this one.


def run_vocabulary_head(model: Any, hidden: Tensor) -> Tensor:
    """The logits of any masked language model for `hidden`, which is [tokens, width]."""
    return run_head(model, hidden[None])


def run_head(model: Any, hidden: Tensor, is_pooled: bool = False) -> Tensor:
    """The flattened logits of any model with a head, for `hidden`, which is [rows, length, width].

    Each model type has other names for the parts of its head, but every one's `forward` calls the
    encoder and then the head. So that `forward` runs on a shallow copy of the model, in which a
    stand-in for the encoder returns `hidden`. With `is_pooled`, it also runs the encoder's pooler.
    """
    pooler = getattr(model.base_model, "pooler", None) if is_pooled else None
    stand_in = _EncoderStandIn(model.base_model, [hidden, pooler(hidden)] if pooler else [hidden])
    modules = {n: stand_in if m is model.base_model else m for n, m in model._modules.items()}
    twin = object.__new__(type(model))
    vars(twin).update(vars(model), _modules=modules)
    input_ids = torch.zeros(hidden.shape[:2], dtype=torch.long, device=hidden.device)
    logits: Tensor = type(model).forward(twin, input_ids=input_ids)[0]
    return logits.flatten(0, -2)


class _EncoderStandIn:
    def __init__(self, encoder: Any, outputs: list[Tensor]) -> None:
        self._encoder, self._outputs = encoder, outputs

    def __call__(self, *arguments: Any, **options: Any) -> _EncoderOutput:
        return _EncoderOutput(self._outputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._encoder, name)  # DeBERTa's head reads the encoder's embeddings.


class _EncoderOutput(tuple[Tensor, ...]):
    """It has the last hidden states, perhaps pooled ones, and None for anything else."""

    def __getattr__(self, name: str) -> Tensor | None:
        return dict(zip(("last_hidden_state", "pooler_output"), self, strict=False)).get(name)


def decoder_parameters(model: Any) -> tuple[Tensor, Tensor | None]:
    decoder = model.get_output_embeddings()
    return decoder.weight, decoder.bias


@dataclass(frozen=True)
class Architecture:
    """The defaults run transformers' forward pass, and suit a config that is like BERT's."""

    # Computes the vocabulary logits from a masked-LM model and some tokens' hidden states.
    vocabulary_head: Callable[[Any, Tensor], Tensor] = run_vocabulary_head
    # Each token id that the config may have, with the attribute of `Vocabulary` that supplies it.
    special_ids: tuple[tuple[str, str], ...] = SPECIAL_IDS
    intermediate_ratio: float = 4.0  # The default of intermediate_size / hidden_size.
    positions_follow_padding_id: bool = False  # Position ids start after the padding id.
    float64_tolerance: float = 1e-10  # The relative error that `pretrain verify` allows in fp64.
    fixed_padding_id: int | None = None  # The padding id, if the model ignores its config's.
    can_add_positions: bool = True  # Whether resize.py knows how the model stores its positions.
    prepare: Callable[[Any], None] = lambda network: None  # It runs on each network that is built.
    has_decoder: bool = False  # Whether a decoder follows the encoder, as in BART.
    has_plain_embeddings: bool = True  # Whether an embedding table returns just its rows.
    can_drop_layers: bool = True  # Whether the first layers alone are a valid model.
    # These are the reasons for which `model.keep_layers` is refused, or must list layer 0.
    why_all_layers_stay: str = ""
    why_first_layer_stays: Callable[[Any], str] = lambda config: ""
    # The linear layers whose outputs the model divides by the square root of its layer count.
    divided_by_depth: tuple[str, ...] = ()
    note: str = ""  # For the table in docs/models.md.
    # BERT's names for fields, with this type's, where the config's `attribute_map` lacks them.
    field_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # The fields that the model reads although its config class does not declare them.
    undeclared_fields: Mapping[str, type] = field(default_factory=dict)
    # Given a new model's config, this returns the defaults that suit it better than transformers'.
    new_fields: Callable[[Any], dict[str, Any]] = lambda config: {}
    requirements: tuple[Requirement, ...] = ()
    # Given the fields of a config, these return the fields that transformers 4 needs in addition,
    # and the names of those that it would misread.
    transformers4_fields: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda fields: {}
    misread_fields: Callable[[Mapping[str, Any]], list[str]] = lambda fields: []
    # The last three enable the fast paths. Without them, transformers' forward pass runs.
    layers: Layers | None = None
    head_features: Callable[[Any, Tensor], Tensor] | None = None  # The head up to its last layer.
    output_parameters: Callable[[Any], tuple[Tensor, Tensor | None]] = decoder_parameters

    @property
    def can_be_causal(self) -> bool:
        """transformers ignores `is_causal` in the types that have relative positions."""
        return self.layers is not None and not self.layers.relative_positions


class Tokens(NamedTuple):
    """What the embeddings get. Each tensor is [rows, length]."""

    ids: Tensor
    types: Tensor | None
    positions: Tensor | None  # Only packed rows have them.
    mask: Tensor | None
    layout: Layout


def _embed(base: Any, tokens: Tokens) -> Any:
    return base.embeddings(input_ids=tokens.ids, position_ids=tokens.positions)


@dataclass(frozen=True)
class Layers:
    """Where a base model keeps the parts that models/encoder.py computes with.

    If the model has a `rotary_emb`, the queries and keys are rotated.
    """

    stack: str  # The name of the list of layers.
    roles: Callable[[Any], Layer]
    embed: Callable[[Any, Tokens], Tensor] = _embed
    final_norm: str | None = None
    # Given the base model and some distances, this returns each layer's tables.
    relative_positions: Callable[[Any, Tensor], Sequence[RelativePositions]] | None = None
    suits: Callable[[Any], bool] = lambda base: True  # If not, transformers' forward pass runs.


def is_customized(module: Any) -> bool:
    """Whether computing the module's result without calling it would skip the user's code."""
    # transformers adds hooks too, which do nothing unless hidden states are asked for.
    functions = [
        *module._forward_hooks.values(),
        *module._forward_pre_hooks.values(),
        vars(module).get("forward", type(module).forward),
    ]
    has_backward_hooks = bool(module._backward_hooks or module._backward_pre_hooks)
    return has_backward_hooks or not all(map(is_library_code, functions))


def is_library_code(function: Any) -> bool:
    # `__module__` would mislead, because a wrapper copies it from the function that it wraps.
    origin = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
    wrapped = getattr(function, "__wrapped__", None)
    return origin.startswith(_LIBRARIES) and (wrapped is None or is_library_code(wrapped))
