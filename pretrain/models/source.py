"""Where a run's networks come from: a new config, a folder, a hub name or a checkpoint.

The warnings here are about what gives trained weights their meaning: the model's config, its
vocabulary, and the other files in its folder. `weights.py` warns about single tensors.
"""

from __future__ import annotations

import copy
import json
import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForMaskedLM

from pretrain.config.model import ModelConfig
from pretrain.config.tokenizer import TokenizerConfig
from pretrain.data.tokenizer.base import Tokenizer
from pretrain.data.tokenizer.loading import has_tokenizer, load_tokenizer
from pretrain.errors import InputError, SettingError
from pretrain.hub import SMALL_FILES, download
from pretrain.models.architectures.registry import architecture_of, position_count
from pretrain.models.config import (
    BUILT_IN_ATTENTION,
    CUSTOM_CODE_REMEDY,
    FIELDS_THAT_LOAD,
    INIT_FROM,
    apply_to_trained,
    field_names_for,
    read_config,
    read_config_like,
    read_fields,
)
from pretrain.models.custom_code import CustomCode, check_is_exact, keep_saved_classes
from pretrain.models.resize import (
    VocabularyChange,
    copy_resized,
    updated_config,
    vocabulary_change_for,
)
from pretrain.models.sentence_folder import (
    MODULES_FILE,
    modules_folder,
    readable_modules,
    transformer_folder,
)
from pretrain.models.weights import WEIGHT_FIELDS, WeightLoader, check_weights, full_name, record_of

_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # In order of preference.
log = logging.getLogger(__name__)

# Under any value of these fields, the trained weights compute the same outputs.
_FREE_FIELDS = re.compile(
    r"(?!token_).*dropout.*|.*layerdrop|init_std|(initializer|summary|sparse)_.*"
    r"|(bos|eos|cls|sep)_token_id|use_cache|max_position_embeddings|classifier_pooling"
    r"|deterministic_flash_attn|default_language"
)
_PLACEHOLDER_TOKEN = re.compile(r"[\[<]unused_?\d+[\]>]")  # Users rename these to add words.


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


def warn_about_changed_fields(folder: Path, config: Any, fields: dict[str, Any]) -> None:
    """`config` is that of the weights in `folder`, after the user's `fields` were applied to it."""
    trained = read_config_like(config, folder, INIT_FROM)
    pad_id_matters = architecture_of(config).positions_follow_padding_id
    for name, _, reason, _ in architecture_of(config).requirements:
        if name not in fields and (old := getattr(trained, name)) != getattr(config, name):
            log.warning(
                "%s has %s %s, which cannot be trained exactly: %s. The run and export use %s.",
                *(folder, name, old, reason, getattr(config, name)),
            )
    for name in (field for given in fields for field in field_names_for(config, given)):
        old, new = getattr(trained, name, None), getattr(config, name)
        is_free = _FREE_FIELDS.fullmatch(name) or (name == "pad_token_id" and not pad_id_matters)
        if old != new and not is_free:
            log.warning(
                "model.config.%s is %s, but the weights in %s were trained with %s. Remove that "
                "key to use them as they were trained.",
                *(name, json.dumps(new), folder, json.dumps(old)),
            )


def warn_about_ignored_parts(folder: Path, key: str, config: Any) -> None:
    """Name what the folder adds to the transformers model that `config` describes."""
    fields = read_fields(folder, key)
    kept = config.to_dict()
    ignored = [name for name in FIELDS_THAT_LOAD if fields.get(name) and not kept.get(name)]
    if fields.get("attn_implementation") not in (None, *BUILT_IN_ATTENTION):
        ignored.append("attn_implementation")
    # transformers 5 has lost the relative position embeddings of BERT and its relatives.
    has_position_table = not kept.keys() & {"rope_parameters", "position_embedding_type"}
    if has_position_table and fields.get("position_embedding_type") not in (None, "absolute"):
        ignored.append("position_embedding_type")
    if ignored:
        log.warning(
            "These fields of %s/config.json are ignored, and left out of the export: %s. The "
            "weights are loaded into transformers' %s, which may not be how they were trained."
            "%s",
            *(folder, ", ".join(ignored), config.model_type),
            f" {CUSTOM_CODE_REMEDY}" * ("auto_map" in ignored),
        )
    if (folder / "adapter_config.json").exists():
        log.warning(
            "The weights of the adapter in %s (adapter_config.json) are not used or exported. To "
            "keep them, merge the adapter into the model first.",
            folder,
        )


def warn_about_encoder(network: Any, folder: Path) -> None:
    """Name the missing and the unused tensors that bear on the hidden states, and no head's."""
    record = record_of(network)
    problems = {
        "lacks weights of the encoder, which are random": record.missing_names,
        "has weights that the encoder does not use": list(record.unused_tensors),
    }
    in_encoder = rf"{network.base_model_prefix}\.(?!pooler\.)"
    for problem, names in problems.items():
        if found := [name for name in names if re.match(in_encoder, full_name(network, name))]:
            log.warning("%s %s: %s.", folder, problem, ", ".join(found))


def warn_about_sentence_modules(folder: Path) -> None:
    """Call this if the run takes the transformer, without the modules that follow it."""
    folder = modules_folder(folder)
    if dropped := [str(module) for module in readable_modules(folder)[1:]]:
        log.warning(
            "These sentence-transformers modules of %s are not used or exported: %s. The export's "
            "text embeddings will differ from this model's.",
            *(folder, ", ".join(dropped)),
        )


def warn_about_other_vocabulary(tokenizer: Tokenizer, folder: Path, key: str, cache: Path) -> None:
    """`tokenizer` is the run's, and `key` is the setting that named the weights in `folder`."""
    try:
        trained = has_tokenizer(folder) and load_tokenizer(
            TokenizerConfig(), str(folder), key, cache
        )
    except InputError:  # The run does not depend on this tokenizer.
        trained = False
    if not trained:
        log.warning(
            "%s has no tokenizer to compare the run's with. If the run's vocabulary is a new one, "
            "the trained word embeddings of %s lose their meaning. To have this checked, put the "
            "model's own tokenizer in that folder. Then model.new_vocabulary=true can also carry "
            "them over to a new vocabulary.",
            *(folder, key),
        )
        return
    tokens = {id_: token for token, id_ in tokenizer.token_ids.items()}
    changed = sorted(
        (id_, token)
        for token, id_ in trained.token_ids.items()
        if tokens.get(id_, token) != token and not _PLACEHOLDER_TOKEN.fullmatch(token)
    )
    if changed:
        id_, token = changed[0]
        log.warning(
            "The run's vocabulary gives %d of the trained word embeddings of %s to other tokens. "
            "For example, id %d is %r in %s, and is now %r. Use that model's own tokenizer to keep "
            "their meaning, or set model.new_vocabulary=true.",
            *(len(changed), key, id_, token, folder, tokens[id_]),
        )
