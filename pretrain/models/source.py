"""Where a run's networks come from: a new config, a folder, a hub name or a checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForMaskedLM

from pretrain.config.schema import ModelConfig
from pretrain.data.tokenizer.base import Tokenizer
from pretrain.errors import InputError, SettingError
from pretrain.hub import SMALL_FILES, download
from pretrain.models.architectures.registry import architecture_of, position_count
from pretrain.models.config import INIT_FROM, apply_to_trained, read_config, read_config_like
from pretrain.models.custom_code import CustomCode, check_is_exact, keep_saved_classes
from pretrain.models.resize import (
    VocabularyChange,
    copy_resized,
    updated_config,
    vocabulary_change_for,
)
from pretrain.models.sentence_folder import MODULES_FILE, readable_modules, transformer_folder
from pretrain.models.weights import WEIGHT_FIELDS, WeightLoader, check_weights, record_of

_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # In order of preference.


@dataclass(frozen=True)
class ModelSource:
    """A transformers config and, unless the model is new, the folder with its weights.

    The config may have other positions or another vocabulary than those weights.
    """

    config: Any
    folder: Path | None = None
    dtype: torch.dtype = torch.float32
    is_checkpoint: bool = False
    # This pattern matches the names of tensors in the folder that another part of the run takes.
    used_elsewhere: str = ""
    code: CustomCode | None = None
    vocabulary_change: VocabularyChange | None = None
    key: str = INIT_FROM  # The config key that named the model. Errors name it.
    hub_name: str | None = None

    def build(self, auto_class: Any) -> Any:
        """The model with the head of `auto_class`, such as `AutoModelForMaskedLM`."""
        if self.folder:
            model = self._trained(auto_class, self.folder)
        else:
            model = self._new(auto_class, copy.deepcopy(self.config))
            model.build_record = record_of(model)
        architecture_of(self.config).prepare(model)
        if self.code:
            keep_saved_classes(model)
            check_is_exact(model.eval(), has_head=auto_class is AutoModelForMaskedLM)
        return model

    def load(self, name: str | Path, key: str) -> ModelSource:
        """A second model, from a hub name or a folder, with the config that it was saved with.

        It has this source's dtype, and also its model type if its config.json names none. A model
        that cannot be used is refused by `key`, the config key that `name` came from.
        """
        return self._open_second(name, key, is_checkpoint=False)

    def load_subfolder(self, subfolder: str) -> ModelSource | None:
        """The second model that was exported beside this one, if there is one."""
        if not (self.folder and (self.folder / subfolder).is_dir()):
            return None
        if self.hub_name:
            _download_weights(self.hub_name, self.key, subfolder)
        return self._open_second(self.folder / subfolder, self.key, self.is_checkpoint)

    def for_tokenizer(self, tokenizer: Tokenizer, model: ModelConfig, cache: Path) -> ModelSource:
        """The same trained model, with a row for every token of the run's tokenizer."""
        assert self.folder is not None
        change = vocabulary_change_for(tokenizer, self.config, self.folder, model, cache)
        source = self.with_vocabulary(change)
        if "max_position_embeddings" in model.config:  # It holds even if the padding id moves.
            source.config.max_position_embeddings = self.config.max_position_embeddings
        return source

    def with_vocabulary(self, change: VocabularyChange | None) -> ModelSource:
        """A second model that has the old vocabulary can take the main model's `change` too."""
        if change is None:
            return self
        config = updated_config(self.config, change.fields)
        return replace(self, config=config, vocabulary_change=change)

    def _open_second(self, name: str | Path, key: str, is_checkpoint: bool) -> ModelSource:
        model_type = None if self.code else self.config.model_type

        def config_in(folder: Path) -> Any:
            try:
                config = read_config(folder, key, model_type)
                return apply_to_trained(config, ModelConfig(), folder, key)
            except SettingError as error:  # The keys under `model` do not reach a second model.
                raise SettingError(key, error.problem) from error

        return _open(name, key, config_in, self.dtype, is_checkpoint)

    def _new(self, auto_class: Any, config: Any) -> Any:
        new = (
            self.code.model_class(auto_class)._from_config if self.code else auto_class.from_config
        )
        # The weights are drawn in float32 in every precision, so that one seed gives one model.
        # Loading unfreezes tables of sinusoids, so frozen ones would change a run that is resumed.
        return new(config, dtype=torch.float32).to(self.dtype).requires_grad_()

    def _trained(self, auto_class: Any, folder: Path) -> Any:
        """The weights are loaded in the shape that they were saved in, and then resized."""
        stored, change = read_config_like(self.config, folder, self.key), self.vocabulary_change
        resized_fields = [*change.fields] if change else []
        if position_count(self.config) != position_count(stored):
            resized_fields.append("max_position_embeddings")
        loader = WeightLoader(folder, self.dtype, self.is_checkpoint, self.used_elsewhere)
        model_class = self.code.model_class(auto_class) if self.code else auto_class
        trained = loader.load(model_class, _taking(self.config, resized_fields, stored), stored)
        if not resized_fields:
            return trained
        model = self._new(auto_class, _taking(self.config, WEIGHT_FIELDS, trained.config))
        for note in copy_resized(trained, model, change):
            loader.warn("%s", note)
        model.build_record = record = record_of(trained)
        if change:
            record.unused_tensors.update(change.fit_unused(record.unused_tensors, trained.config))
        return model


