"""Where a run's networks come from: a new config, a folder, a hub name or a checkpoint.

The checks here are of what gives trained weights their meaning: the model's config, its vocabulary,
and the other files in its folder. `weights.py` checks single tensors.
"""

from __future__ import annotations

import copy
import json
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForMaskedLM

from pretrain.config.model import ModelConfig
from pretrain.config.tokenizer import TokenizerConfig
from pretrain.data.tokenizer.base import Tokenizer
from pretrain.data.tokenizer.loading import tokenizer_of_model
from pretrain.data.tokenizer.trimming import untrimmed
from pretrain.errors import InputError, SettingError
from pretrain.files import user_cache_dir
from pretrain.hub import SMALL_FILES, download
from pretrain.models.architectures.registry import architecture_of, position_count
from pretrain.models.config import (
    CUSTOM_CODE_REMEDY,
    INIT_FROM,
    apply_to_trained,
    difference,
    parameter_count,
    read_config,
    read_config_like,
    read_fields,
)
from pretrain.models.custom_code import CustomCode, check_is_exact, keep_saved_classes
from pretrain.models.depth import FIELDS_OF_EACH_LAYER, config_with_layers, layers_to_keep
from pretrain.models.neighbors import attend_to_neighbors
from pretrain.models.resize import (
    VocabularyChange,
    change_for_trimming,
    copy_resized,
    updated_config,
    vocabulary_change_for,
)
from pretrain.models.sentence_folder import MODULES_FILE, readable_modules, transformer_folder
from pretrain.models.weights import WEIGHT_FIELDS, WeightLoader, check_weights, listed, record_of

log = logging.getLogger(__name__)

_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # In order of preference.
# transformers has adopted the code of these types, whose published configs still name their own.
_ADOPTED_TYPES = (
    "esmc",
    "eurobert",
    "gte",
    "jina_embeddings_v3",
    "neomme",
    "nomic_bert",
    "ultrabert",
)
# Any other value of these fields changes the model, but most config classes do not read them.
_IGNORED_FIELDS = {
    "position_embedding_type": "absolute",  # transformers 5 has lost BERT's relative positions.
    "transformers_weights": "model.safetensors",
    "configuration_files": None,
    "per_layer_config": None,
}
_LEAST_ROWS_USED = 0.9  # A table may be padded, but a tokenizer that is much smaller is another's.
_PLACEHOLDER_TOKEN = re.compile(r"[\[<]unused_?\d+[\]>]")  # Users rename these to add words.


