"""The encoder's forward pass, for training, evaluation and custom objectives alike.

`attach_encoder` replaces the `forward` of a transformers base model with it, so it runs whenever
that model, or a head on top of it, is called. It uses the modules' parameters as they are, so
checkpoints and exports are those of the transformers model.

transformers' forward pass still runs for anything that this one cannot reproduce: other arguments,
such as `output_hidden_states`, and layers that have been replaced, patched or given hooks.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pretrain.errors import SettingError
from pretrain.models.architectures.base import Layers, Rotation, is_customized, is_library_code
from pretrain.models.architectures.registry import architecture_of
from pretrain.models.attention import Attention, UnpaddedAttention
from pretrain.models.compiling import (
    compile_for_tokens,
    compile_transformers_layers,
    configure_compiler,
)
from pretrain.models.dropout import Dropout, DropoutMask, draw_mask, rate_of
from pretrain.models.head import VocabularyHead, at_least_float32
from pretrain.models.layout import Layout, packed_layout, padded_layout, repeat_last_row
from pretrain.models.linear import Linear

INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids", "document_ids")


@dataclass(frozen=True)
class EncoderOptions:
    compile: bool = False
    activation_checkpointing: bool = False
    vocabulary_chunk_size: int | None = None


def attach_encoder(network: Any, options: EncoderOptions) -> None:
    if options.activation_checkpointing:
        _enable_activation_checkpointing(network)
    if options.compile:
        configure_compiler()
        compile_transformers_layers(network)
    base: Any = getattr(network, "base_model", None)
    if layers := _fast_layers(base):
        base.forward = Encoder(base, layers, options)
        # The embeddings and the heads are called as modules, so they get our dropout and matrix
        # multiplication by class. A new module in its place would lose a user's hooks and names.
        faster = {torch.nn.Dropout: Dropout, torch.nn.Linear: Linear}
        for module in set(network.modules()) - set(layers.stack(base).modules()):
            module.__class__ = faster.get(type(module), type(module))


def _fast_layers(base: Any) -> Layers | None:
    if not type(base).__module__.startswith("transformers."):
        return None
    has_custom_forward = "forward" in vars(base) and encoder_of(base) is None
    return None if has_custom_forward else architecture_of(base.config).layers


def _has_plain_attention(network: Any) -> bool:
    """Whether the config has the default attention, which is bidirectional and uses `sdpa`."""
    config = network.config
    is_causal = getattr(config, "is_decoder", False) or getattr(config, "is_causal", False)
    return config._attn_implementation == "sdpa" and not is_causal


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
    Those ids then also mark the padding. Inputs that are meant for a head are ignored.
    """
    wanted = {name: inputs[name] for name in INPUT_NAMES if name in inputs}
    return hidden_states_at(network, wanted, None).view(*inputs["input_ids"].shape, -1)


def mean_pooled_states(network: Any, inputs: dict[str, Tensor]) -> Tensor:
    """The mean of each row's last hidden states over its real tokens, as [rows, width]."""
    mask = inputs["attention_mask"][..., None]
    return (at_least_float32(hidden_states(network, inputs)) * mask).sum(1) / mask.sum(1)


def states_of_real_tokens(
    base: Any, input_ids: Tensor, attention_mask: Tensor, extra_rows: int = 0
) -> Tensor:
    """A base model's last hidden states, as [rows, length, width]. Those of padding mean nothing.

    On a CPU the layers skip the padding. Where they cannot, the model is also given `extra_rows`
    copies of the last row, so that it sees few distinct shapes.
    """
    encoder, layout = _direct_encoder(base), padded_layout(attention_mask)
    if encoder and layout and can_skip_padding(layout):
        return encoder.encode_unpadded(input_ids, layout).view(*input_ids.shape, -1)
    ids, mask = (repeat_last_row(rows, extra_rows) for rows in (input_ids, attention_mask))
    hidden: Tensor = base(input_ids=ids, attention_mask=mask).last_hidden_state
    return hidden[: len(input_ids)]


def can_skip_padding(layout: Layout) -> bool:
    return layout.device.type == "cpu" and layout.pads_only_at_the_end


def hidden_states_at(network: Any, inputs: dict[str, Tensor], positions: Tensor | None) -> Tensor:
    """The last hidden states at some positions of the flattened batch, or at all of them."""
    base = network.base_model
    if encoder := _direct_encoder(base):
        return encoder.encode(**inputs, positions=positions)
    if "document_ids" in inputs:
        others = {name: tensor for name, tensor in inputs.items() if name != "document_ids"}
        hidden = run_documents_as_rows(base, others, packed_layout(inputs["document_ids"]))
    else:
        hidden = base(**inputs).last_hidden_state.flatten(0, 1)
    return hidden if positions is None else hidden.index_select(0, positions)