def _taking(config: Any, names: Iterable[str], other: Any) -> Any:
    """A copy of `config` that takes the values of these fields from `other`."""
    changed = copy.deepcopy(config)
    changed.update({name: getattr(other, name) for name in names if hasattr(other, name)})
    return changed


def open_source(
    name: str | Path,
    model: ModelConfig,
    dtype: torch.dtype = torch.float32,
    is_checkpoint: bool = False,
) -> ModelSource:
    """The run's main model, from a folder, a hub name or a checkpoint's model folder.

    `model` is the config's section. Its fields are applied, and refused if the weights do not fit.
    """
    code = CustomCode.fetch(model.trust_code_from) if model.trust_code_from else None

    def config_in(folder: Path) -> Any:
        if code:
            return apply_to_trained(code.read_config(folder), model, folder, INIT_FROM)
        config = read_config(folder, INIT_FROM, model.architecture)
        return apply_to_trained(config, model, folder, INIT_FROM)

    return replace(_open(name, INIT_FROM, config_in, dtype, is_checkpoint), code=code)


def _open(
    name: str | Path,
    key: str,
    config_in: Callable[[Path], Any],
    dtype: torch.dtype,
    is_checkpoint: bool,
) -> ModelSource:
    folder, hub_name = Path(name), None
    if not is_checkpoint:  # A checkpoint's files have been checked against their digests.
        if not folder.exists():
            folder = _download_model(hub_name := str(name), key, config_in)
        _check_complete(folder := transformer_folder(folder), str(name), key)
    return ModelSource(config_in(folder), folder, dtype, is_checkpoint, key=key, hub_name=hub_name)


def _check_complete(folder: Path, name: str, key: str) -> None:
    if not _is_complete(folder):
        inner = next((sub for sub in ("export", "model") if _is_complete(folder / sub)), None)
        remedy = (
            f"Did you mean {folder / inner}?" if inner else "Name a transformers model's folder."
        )
        raise SettingError(key, f"{name} lacks config.json or weights. {remedy}")
    try:
        check_weights(folder)
    except InputError as error:
        raise SettingError(key, str(error)) from error


def _has_config(folder: Path) -> bool:
    return (folder / "config.json").exists()


def _is_complete(folder: Path) -> bool:
    folder = transformer_folder(folder)
    return _has_config(folder) and any(any(folder.glob(w)) for w in _WEIGHTS)


def _download_model(name: str, key: str, check_config: Callable[[Path], object]) -> Path:
    """`check_config` can refuse the model before any weights are downloaded."""
    folder = download(name, key, ["config.json", MODULES_FILE], _has_config)
    # The config.json of an early sentence-transformers model is not its transformer's.
    if _has_config(folder) and not any(first.path for first in readable_modules(folder)[:1]):
        check_config(folder)
    for weights in _WEIGHTS:
        folder = download(name, key, [*SMALL_FILES, weights], _is_complete)
        if any(folder.glob(weights)):
            break
    # Each module of a sentence-transformers model has a folder of weights, in either format.
    for module in readable_modules(folder):
        if module.path and module.kind not in ("Pooling", "Normalize"):
            _download_weights(name, key, module.path)
    return folder


def _download_weights(name: str, key: str, subfolder: str) -> None:
    for weights in _WEIGHTS:
        pattern = f"{subfolder}/{weights}"
        if any(download(name, key, [pattern], lambda _: True).glob(pattern)):
            break
