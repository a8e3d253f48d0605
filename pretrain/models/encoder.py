"""The encoder's forward pass, for training, evaluation and custom objectives alike.

`attach_encoder` replaces the `forward` of a transformers base model with it, so it runs whenever
that model, or a head on top of it, is called. It uses the modules' parameters as they are, so
checkpoints and exports are those of the transformers model. The layers skip the padding.

transformers' forward pass still runs for anything that this one cannot reproduce: other arguments,
such as `output_hidden_states`, and layers that have been replaced, patched or given hooks.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from pretrain.errors import SettingError
from pretrain.models.architectures.base import Layers, Tokens, is_customized, is_library_code
from pretrain.models.architectures.registry import architecture_of, reserved_positions
from pretrain.models.attention import (
    Attention,
    RelativePositions,
    choose_gpu_kernels,
    has_flash_attention,
)
from pretrain.models.compiling import (
    compile_for_tokens,
    compile_transformers_layers,
    configure_compiler,
)
from pretrain.models.dropout import Dropout
from pretrain.models.head import VocabularyHead, at_least_float32
from pretrain.models.layer import (
    Layer,
    Rotation,
    after_attention,
    before_attention,
    between_attentions,
)
from pretrain.models.layout import Layout, packed_layout, padded_layout
from pretrain.models.linear import Linear, matmul_dtype

INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids", "document_ids")
_FURTHER_OUTPUTS = ("output_hidden_states", "output_attentions")


@dataclass(frozen=True)
class EncoderOptions:
    compile: bool = False
    activation_checkpointing: bool = False
    vocabulary_chunk_size: int | None = None
    bitwise: bool = False

    def prepare(self, function: Any) -> Any:
        return compile_for_tokens(function, self.bitwise) if self.compile else function


def attach_encoder(network: Any, options: EncoderOptions, heads: Sequence[Any] = ()) -> None:
    """`heads` are further models on the same base model."""
    choose_gpu_kernels()
    if options.activation_checkpointing:
        _enable_activation_checkpointing(network)
    if options.compile:
        configure_compiler(options.bitwise)
        if not options.bitwise:  # Their kernels depend on the shapes that a worker sees first.
            compile_transformers_layers(network)
    base: Any = getattr(network, "base_model", None)
    if layers := _fast_layers(base):
        base.forward = Encoder(base, layers, options)
        # The embeddings and the heads are called as modules, so they get our dropout and matrix
        # multiplication by class. A new module in its place would lose a user's hooks and names.
        faster = {torch.nn.Dropout: Dropout, torch.nn.Linear: Linear}
        modules = {module for model in (network, *heads) for module in model.modules()}
        for module in modules - set(base.get_submodule(layers.stack).modules()):
            module.__class__ = faster.get(type(module), type(module))


def _fast_layers(base: Any) -> Layers | None:
    if not type(base).__module__.startswith("transformers."):
        return None
    has_custom_forward = "forward" in vars(base) and encoder_of(base) is None
    layers = None if has_custom_forward else architecture_of(base.config).layers
    return layers if layers and layers.suits(base) else None


def _has_plain_attention(network: Any) -> bool:
    config = network.config
    default = "sdpa" if network._supports_sdpa else "eager"
    return config._attn_implementation == default and not getattr(config, "is_decoder", False)


def _is_causal(config: Any) -> bool:
    return getattr(config, "is_causal", False) and architecture_of(config).can_be_causal


def _enable_activation_checkpointing(network: Any) -> None:
    if not network.supports_gradient_checkpointing:
        raise SettingError(
            "execution.activation_checkpointing",
            f"{type(network).__name__} does not support it. Set it to false.",
        )
    network.activation_checkpointing_enable()


def encoder_of(network: Any) -> Encoder | None:
    forward = vars(network.base_model).get("forward")
    return forward if isinstance(forward, Encoder) else None


def vocabulary_head_of(network: Any) -> VocabularyHead:
    encoder = encoder_of(network)
    return encoder.vocabulary_head if encoder else VocabularyHead(calls_modules=True)


def hidden_states(network: Any, inputs: dict[str, Tensor]) -> Tensor:
    """The last hidden states of a transformers model, as [rows, length, width].

    If `inputs` has `document_ids`, each document of a row gets the states that it would get alone.
    Those ids then also mark the padding. The states of padding mean nothing. Inputs that are meant
    for a head are ignored.
    """
    wanted = {name: inputs[name] for name in INPUT_NAMES if name in inputs}
    return hidden_states_at(network, wanted, None).view(*inputs["input_ids"].shape, -1)


def mean_pooled_states(network: Any, inputs: dict[str, Tensor]) -> Tensor:
    """The mean of each row's last hidden states over its real tokens, as [rows, width]."""
    mask = inputs["attention_mask"][..., None]
    return (at_least_float32(hidden_states(network, inputs)) * mask).sum(1) / mask.sum(1)


