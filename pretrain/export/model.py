"""Copies the model of a checkpoint into a folder, with a tokenizer that is fitted to it."""

import shutil
from pathlib import Path
from typing import Any

from pretrain.checkpoint.store import Weights
from pretrain.data.tokenizer.base import Tokenizer
from pretrain.data.tokenizer.export import ExportedTokenizer
from pretrain.data.tokenizer.folders import SETTINGS_FILE
from pretrain.export.card import model_class_in, write_model_card
from pretrain.files import file_digest, replacing_files
from pretrain.models.architectures.registry import ARCHITECTURES, usable_positions
from pretrain.models.config import read_config, read_fields

CARD_FILE = "README.md"


def tokenizer_for_export(tokenizer: Tokenizer, model_config: Any, segments: int) -> Any:
    """The result has transformers' method `save_pretrained`."""
    max_length = usable_positions(model_config)
    token_type_count = getattr(model_config, "type_vocab_size", 1)
    return ExportedTokenizer(tokenizer.transformers, max_length, token_type_count, segments)


def is_export_of(weights: Weights, target: Path) -> bool:
    return all((target / name).exists() for name in weights.files) and all(
        file_digest(target / name) == digest for name, digest in weights.tensor_files.items()
    )


def export_model(weights: Weights, target: Path) -> None:
    """If the folder exists, any files that the user has added to it are kept."""
    if is_export_of(weights, target):
        write_model_card(target, weights)
        return
    with replacing_files(target) as folder:
        write_export(weights, folder, target)


def write_export(weights: Weights, folder: Path, target: Path) -> None:
    """`folder` is about to replace the files of `target`, whose card the user may have edited."""
    _copy_model(weights, folder)
    if (target / CARD_FILE).is_file():
        shutil.copyfile(target / CARD_FILE, folder / CARD_FILE)
    write_model_card(folder, weights)


def _copy_model(weights: Weights, folder: Path) -> None:
    model_class_in(weights.model_folder)  # A bad config.json is refused before it is copied.
    for name in weights.files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(weights.model_folder / name, folder / name)
    model_type = read_fields(weights.model_folder, "CHECKPOINT").get("model_type")
    if str(model_type) not in ARCHITECTURES or weights.config.model.trust_code_from:
        return  # A custom objective or custom code built the model, so its limits are unknown.
    # The tokenizer is written anew, since an earlier release or someone else may have saved it.
    stored = Tokenizer(weights.model_folder)
    model_config = read_config(weights.model_folder, "CHECKPOINT")
    tokenizer = tokenizer_for_export(stored, model_config, weights.config.data.segments)
    for name in weights.files:
        if Path(name).name == SETTINGS_FILE:
            tokenizer.save_pretrained((folder / name).parent)
