"""Copies the model of a checkpoint into a folder, with a tokenizer that is fitted to it."""

import shutil
from pathlib import Path
from typing import Any

from pretrain.checkpoint.store import Weights
from pretrain.data.tokenizer.base import Tokenizer
from pretrain.data.tokenizer.export import ExportedTokenizer
from pretrain.data.tokenizer.folders import SETTINGS_FILE
from pretrain.export.card import model_class_in, write_model_card
from pretrain.files import atomic_folder, file_digest, flush_to_disk, scratch_folder
from pretrain.models.architectures.registry import ARCHITECTURES, usable_positions
from pretrain.models.config import read_config, read_fields


def tokenizer_for_export(tokenizer: Tokenizer, model_config: Any, segments: int) -> Any:
    """The result has transformers' method `save_pretrained`."""
    max_length = usable_positions(model_config)
    token_type_count = getattr(model_config, "type_vocab_size", 1)
    return ExportedTokenizer(tokenizer.transformers, max_length, token_type_count, segments)


def export_model(weights: Weights, target: Path) -> None:
    """If the folder exists, any files that the user has added to it are kept."""
    if not target.exists():
        with atomic_folder(target) as partial:
            write_export(weights, partial)
        return
    is_current = all(
        (target / name).is_file() and file_digest(target / name) == digest
        for name, digest in weights.tensor_files.items()
    )
    if names := [name for name in weights.files if not (is_current and (target / name).exists())]:
        # All files are written before any is replaced, so a full disk leaves the old model. The
        # weights go last, so that an export cut short is not taken for a current one.
        with scratch_folder(target) as scratch:
            _copy_model(weights, scratch)
            for name in names:
                flush_to_disk(scratch / name)
            for name in sorted(names, key=lambda name: name in weights.tensor_files):
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(scratch / name, target / name)
    write_model_card(target, weights)


def write_export(weights: Weights, folder: Path) -> None:
    _copy_model(weights, folder)
    write_model_card(folder, weights)


def _copy_model(weights: Weights, folder: Path) -> None:
    model_class_in(weights.model_folder)  # A bad config.json is refused before it is copied.
    for name in weights.files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(weights.model_folder / name, folder / name)
    config = weights.config
    model_type = read_fields(weights.model_folder, "CHECKPOINT").get("model_type")
    if str(model_type) not in ARCHITECTURES or config.model.trust_code_from:
        return  # A custom objective or custom code built the model, so its limits are unknown.
    # The tokenizer is written anew, since an earlier release or someone else may have saved it.
    Tokenizer(weights.model_folder)  # If it is damaged, the error names the checkpoint.
    model_config = read_config(weights.model_folder, "CHECKPOINT")
    tokenizer = tokenizer_for_export(Tokenizer(folder), model_config, config.data.segments)
    for name in weights.files:
        if Path(name).name == SETTINGS_FILE:
            tokenizer.save_pretrained((folder / name).parent)