def hidden_states_at(network: Any, inputs: dict[str, Tensor], positions: Tensor | None) -> Tensor:
    """The last hidden states at some positions of the flattened batch, or at all of them."""
    base = network.base_model
    # Without calling the model, the encoder would skip any hooks that a user has given it.
    encoder = None if is_customized(base) else encoder_of(base)
    if encoder and (hidden := encoder.encode(inputs, positions)) is not None:
        return hidden
    if _is_causal(base.config):
        raise SettingError(
            "objective.name",
            "causal attention needs the fast path, because transformers ignores is_causal wherever "
            "it builds a mask. Remove the model's hooks, replaced layers or attn_implementation.",
        )
    if "document_ids" in inputs:
        others = {name: tensor for name, tensor in inputs.items() if name != "document_ids"}
        hidden = run_documents_as_rows(base, others, packed_layout(inputs["document_ids"]))
    else:
        hidden = base(**inputs).last_hidden_state.flatten(0, 1)
    return hidden if positions is None else hidden.index_select(0, positions)


def run_documents_as_rows(base: Any, inputs: dict[str, Tensor], layout: Layout) -> Tensor:
    """The last hidden states of flattened packed rows, from a model that knows nothing of packing.

    A mask would do for transformers' attention, but a user's layer might ignore it, or mix
    neighbouring tokens in another way. In separate rows, the documents cannot affect each other.
    """
    numbers = np.flatnonzero(~layout.is_padding)
    # Documents run together if their lengths have as many bits, so under half of a call is padding.
    bit_counts = np.frexp(layout.span_lengths[numbers])[1]
    outputs, output_count = [], 0
    places = np.zeros(layout.marks.size, np.int64)  # Where each token is in the joined outputs.
    for bit_count in np.unique(bit_counts):
        group = numbers[bit_counts == bit_count]
        starts, lengths = layout.bounds[group, None], layout.span_lengths[group, None]
        columns = np.arange(lengths.max())
        is_real = columns < lengths
        tokens = starts + np.minimum(columns, lengths - 1)
        places[tokens[is_real]] = output_count + np.flatnonzero(is_real)
        output_count += tokens.size
        chosen, mask = layout.upload(tokens), layout.upload(is_real.astype(np.int64))
        rows = {name: tensor.flatten()[chosen] for name, tensor in inputs.items()}
        rows["input_ids"] = rows["input_ids"].masked_fill(mask == 0, base.config.pad_token_id or 0)
        outputs.append(base(**rows | {"attention_mask": mask}).last_hidden_state.flatten(0, 1))
    return torch.cat(outputs).index_select(0, layout.upload(places))


