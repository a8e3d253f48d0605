"""Writes a model that needs custom code, as its author would publish it."""

import json

import torch

from support.published import write_tensors
from support.workspace import VOCABULARY

# Importing this leaves a file at MARKER. With `uses_mask` false, the model reads its padding.
CODE = """
import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, MaskedLMOutput

open(MARKER, "w").close()


class BagConfig(PreTrainedConfig):
    model_type = "bag"

    def __init__(self, vocab_size=9, width=4, squash="relu", uses_mask=True, **others):
        super().__init__(**others)
        self.vocab_size, self.width = vocab_size, width
        self.squash, self.uses_mask = squash, uses_mask


class Bag(PreTrainedModel):
    config_class, base_model_prefix, _input_embed_layer = BagConfig, "encoder", "words"

    def __init__(self, config):
        super().__init__(config)
        self.words = torch.nn.Embedding(config.vocab_size, config.width)
        self.post_init()

    def forward(self, input_ids, attention_mask):
        words = self.words(input_ids)
        seen = words * attention_mask[..., None] if self.config.uses_mask else words
        squash = getattr(torch, self.config.squash)
        return BaseModelOutput(squash(words + seen.sum(dim=1, keepdim=True) / 10))


class MaskedBag(PreTrainedModel):
    config_class, base_model_prefix = BagConfig, "encoder"

    def __init__(self, config):
        super().__init__(config)
        self.encoder = Bag(config)
        self.head = torch.nn.Linear(config.width, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids, attention_mask=None):
        return MaskedLMOutput(logits=self.head(self.encoder(input_ids, attention_mask)[0]))
"""


def write_code(folder, marker):
    (folder / "bag.py").write_text(CODE.replace("MARKER", repr(str(marker))))


def publish_custom_model(folder, marker, **fields):
    folder.mkdir()
    write_code(folder, marker)
    classes = {"AutoConfig": "BagConfig", "AutoModel": "Bag", "AutoModelForMaskedLM": "MaskedBag"}
    auto_map = {auto_class: f"bag.{name}" for auto_class, name in classes.items()}
    usual = {"model_type": "bag", "vocab_size": len(VOCABULARY), "width": 8, "squash": "tanh"}
    (folder / "config.json").write_text(json.dumps(usual | {"auto_map": auto_map} | fields))
    words, head = torch.randn(2, len(VOCABULARY), 8, generator=torch.Generator().manual_seed(0))
    write_tensors(folder, {"encoder.words.weight": words.clone(), "head.weight": head.clone()})
    return folder
