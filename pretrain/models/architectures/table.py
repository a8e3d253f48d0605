"""How model types differ from the defaults of `Architecture`. A type that does not has no row,
and neither has a type with a module of its own.

The functions repair transformers models that would fail in some runs. Each is a type's `prepare`.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.models.architectures.base import (
    PLAIN_DROPOUT_NAMES,
    SPECIAL_IDS,
    Architecture,
    Requirement,
)
from pretrain.models.architectures.bert import BERT, ELECTRA, ROBERTA


def _keep_value_ranges(network: Any) -> None:
    """Even without quantizing, I-BERT would record the ranges that each worker has seen."""
    for module in network.modules():
        if hasattr(module, "x_min"):
            module.register_forward_pre_hook(lambda part, _: setattr(part, "training", False))


def _cast_adapter_outputs(network: Any) -> None:
    """X-MOD writes them into a tensor of their inputs' dtype, which fails under autocast."""
    for layer in network.base_model.encoder.layer:
        for adapter in layer.output.adapter_modules.values():
            adapter.register_forward_hook(lambda _, inputs, output: output.to(inputs[0].dtype))


def _attend_without_autocast(network: Any) -> None:
    """The first DeBERTa masks its scores with float32's lowest value, which overflows 16 bits."""
    for layer in network.base_model.encoder.layer:
        layer.attention.self.forward = partial(_forward_without_autocast, layer.attention.self)


def _forward_without_autocast(module: Any, hidden: Tensor, *others: Any, **options: Any) -> Any:
    with torch.autocast(hidden.device.type, enabled=False):
        return type(module).forward(module, hidden.to(module.q_bias.dtype), *others, **options)


def _hook_local_attention(network: Any) -> None:
    for layer in network.base_model.encoder.layer:
        layer.attention.self.register_forward_pre_hook(_unmask_distant_padding, with_kwargs=True)