class Encoder:
    def __init__(self, base: Any, layers: Layers, options: EncoderOptions) -> None:
        self.base, self.layers = base, layers
        self.vocabulary_head = VocabularyHead(options.vocabulary_chunk_size, options.prepare)
        with torch.device("meta"):
            usual = type(base)(copy.deepcopy(base.config))
        self._usual_types = list(map(type, usual.get_submodule(layers.stack).modules()))
        parts: list[Any] = [before_attention, between_attentions, after_attention]
        self._parts = list(map(options.prepare, parts))

    def can_run_layers(self) -> bool:
        """Whether the layers are as transformers builds them. The embeddings and the pooler need
        no check, since they are called as usual."""
        modules = list(self.base.get_submodule(self.layers.stack).modules())
        holder = self.layers.stack.rpartition(".")[0]
        return (
            list(map(type, modules)) == self._usual_types
            and _has_plain_attention(self.base)
            and is_library_code(type(self.base).forward)
            and not any(map(is_customized, modules))
            and not (holder and is_customized(self.base.get_submodule(holder)))
        )

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Takes and returns what the transformers model's `forward` does."""
        inputs = dict(zip(("input_ids", "attention_mask"), arguments, strict=False)) | options
        inputs = {name: value for name, value in inputs.items() if value is not None}
        if "document_ids" in inputs:
            raise SettingError(
                "data.layout",
                "the objective passes document_ids to a transformers model, which would ignore "
                "them. Run the model with pretrain.api.hidden_states(model, inputs).",
            )
        config, mask = self.base.config, inputs.get("attention_mask")
        is_usual_call = (
            len(arguments) <= 2
            and inputs.pop("return_dict", config.return_dict)
            and not any(inputs.pop(name, getattr(config, name)) for name in _FURTHER_OUTPUTS)
            and inputs.keys() <= set(INPUT_NAMES)
            and "input_ids" in inputs
            and (mask is None or getattr(mask, "shape", None) == inputs["input_ids"].shape)
        )
        if not is_usual_call or (hidden := self.encode(inputs)) is None:
            return type(self.base).forward(self.base, *arguments, **options)
        hidden = hidden.unflatten(0, inputs["input_ids"].shape)
        pooler = getattr(self.base, "pooler", None)
        return BaseModelOutputWithPoolingAndCrossAttentions(
            last_hidden_state=hidden, pooler_output=None if pooler is None else pooler(hidden)
        )

    def encode(
        self, inputs: Mapping[str, Tensor], positions: Tensor | None = None
    ) -> Tensor | None:
        """The last hidden states of the flattened batch, or only those at `positions`.

        It is None if only transformers' forward pass can compute them.
        """
        base, tokens = self.base, _tokens(inputs, self.base.config)
        if not (tokens.layout.has_whole_sequences and self.can_run_layers()):
            return None
        embedded = self.layers.embed(base, tokens).flatten(0, 1)
        modules = base.get_submodule(self.layers.stack)
        layers, dtype = list(map(self.layers.roles, modules)), matmul_dtype(embedded)
        uses_flash = not self.layers.relative_positions and has_flash_attention(
            embedded.device, dtype, layers[0].head_size
        )
        attention = Attention(tokens.layout, embedded.shape[1], uses_flash, _is_causal(base.config))
        stack = list(
            zip(
                layers,
                self._rotations(layers, embedded, attention),
                self._relative_positions(attention, dtype, len(layers)),
                strict=True,
            )
        )
        # The residual stream is in bf16 too, which halves the bytes that the norms and the sums
        # move. In fp16 it could overflow.
        hidden = attention.arrange(embedded.to(dtype) if dtype == torch.bfloat16 else embedded)
        places = attention.find(positions)
        wanted = None if positions is None else places
        recomputes = any(m.training and getattr(m, "gradient_checkpointing", 0) for m in modules)
        if recomputes and torch.is_grad_enabled():
            for entry in stack:
                arguments = [entry], hidden, attention, wanted if entry is stack[-1] else None
                hidden = checkpoint(self._run, *arguments, use_reentrant=False)
        else:
            hidden = self._run(stack, hidden, attention, wanted)
        hidden, norm = hidden.to(embedded.dtype), self.layers.final_norm
        hidden = base.get_submodule(norm)(hidden) if norm else hidden
        return hidden if places is None or places is wanted else hidden.index_select(0, places)

    def _rotations(
        self, layers: Sequence[Layer], embedded: Tensor, attention: Attention
    ) -> list[Rotation | None]:
        rotations = {}
        if rotary := getattr(self.base, "rotary_emb", None):
            positions = torch.arange(attention.longest, device=embedded.device)[None]
            for kind in {layer.rotation_kind for layer in layers}:
                rotations[kind] = Rotation.at(attention.columns, rotary(embedded, positions, *kind))
        return [rotations.get(layer.rotation_kind) for layer in layers]

    def _relative_positions(
        self, attention: Attention, dtype: torch.dtype, layer_count: int
    ) -> list[RelativePositions | None]:
        if not self.layers.relative_positions:
            return [None] * layer_count
        reach, device = attention.longest, attention.layout.device
        by_layer = self.layers.relative_positions(
            self.base, torch.arange(-reach, reach, device=device)
        )
        return [
            RelativePositions(*(None if table is None else table.to(dtype) for table in tables))
            for tables in by_layer
        ]

    def _run(
        self,
        stack: Sequence[tuple[Layer, Rotation | None, RelativePositions | None]],
        hidden: Tensor,
        attention: Attention,
        wanted: Tensor | None,
    ) -> Tensor:
        before, between, after = self._parts
        (layer, rotation, relative), *others = stack
        # Without a rotation this is one matrix multiplication, which compiling cannot speed up.
        heads = (before if rotation else before_attention)(layer, hidden, rotation)
        attended = attention(heads, layer.scale, layer.attention_rate, layer.window, relative)
        for following, rotation, relative in others:
            masks = layer.draw_masks(hidden)
            hidden, heads = between(layer, hidden, attended, masks, following, rotation)
            layer = following
            attended = attention(heads, layer.scale, layer.attention_rate, layer.window, relative)
        if wanted is not None:  # After the last attention, no token depends on another.
            hidden, attended = (rows.index_select(0, wanted) for rows in (hidden, attended))
        output: Tensor = after(layer, hidden, attended, layer.draw_masks(hidden))
        return output


def _tokens(inputs: Mapping[str, Tensor], config: Any) -> Tokens:
    ids, types, mask = inputs["input_ids"], *map(inputs.get, ("token_type_ids", "attention_mask"))
    if "document_ids" in inputs:
        layout, reserved = packed_layout(inputs["document_ids"]), reserved_positions(config)
        positions = layout.position_ids(ids, reserved - 1 if reserved else None)
        return Tokens(ids, types, positions, None, layout)
    if mask is None:
        return Tokens(ids, types, None, None, Layout(np.ones(ids.shape, bool), ids.device, False))
    return Tokens(ids, types, None, mask, padded_layout(mask))