@dataclass(frozen=True)
class ModelSource:
    """A transformers config and, unless the model is new, the folder with its weights.

    The config may have other positions, another vocabulary or fewer layers than those weights. The
    folder of a hub model may have only its small files until `fetch_weights` is called.
    """

    config: Any
    folder: Path | None = None
    dtype: torch.dtype = torch.float32
    is_checkpoint: bool = False
    # This pattern matches the names of tensors in the folder that another part of the run takes.
    used_elsewhere: str = ""
    replaced: str = ""  # This one matches those that are drawn anew, such as another task's head.
    code: CustomCode | None = None
    vocabulary_change: VocabularyChange | None = None
    kept_layers: Sequence[int] = ()  # If it is empty, all layers stay.
    key: str = INIT_FROM  # The config key that named the model. Errors name it.
    hub_name: str | None = None
    accepts_differences: bool = False
    neighbor_init: bool = False
    cache: Path = field(default_factory=user_cache_dir)  # The run's `data.cache_dir`.

    def build(self, auto_class: Any) -> Any:
        """The model with the head of `auto_class`, such as `AutoModelForMaskedLM`."""
        if self.folder:
            model = self._trained(auto_class, self.folder)
        else:
            model = self._new(auto_class, copy.deepcopy(self.config))
            if self.neighbor_init:
                attend_to_neighbors(model.base_model)
            model.build_record = replace(record_of(model), new_names=list(model.state_dict()))
        # This is set only if a resume would load the same weights again, from the same place.
        model.name_or_path = "" if self.key == INIT_FROM or not self.folder else str(self.folder)
        architecture_of(self.config).prepare(model)
        if self.code:
            keep_saved_classes(model)
            check_is_exact(model.eval(), has_head=auto_class is AutoModelForMaskedLM)
        return model

    def fetch_weights(self) -> None:
        """Download a hub model's weights. This is put off, so that a refusal costs no download."""
        if self.hub_name:
            folder = _download_model(self.hub_name, self.key)
            _check_complete(transformer_folder(folder), self.hub_name, self.key)

    def tokenizer(self) -> Tokenizer | None:
        """The one that was saved with the weights, if there is one."""
        return tokenizer_of_model(self.folder, self.cache) if self.folder else None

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

    def for_tokenizer(self, tokenizer: Tokenizer, model: ModelConfig) -> ModelSource:
        """The same trained model, with a row for every token of the run's tokenizer."""
        assert self.folder is not None
        whole = untrimmed(tokenizer) if model.trim_vocabulary else tokenizer
        change = vocabulary_change_for(whole, self.config, self.folder, model, self.cache)
        source = self.with_vocabulary(change)
        if model.trim_vocabulary:
            before = source.config
            source = self.with_vocabulary(
                change_for_trimming(whole, tokenizer, before, change, model)
            )
            sizes = f"from {whole.vocabulary.size:,} to {tokenizer.vocabulary.size:,} tokens"
            if not self.code:
                old, new = map(parameter_count, (before, source.config))
                sizes += f", and the model from {old:,} to {new:,} parameters"
            log.info("Trimmed the vocabulary %s.", sizes, extra={"workers_repeat_it": True})
        if "max_position_embeddings" in model.config:  # It holds even if the padding id moves.
            source.config.max_position_embeddings = self.config.max_position_embeddings
        return source

    def with_vocabulary(self, change: VocabularyChange | None) -> ModelSource:
        """A second model that has the old vocabulary can take the main model's `change` too."""
        if change is None:
            return self
        config = updated_config(self.config, change.fields)
        return replace(self, config=config, vocabulary_change=change)

    def refuse_difference(self, problem: str) -> None:
        if not self.accepts_differences:
            raise difference(self.key, problem)

    def check_tokenizer(self, tokenizer: Tokenizer, config: TokenizerConfig) -> None:
        """Refuse the run's tokenizer unless its ids mean what they did to these weights."""
        try:
            trained = self.tokenizer()
        except InputError:  # The run does not depend on this tokenizer.
            trained = None
        if trained is None:
            size, row_count = tokenizer.vocabulary.size, self.config.vocab_size
            if config.train or size < _LEAST_ROWS_USED * row_count:
                self.refuse_difference(
                    f"{self.folder} has {row_count:,} word embeddings and no tokenizer, and they "
                    f"were not trained with the run's {size:,} tokens. Put the model's own "
                    "tokenizer in that folder. Then set tokenizer=null to use it, or "
                    "model.new_vocabulary=true to replace it."
                )
            return
        tokens = {id_: token for token, id_ in tokenizer.token_ids.items()}
        if changed := [
            (id_, token)
            for token, id_ in trained.token_ids.items()
            if tokens.get(id_, token) != token and not _PLACEHOLDER_TOKEN.fullmatch(token)
        ]:
            id_, token = min(changed)
            remedy = ", or set model.new_vocabulary=true" * (self.key == INIT_FROM)
            self.refuse_difference(
                f"the run's vocabulary gives {len(changed):,} of the word embeddings of "
                f"{self.folder} to other tokens. For example, id {id_} was {token!r}, and is now "
                f"{tokens[id_]!r}. Use that model's own tokenizer{remedy}."
            )

    def _open_second(self, name: str | Path, key: str, is_checkpoint: bool) -> ModelSource:
        model_type = None if self.code else self.config.model_type

        def config_in(folder: Path) -> Any:
            try:
                config = read_config(folder, key, model_type)
                return apply_to_trained(config, ModelConfig(), folder, key)
            except SettingError as error:  # The keys under `model` do not reach a second model.
                raise SettingError(key, error.problem) from error

        second = _open(name, key, config_in, self.dtype, is_checkpoint)
        second = replace(second, accepts_differences=self.accepts_differences, cache=self.cache)
        return _checked(second, {})

    def _new(self, auto_class: Any, config: Any) -> Any:
        new = (
            self.code.model_class(auto_class)._from_config if self.code else auto_class.from_config
        )
        # The weights are drawn in float32 in every precision, so that one seed gives one model.
        # Loading unfreezes tables of sinusoids, so frozen ones would change a run that is resumed.
        return new(config, dtype=torch.float32).to(self.dtype).requires_grad_()

    def _trained(self, auto_class: Any, folder: Path) -> Any:
        """The weights are loaded in the shape that they were saved in, and then resized."""
        self.fetch_weights()
        stored, change = read_config_like(self.config, folder, self.key), self.vocabulary_change
        resized_fields = [*change.fields] if change else []
        if position_count(self.config) != position_count(stored):
            resized_fields.append("max_position_embeddings")
        if self.kept_layers:
            resized_fields += ["num_hidden_layers", *FIELDS_OF_EACH_LAYER]
        loader = WeightLoader(
            folder,
            self.key,
            self.dtype,
            self.is_checkpoint,
            self.accepts_differences,
            self.used_elsewhere,
            self.replaced,
        )
        model_class = self.code.model_class(auto_class) if self.code else auto_class
        trained = loader.load(model_class, _taking(self.config, resized_fields, stored), stored)
        if not resized_fields:
            return trained
        model = self._new(auto_class, _taking(self.config, WEIGHT_FIELDS, trained.config))
        copy_resized(trained, model, change, self.kept_layers)
        model.build_record = record_of(trained)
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
    wanted = None if is_checkpoint else model.keep_layers  # A checkpoint has only the kept ones.

    def config_in(folder: Path) -> Any:
        config = (
            code.read_config(folder) if code else read_config(folder, INIT_FROM, model.architecture)
        )
        if architecture_of(config).can_be_causal:
            vars(config).pop("is_causal", None)  # The run's objective decides that.
        if wanted:
            config = config_with_layers(config, layers_to_keep(wanted, config))
        return apply_to_trained(config, model, folder, INIT_FROM)

    source = _open(name, INIT_FROM, config_in, dtype, is_checkpoint)
    if wanted and source.folder:
        layers = layers_to_keep(wanted, read_config_like(source.config, source.folder, INIT_FROM))
        source = replace(source, kept_layers=layers)
        log.info("Keeping the layers %s of %s.", layers, name, extra={"workers_repeat_it": True})
    accepts = model.accept_differences or is_checkpoint  # A run was checked when it began.
    return _checked(replace(source, code=code, accepts_differences=accepts), model.config)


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
            folder = _download_small_files(hub_name := str(name), key, config_in)
        folder = transformer_folder(folder)
        if not (hub_name and _has_config(folder)):
            _check_complete(folder, str(name), key)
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