def _unmask_distant_padding(attention: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """In Longformer, padding with no token in its window can make gradients NaN outside float32.

    No token can see such padding, so letting it attend to itself changes no token's output.
    """
    mask, reach = options["attention_mask"], attention.one_sided_attn_window_size
    is_near_token = F.max_pool1d((mask >= 0).float(), 2 * reach + 1, 1, reach) > 0
    return arguments, options | {"attention_mask": mask.masked_fill(~is_near_token, 0)}


# transformers computes these types' rotations, norms or softmax in float32, whatever their dtype.
_PARTLY_FLOAT32 = Architecture(float64_tolerance=1e-6)
_LIKE_ROBERTA = Architecture(positions_follow_padding_id=True)
_BART = Architecture(
    special_ids=(
        *SPECIAL_IDS,
        ("decoder_start_token_id", "sep_id"),
        ("forced_eos_token_id", "sep_id"),
    ),
    field_names={
        "num_hidden_layers": ("encoder_layers", "decoder_layers"),
        "num_attention_heads": ("encoder_attention_heads", "decoder_attention_heads"),
        "intermediate_size": ("encoder_ffn_dim", "decoder_ffn_dim"),
        "initializer_range": ("init_std",),
        **PLAIN_DROPOUT_NAMES,
    },
    can_add_positions=False,
    has_decoder=True,
    why_all_layers_stay="it has an encoder and a decoder, each with layers of its own",
    note="The decoder reads the masked text, as in transformers' fill-mask pipeline.",
)
_XLM = Architecture(
    special_ids=(*SPECIAL_IDS, ("mask_index", "mask_id")),
    field_names={
        "intermediate_size": (),  # It is always 4 times the width.
        "initializer_range": ("init_std",),
        **PLAIN_DROPOUT_NAMES,
    },
    requirements=(
        Requirement("causal", False, "a token then sees only the tokens before it"),
        Requirement("asm", False, "transformers cannot train its adaptive softmax"),
        Requirement("is_encoder", True, "it is then a decoder"),
    ),
    float64_tolerance=1e-6,
    note="Language embeddings are not used or trained.",
)

TABLE = {
    "albert": Architecture(why_all_layers_stay="its layers share their weights"),
    "bart": _BART,
    "bert": BERT,
    "big_bird": Architecture(
        requirements=(
            Requirement(
                "attention_type",
                "original_full",
                "the blocks that a token attends to then depend on the padded length",
                suits_trained_weights=True,
            ),
        ),
    ),
    "camembert": ROBERTA,
    "data2vec-text": ROBERTA,
    "deberta": replace(
        _PARTLY_FLOAT32,
        undeclared_fields={"embedding_size": int, "talking_head": bool},
        prepare=_attend_without_autocast,
    ),
    "electra": ELECTRA,
    "ernie": BERT,
    "esmc": replace(_PARTLY_FLOAT32, divided_by_depth=("self_attn.o_proj", "mlp.down_proj")),
    "flaubert": _XLM,
    "gte": _PARTLY_FLOAT32,
    "ibert": replace(
        _LIKE_ROBERTA,
        requirements=(
            Requirement("quant_mode", False, "each worker would then learn its own value ranges"),
        ),
        prepare=_keep_value_ranges,
        has_plain_embeddings=False,  # They also return quantization scales.
        can_add_positions=False,
    ),
    "jina_embeddings_v3": _PARTLY_FLOAT32,
    "layoutlm": Architecture(note="Every word's box is zero."),
    "longformer": replace(
        _PARTLY_FLOAT32,
        positions_follow_padding_id=True,
        prepare=_hook_local_attention,
        note="No token has global attention.",
    ),
    "luke": replace(
        _LIKE_ROBERTA,
        new_fields=lambda config: {"entity_vocab_size": 4},  # The default takes 512 MB.
        note="Entities are not trained.",
    ),
    "mbart": _BART,
    "mobilebert": Architecture(
        new_fields=lambda config: {
            "embedding_size": max(1, config.hidden_size // 4),
            "intra_bottleneck_size": config.num_attention_heads
            * math.ceil(config.hidden_size / config.num_attention_heads / 4),
        },
        requirements=(
            Requirement("trigram_input", False, "a row's last token then reads the padding"),
        ),
    ),
    "mvp": _BART,
    "neomme": replace(
        _PARTLY_FLOAT32,
        new_fields=lambda config: {"num_key_value_heads": math.gcd(4, config.num_attention_heads)},
        undeclared_fields={"per_layer_config": dict},
        can_drop_layers=False,
        why_all_layers_stay="its value embeddings go to its first and its last global layer",
        note="The image patch embeddings are not trained.",
    ),
    "nomic_bert": _PARTLY_FLOAT32,
    "rembert": Architecture(
        new_fields=lambda config: {
            "input_embedding_size": min(256, config.hidden_size),
            "output_embedding_size": round(config.hidden_size * 1664 / 1152),  # As published.
        }
    ),
    "roberta": ROBERTA,
    "roberta-prelayernorm": _LIKE_ROBERTA,
    "roc_bert": Architecture(
        new_fields=lambda config: {
            "enable_pronunciation": False,
            "enable_shape": False,
            "shape_embed_dim": 1,  # These two tables exist even when they are not used.
            "pronunciation_embed_dim": 1,
        },
        note="It gets no shape or pronunciation ids.",
    ),
    "roformer": Architecture(
        can_add_positions=False, note="Its table of rotations is trained, as in transformers."
    ),
    "squeezebert": Architecture(
        new_fields=lambda config: {"embedding_size": config.hidden_size},
        note="Its layers are convolutions, so Muon is refused.",
    ),
    "tapas": Architecture(note="It reads text, and no tables."),
    "ultrabert": replace(
        _PARTLY_FLOAT32,
        new_fields=lambda config: {"prediction_head_size": min(768, config.hidden_size)},
        undeclared_fields={"attention_windows": list, "rope_theta": list},
    ),
    "xlm": _XLM,
    "xlm-roberta": ROBERTA,
    "xlm-roberta-xl": _LIKE_ROBERTA,
    "xmod": replace(
        _LIKE_ROBERTA,
        new_fields=lambda config: {"default_language": config.languages[0]},
        prepare=_cast_adapter_outputs,
        note="`model.config.default_language` chooses the adapters that are trained.",
    ),
}
