"""A small model of any type from transformers, and a plain step on such a model."""

import dataclasses

import torch
import torch.nn.functional as F
import transformers

from support.published import SIZES

_BART = {
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24,
}
_RELATIVE = {"relative_attention": True, "pos_att_type": "p2c|c2p", "position_biased_input": False}
# What each type needs to be small, and the settings of its best-known published models.
FIELDS = {
    **dict.fromkeys(["bart", "mbart", "mvp"], _BART),
    "albert": {"embedding_size": 8},
    "big_bird": {"attention_type": "original_full"},
    "convbert": {"embedding_size": 16},
    "deberta": _RELATIVE,
    "deberta-v2": {
        **_RELATIVE,
        "position_buckets": 8,
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "conv_kernel_size": 3,
        "conv_act": "gelu",
        "legacy": False,
    },
    "distilbert": {"hidden_dim": 24},
    "electra": {"embedding_size": 8},
    "esm": {"position_embedding_type": "rotary", "token_dropout": True, "mask_token_id": 4},
    "flaubert": {"pad_index": 0},
    "layoutlm": {"max_2d_position_embeddings": 4},
    "longformer": {"attention_window": 4},
    "luke": {"entity_vocab_size": 5, "entity_emb_size": 8},
    "mobilebert": {"embedding_size": 8, "intra_bottleneck_size": 8, "trigram_input": False},
    "modernbert": {"local_attention": 8},
    "neomme": {"num_key_value_heads": 1, "head_dim": 16, "embedding_rank": 8, "patch_size": 2},
    "rembert": {"input_embedding_size": 8, "output_embedding_size": 12},
    "roc_bert": {"shape_vocab_size": 3, "pronunciation_vocab_size": 3},
    "squeezebert": {"embedding_size": 16},
    "ultrabert": {"prediction_head_size": 8, "sliding_window": 4},
    "xmod": {"languages": ["en_XX", "de_DE"], "default_language": "de_DE"},
}


def tiny_model(model_type, **fields):
    """It has no dropout, and every trained tensor is random."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    rates = {
        field.name: 0.0
        for field in dataclasses.fields(config_class)
        if "dropout" in field.name and type(field.default) is float
    }
    sizes = {config_class.attribute_map.get(name, name): size for name, size in SIZES.items()}
    if model_type == "funnel":
        sizes["block_sizes"] = [1] * sizes.pop("num_hidden_layers")
    config = config_class(**sizes | rates | FIELDS.get(model_type, {}) | fields)
    model = transformers.AutoModelForMaskedLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.data.normal_(float(is_gain), 0.3, generator=generator)
    return model.eval()


def texts_of(input_ids, attention_mask):
    """Each row alone, so that what transformers computes cannot depend on any padding."""
    return [row[real == 1][None] for row, real in zip(input_ids, attention_mask, strict=True)]


def masked_loss(model, inputs):
    texts = texts_of(inputs["input_ids"], inputs["attention_mask"])
    logits = torch.cat([model(input_ids=text).logits[0] for text in texts])
    return F.cross_entropy(logits, inputs["labels"][inputs["attention_mask"] == 1])


def contrastive_loss(model, inputs, temperature=0.2):
    def embed(view):
        texts = texts_of(inputs[f"{view}_input_ids"], inputs[f"{view}_attention_mask"])
        means = [model(input_ids=text).last_hidden_state.mean(dim=1) for text in texts]
        return F.normalize(torch.cat(means))

    return F.cross_entropy(embed("anchor") @ embed("candidate").T / temperature, inputs["labels"])


def clipped_gradient(model, loss, max_norm):
    """The gradient by name, and its norm before the clip."""
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    return {
        name: torch.zeros_like(p) if p.grad is None else p.grad * min(1, max_norm / norm)
        for name, p in model.named_parameters()
    }, norm.item()