def _download_small_files(name: str, key: str, check_config: Callable[[Path], object]) -> Path:
    """`check_config` can refuse the model before its tokenizer is downloaded."""
    folder = download(name, key, ["config.json", MODULES_FILE], _has_config)
    # The config.json of an early sentence-transformers model is not its transformer's.
    if _has_config(folder) and not any(first.path for first in readable_modules(folder)[:1]):
        check_config(folder)
    return download(name, key, SMALL_FILES, _is_complete)


def _download_model(name: str, key: str) -> Path:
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


def _checked(source: ModelSource, given: dict[str, Any]) -> ModelSource:
    """Refuse a folder that says more than transformers would act on. The user has set `given`."""
    folder, config, is_main = source.folder, source.config, source.key == INIT_FROM
    assert folder is not None
    fields, kept = read_fields(folder, source.key), config.to_dict()
    if (folder / "adapter_config.json").exists():
        source.refuse_difference(
            f"the adapter in {folder} would not be used. Merge it into the model with peft's "
            "merge_and_unload, and save that model in another folder."
        )
    classes = fields.get("auto_map")
    names_code = isinstance(classes, dict) and {"AutoModel", "AutoModelForMaskedLM"} & {*classes}
    if names_code and not source.code and config.model_type not in _ADOPTED_TYPES:
        remedy = CUSTOM_CODE_REMEDY if is_main else "Name a model without custom code."
        source.refuse_difference(
            f"{folder} has custom code, and transformers' {config.model_type} may compute "
            f"something else. {remedy}"
        )
    for name, usual in _IGNORED_FIELDS.items():
        is_read = kept.get(name) or (
            name == "position_embedding_type" and "rope_parameters" in kept
        )
        if fields.get(name) and fields[name] != usual and not is_read:
            source.refuse_difference(
                f"{folder}/config.json has {name} {json.dumps(fields[name])}, which "
                f"{type(config).__name__} would ignore. Name another model."
            )
    for name, value, reason, suits_trained_weights in architecture_of(config).requirements:
        if suits_trained_weights and name not in given and fields.get(name) != value:
            remedy = f"Set model.config.{name}={value}." if is_main else "Name another model."
            source.refuse_difference(
                f"{folder} cannot be run exactly with its {name}: {reason}. {remedy}"
            )
    for name in sorted(given.keys() & fields.keys() & kept.keys() - {"max_position_embeddings"}):
        if fields[name] != kept[name]:
            new, old = json.dumps(kept[name]), json.dumps(fields[name])
            log.info("model.config.%s is %s, and the model was trained with %s.", name, new, old)
    return source


def require_trained(network: Any, key: str) -> None:
    """A network that is only run, and never trained, can have no new head."""
    if names := record_of(network).new_names:
        raise SettingError(
            key,
            f"this model lacks {listed(names)}, so the outputs of {type(network).__name__} would "
            "be random. Name a model that was trained with that head.",
        )