def _direct_encoder(base: Any) -> Encoder | None:
    """The model's encoder, if running it without calling the model skips none of a user's code."""
    encoder = encoder_of(base)
    return encoder if encoder and encoder.can_run_layers() and not is_customized(base) else None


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
        self.vocabulary_head = VocabularyHead(options.vocabulary_chunk_size, options.compile)
        with torch.device("meta"):
            self._usual_types = self._module_types(type(base)(copy.deepcopy(base.config)))
        kind = type(layers)
        parts: list[Any] = [kind.before_attention, _between_attentions, kind.after_attention]
        self._parts = [compile_for_tokens(part) for part in parts] if options.compile else parts

    def _module_types(self, base: Any) -> list[type]:
        return [type(module) for module in self.layers.stack(base).modules()]

    def can_run_layers(self) -> bool:
        """Whether the layers are as transformers builds them. The embeddings and the pooler need
        no check, since they are called as usual."""
        modules = list(self.layers.stack(self.base).modules())
        skipped = [*modules, getattr(self.base, "encoder", modules[0])]
        return (
            [type(module) for module in modules] == self._usual_types
            and _has_plain_attention(self.base)
            and is_library_code(type(self.base).forward)
            and not any(map(is_customized, skipped))
        )

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Takes and returns what the transformers model's `forward` does."""
        inputs = dict(zip(("input_ids", "attention_mask"), arguments, strict=False)) | {
            name: value for name, value in options.items() if value is not None
        }
        if "document_ids" in inputs:
            raise SettingError(
                "data.layout",
                "the objective passes document_ids to a transformers model, which would ignore "
                "them. Run the model with pretrain.api.hidden_states(model, inputs).",
            )
        config, mask = self.base.config, inputs.get("attention_mask")
        if not (
            len(arguments) <= 2
            and inputs.pop("return_dict", config.return_dict)
            and inputs.keys() <= {"input_ids", "attention_mask", "token_type_ids"}
            and "input_ids" in inputs
            and (mask is None or getattr(mask, "shape", None) == inputs["input_ids"].shape)
            and not (config.output_hidden_states or config.output_attentions)
            and self.can_run_layers()
        ):
            return type(self.base).forward(self.base, *arguments, **options)
        hidden = self.encode(**inputs).unflatten(0, inputs["input_ids"].shape)
        return self.layers.output(self.base, hidden)

    def encode(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        positions: Tensor | None = None,
        document_ids: Tensor | None = None,
    ) -> Tensor:
        """The last hidden states of the flattened batch, or only those at `positions`."""
        row_count, length = input_ids.shape
        layout = position_ids = None
        if document_ids is not None:
            layout, config = packed_layout(document_ids), self.base.config
            follows_padding = architecture_of(config).positions_follow_padding_id
            padding_id = config.pad_token_id if follows_padding else None
            position_ids = layout.position_ids(input_ids, padding_id)
        elif attention_mask is not None:
            layout = padded_layout(attention_mask)
        attention = Attention(row_count, length, layout, attention_mask)
        hidden, rotations = self.layers.embed(self.base, input_ids, token_type_ids, position_ids)
        return self._run_all_layers(hidden, rotations, attention, positions)

    def encode_unpadded(self, input_ids: Tensor, layout: Layout) -> Tensor:
        """Like `encode`, except that the layers skip the padding, whose states mean nothing."""
        if not layout.has_padding:
            return self.encode(input_ids)
        attention = UnpaddedAttention(layout)
        hidden, rotations = self.layers.embed(self.base, input_ids, None, None)
        tokens = attention.tokens
        rotations = [pair and (pair[0][tokens], pair[1][tokens]) for pair in rotations]
        hidden = self._run_all_layers(hidden.index_select(0, tokens), rotations, attention, None)
        return hidden.new_zeros(input_ids.numel(), hidden.shape[1]).index_copy_(0, tokens, hidden)

    def _run_all_layers(
        self,
        hidden: Tensor,
        rotations: Sequence[Rotation],
        attention: Attention,
        positions: Tensor | None,
    ) -> Tensor:
        stack = list(zip(self.layers.stack(self.base), rotations, strict=True))
        recomputes = any(layer.gradient_checkpointing and layer.training for layer, _ in stack)
        if recomputes and torch.is_grad_enabled():
            for entry in stack:
                wanted = positions if entry is stack[-1] else None
                hidden = checkpoint(
                    self._run, [entry], hidden, attention, wanted, use_reentrant=False
                )
        else:
            hidden = self._run(stack, hidden, attention, positions)
        return self.layers.finish(self.base, hidden)

    def _run(
        self,
        stack: Sequence[tuple[Any, Rotation]],
        hidden: Tensor,
        attention: Attention,
        positions: Tensor | None,
    ) -> Tensor:
        layers, (before, between, after) = self.layers, self._parts
        (layer, rotation), *others = stack
        # Without a rotation this is one matrix multiplication, which compiling cannot speed up.
        before = before if rotation else type(layers).before_attention
        projected = before(layers, layer, hidden, rotation)
        for following, rotation in others:
            attended = attention(projected, *layers.attention_settings(layer))
            masks = self._draw_masks(layer, hidden)
            hidden, projected = between(layers, layer, hidden, attended, masks, following, rotation)
            layer = following
        attended = attention(projected, *layers.attention_settings(layer))
        if positions is not None:  # After the last attention, no token depends on another.
            hidden, attended = (rows.index_select(0, positions) for rows in (hidden, attended))
        output: Tensor = after(layers, layer, hidden, attended, self._draw_masks(layer, hidden))
        return output

    def _draw_masks(self, layer: Any, hidden: Tensor) -> list[DropoutMask]:
        return [
            draw_mask((len(hidden), width), rate_of(module), hidden.device)
            for module, width in self.layers.dropouts(layer)
        ]


def _between_attentions(
    layers: Layers,
    layer: Any,
    hidden: Tensor,
    attended: Tensor,
    masks: Sequence[DropoutMask],
    following: Any,
    rotation: Rotation,
) -> tuple[Tensor, Tensor]:
    """This is one function so that the compiler can fuse a layer's end with the next's start."""
    hidden = layers.after_attention(layer, hidden, attended, masks)
    return hidden, layers.before_attention(following, hidden, rotation)
