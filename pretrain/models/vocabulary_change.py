"""Deciding how the run's tokenizer changes the vocabulary of the model in `model.init_from`."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from pretrain.config.schema import ModelConfig
from pretrain.data.tokenizer.base import Tokenizer
from pretrain.data.tokenizer.extension import Extension
from pretrain.data.tokenizer.loading import tokenizer_of_model
from pretrain.data.tokenizer.spelling import origins_after_growth, origins_in_other_vocabulary
from pretrain.errors import SettingError
from pretrain.models.architectures.base import SPECIAL_IDS
from pretrain.models.architectures.registry import architecture_of
from pretrain.models.config_file import read_config_like
from pretrain.models.loading import ModelSource
from pretrain.models.new_rows import NewRowsSource, with_fields

log = logging.getLogger(__name__)


def require_own_tokenizer(folder: Path, cache: Path) -> Tokenizer:
    if own := tokenizer_of_model(folder, cache):
        return own
    raise SettingError(
        "model.new_vocabulary",
        f"{folder} has no tokenizer, so nothing says which token each of its embeddings is for. "
        "Copy the files of the model's own tokenizer, such as its vocab.txt, into that folder.",
    )


def source_for_tokenizer(
    source: ModelSource, model: ModelConfig, tokenizer: Tokenizer, cache: Path
) -> ModelSource:
    """Return `source` itself if its weights already have a trained row for every token."""
    assert source.folder is not None
    size, row_count = tokenizer.vocabulary.size, source.config.vocab_size
    extension = Extension.of(tokenizer)
    if model.new_vocabulary:
        own = require_own_tokenizer(source.folder, cache)
        origins = origins_in_other_vocabulary(tokenizer, own, row_count)
        ids = {
            name: getattr(tokenizer.vocabulary, role)
            for name, role in (*SPECIAL_IDS, *architecture_of(source.config).special_ids)
            if getattr(source.config, name, None) is not None
        }
    elif extension or size > row_count:
        # Some tables have spare rows after their tokenizer's last id, which were never trained.
        if trained := tokenizer_of_model(source.folder, cache):
            trained_count = min(row_count, trained.vocabulary.size)
        else:
            trained_count = min(row_count, extension.first_new_id if extension else size)
        if trained_count >= size:
            return source
        origins, ids = origins_after_growth(tokenizer, trained_count, max(size, row_count)), {}
    else:
        return source

    fields = {"vocab_size": len(origins.old_ids), **ids}
    _check_not_set(fields, model)
    stored = read_config_like(source.config, source.folder, "model.init_from")
    trained_fields = {name: getattr(stored, name) for name in fields}
    config = with_fields(source.config, fields)
    if "max_position_embeddings" in model.config:
        config.max_position_embeddings = source.config.max_position_embeddings
    without_pieces = origins.old_ids.count([])
    log.info(
        "Of the %s tokens, %s keep their trained embeddings, and %s start from those of their "
        "former pieces.%s",
        *(f"{size:,}", f"{origins.shared_count:,}"),
        f"{size - origins.shared_count - without_pieces:,}",
        f" The other {without_pieces:,} have no known piece, and start from the mean embedding."
        * bool(without_pieces),
        extra={"workers_repeat_it": True},
    )
    return NewRowsSource.of(replace(source, config=config), origins.old_ids, trained_fields)


def _check_not_set(fields: dict[str, Any], model: ModelConfig) -> None:
    for name, value in fields.items():
        if model.config.get(name, value) != value:
            raise SettingError(
                f"model.config.{name}",
                f"it is {model.config[name]}, but this tokenizer needs {value}. Remove this key.",
            )
