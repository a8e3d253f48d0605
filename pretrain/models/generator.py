"""ELECTRA's generator: its size, where its weights come from, and the embeddings it shares."""

from __future__ import annotations

import copy
import logging
from typing import Any

from transformers import AutoConfig

from pretrain.config.objectives import RtdOptions
from pretrain.models.configuring import sizes_for_width
from pretrain.models.source import ModelSource

log = logging.getLogger(__name__)

GENERATOR_FOLDER = "generator"


def generator_source(discriminator: ModelSource, options: RtdOptions) -> ModelSource:
    """The generator stored beside the discriminator if there is one, else a new, narrower one."""
    folder = discriminator.folder and discriminator.folder / GENERATOR_FOLDER
    if folder and folder.is_dir():
        config = AutoConfig.from_pretrained(folder)
        for name in ("hidden_dropout_prob", "attention_probs_dropout_prob"):
            setattr(config, name, getattr(discriminator.config, name))
        return ModelSource(config, folder, discriminator.dtype)
    if folder:
        log.warning("There is no %s, so the generator is newly initialized.", folder)
    config = copy.deepcopy(discriminator.config)
    config.hidden_size = max(1, round(config.hidden_size * options.generator_width))
    config.update(sizes_for_width(config.hidden_size))
    return ModelSource(config, None, discriminator.dtype)


def share_embeddings(generator: Any, discriminator: Any) -> None:
    """As published: token, position and type embeddings, and their norm, are one set of tensors."""
    generator.electra.embeddings = discriminator.electra.embeddings
    if generator.config.tie_word_embeddings:
        generator.generator_lm_head.weight = discriminator.get_input_embeddings().weight
