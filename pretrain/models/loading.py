"""Builds a run's networks, either newly initialized or from a folder of weights.

Every tensor in the folder is either used as it was trained or named in a warning. Those that the
network has no place for, such as BERT's pooler under a masked-LM head, stay with it for the export.
"""

import copy
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForMaskedLM
from transformers.core_model_loading import PrefixChange, WeightRenaming

from pretrain.errors import InputError, first_line
from pretrain.models.architectures.registry import (
    architecture_of,
    output_bias_names,
    output_layer,
    position_count,
)
from pretrain.models.config_file import read_config_like
from pretrain.models.growth import is_position_table, repeated_positions
from pretrain.models.own_code import OwnCode, check_is_exact, keep_saved_classes
from pretrain.models.weights import read_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSource:
    """A transformers config and, unless the model is new, the folder with its weights."""

    config: Any
    folder: Path | None = None
    dtype: torch.dtype = torch.float32
    is_checkpoint: bool = False
    # This pattern matches the names of tensors in the folder that another part of the run takes.
    used_elsewhere: str = ""
    code: OwnCode | None = None  # The model's own classes, if it needs any.
    sentence_model: Any = None  # It is set if the run continues one whole.

    def load(self, name: str, key: str) -> "ModelSource":
        from pretrain.models.config_file import read_config
        from pretrain.models.hub import fetch_model

        folder = fetch_model(name, key)
        return ModelSource(read_config(folder, key), folder, self.dtype)

    def build(self, auto_class: Any) -> Any:
        """The model with the head of `auto_class`, such as `AutoModelForMaskedLM`."""
        model = self._build(auto_class)
        architecture_of(self.config).prepare(model)
        if self.code:
            keep_saved_classes(model)
            check_is_exact(model.eval(), has_head=auto_class is AutoModelForMaskedLM)
        return model

    def _build(self, auto_class: Any) -> Any:
        config = copy.deepcopy(self.config)
        if self.folder is None:
            # The weights are drawn in float32 in every precision, so that one seed gives one model.
            new = (
                self.code.model_class(auto_class)._from_config
                if self.code
                else auto_class.from_config
            )
            # Loading unfreezes tables of sinusoids, so a run would change if it were resumed.
            return new(config, dtype=torch.float32).to(self.dtype).requires_grad_()
        stored = read_config_like(config, self.folder, "model.init_from")
        if is_resized := position_count(config) != position_count(stored):
            config.max_position_embeddings = stored.max_position_embeddings
        tensors = read_weights(self.folder)
        self._choose_trained_head(config, tensors)
        model, report = self._load_as_trained(auto_class, config, stored, tensors)
        self._check_fit(model, report)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if name in report["missing_keys"] and name.endswith(".bias"):
                parameter.data.zero_()  # transformers leaves Longformer's output bias unwritten.
        unused = self._unused(model, tensors, _left_out(model, tensors, report))
        for parameter in model.parameters():
            # Loaded tensors may be views of the file, which is deleted when its checkpoint is.
            parameter.data = parameter.data.clone()
        if is_resized:
            model = self._with_resized_positions(model, auto_class)
        model.carried_tensors, model.new_tensor_names = unused, sorted(report["missing_keys"])
        if conversions := getattr(model, "_weight_conversions", None):
            # Saving undoes these, and would put an older prefix on the carried tensors too.
            model._weight_conversions = [c for c in conversions if not isinstance(c, PrefixChange)]
        return model

    def _choose_trained_head(self, config: Any, tensors: dict[str, Tensor]) -> None:
        """DeBERTa has two heads, and the published configs do not say which one was trained."""
        heads = {name.partition(".")[0] for name in tensors} & {"cls", "lm_predictions"}
        if not self.code and hasattr(config, "legacy") and len(heads) == 1:
            config.legacy = heads == {"cls"}

    def _load_as_trained(
        self, auto_class: Any, config: Any, stored: Any, tensors: dict[str, Tensor]
    ) -> tuple[Any, dict[str, Any]]:
        """An output layer that was trained apart from the embeddings stays apart from them."""
        if config.tie_word_embeddings:
            model, report = self._load(auto_class, config, tensors)
            output = output_layer(model)
            # transformers does not tie two tensors that differ, but it leaves the config saying so.
            is_tied = output is None or output.weight is model.get_input_embeddings().weight
            if (
                is_tied
                or not _ties(model, output)
                or (self.is_checkpoint and stored.tie_word_embeddings)
            ):
                return model, report
            config.tie_word_embeddings = False
            self._warn(
                "has an output layer, %s, that differs from its embeddings. Both are kept, so "
                "tie_word_embeddings becomes false.",
                _name_of(output.weight, model),
            )
        elif stored.tie_word_embeddings:
            return self._load(auto_class, config, tensors)
        if names := output_bias_names(config):
            shared, own = names  # transformers 4 saved this bias under its shared name only.
            if shared in tensors and own not in tensors:
                tensors = tensors | {own: tensors[shared]}
        return self._load(auto_class, config, tensors)

    def _load(
        self, auto_class: Any, config: Any, tensors: dict[str, Tensor]
    ) -> tuple[Any, dict[str, Any]]:
        own_class = self.code and self.code.model_class(auto_class)
        try:
            # An auto class would look for a folder, so the model's own class does the loading.
            classes = getattr(auto_class, "_model_mapping", {type(config): auto_class})
            model, report = (own_class or classes[type(config)]).from_pretrained(
                None,
                config=config,
                state_dict=dict(tensors),
                dtype=self.dtype,
                use_kernels=False,  # They would be downloaded from the hub.
                ignore_mismatched_sizes=True,  # `_check_fit` refuses them by name.
                output_loading_info=True,
            )
        except Exception as error:  # torch and transformers raise many different types.
            raise InputError(
                f"{self.folder}: cannot load these weights ({first_line(error)}). Check that the "
                "files are complete and belong to this config.json."
            ) from error
        return model, report

    def _check_fit(self, model: Any, report: dict[str, Any]) -> None:
        # A generator with fewer layers has no use for ESM's contact head, which reads all of them.
        in_encoder = f"{model.base_model_prefix}."
        if mismatched := [
            entry
            for entry in report["mismatched_keys"]
            if not (entry[0].startswith(in_encoder) and re.fullmatch(self.used_elsewhere, entry[0]))
        ]:
            name, found, expected = min(mismatched)
            raise InputError(
                f"{self.folder}: {name} has the shape {list(found)}, but {type(model).__name__} "
                f"needs {list(expected)}. Check that the weights belong to this config.json."
            )
        missing = report["missing_keys"]
        if _name_of(model.get_input_embeddings().weight, model) in missing:
            raise InputError(
                f"{self.folder}: these weights do not have the names that {type(model).__name__} "
                "expects. Save them with save_pretrained."
            )
        if missing:
            names = ", ".join(sorted(missing))
            log.warning("%s lacks weights, which are newly initialized: %s.", self.folder, names)

    def _unused(
        self, model: Any, tensors: dict[str, Tensor], names: Iterable[str]
    ) -> dict[str, Tensor]:
        """Copies of the tensors that `model` has no place for, under their full names."""
        unused, embeddings = {}, model.get_input_embeddings().weight
        for name in sorted(n for n in names if not re.fullmatch(self.used_elsewhere, n)):
            tensor = tensors[name]
            dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
            tensor = tensor.to(dtype, copy=True).contiguous()
            # A tied output layer must follow the embeddings, and an old copy of them would not.
            if not (model.config.tie_word_embeddings and torch.equal(tensor, embeddings)):
                unused[name] = tensor
        if unused:
            self._warn(
                "has weights that %s does not use. They are not trained, and are exported as they "
                "are: %s.",
                type(model).__name__,
                ", ".join(unused),
            )
        return {_full_name(model, name): tensor for name, tensor in unused.items()}

    def _with_resized_positions(self, stored: Any, auto_class: Any) -> Any:
        config = copy.deepcopy(self.config)
        for name in ("tie_word_embeddings", "legacy"):  # The weights have decided these.
            if hasattr(config, name):
                setattr(config, name, getattr(stored.config, name))
        model = replace(self, config=config, folder=None)._build(auto_class)
        tensors = stored.state_dict()
        for name in list(filter(is_position_table, tensors)):
            rows = repeated_positions(config, old_count := len(tensors[name]))
            tensors[name] = tensors[name][rows]
            self._warn(
                "has %d rows in %s, and this run has %d. %s",
                *(old_count, name, len(rows)),
                "The new rows repeat the trained ones."
                if len(rows) > old_count
                else "The others are dropped. To keep them, raise "
                f"model.config.max_position_embeddings to {old_count}.",
            )
        model.load_state_dict(tensors)
        return model

    def _warn(self, message: str, *values: object) -> None:
        if not self.is_checkpoint:  # The launch that began the run has already warned.
            log.warning(f"%s {message}", self.folder, *values)


def carried_tensors(network: Any) -> dict[str, Tensor]:
    """The tensors of the network's source that it does not use, and that its export must keep."""
    return dict(getattr(network, "carried_tensors", {}))


def warn_about_encoder(network: Any, folder: Path) -> None:
    """Name the missing and the unused tensors that bear on the hidden states, and no head's."""
    problems = {
        "lacks weights of the encoder, which are random": getattr(network, "new_tensor_names", []),
        "has weights that the encoder does not use": carried_tensors(network),
    }
    in_encoder = rf"{network.base_model_prefix}\.(?!pooler\.)"
    for problem, names in problems.items():
        if found := [name for name in names if re.match(in_encoder, _full_name(network, name))]:
            log.warning("%s %s: %s.", folder, problem, ", ".join(found))


def _ties(model: Any, output: Any) -> bool:
    """Under `tie_word_embeddings`, LUKE ties other tensors, and not its output layer."""
    return _name_of(output.weight, model) in (model._tied_weights_keys or {})


def _left_out(model: Any, tensors: dict[str, Tensor], report: dict[str, Any]) -> set[str]:
    """The names in `tensors` that were not loaded, including those that transformers hushes up."""
    renamings = [
        conversion
        for conversion in getattr(model, "_weight_conversions", None) or ()
        if isinstance(conversion, WeightRenaming)
    ]
    hushed = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    loaded = {_full_name(model, name) for name in model.state_dict()}
    names = set()
    for name in tensors:
        reported = name
        for renaming in renamings:
            reported, _ = renaming.rename_source_key(reported)
        is_hushed = any(re.search(pattern, name) for pattern in hushed) and "inv_freq" not in name
        if {name, reported} & set(report["unexpected_keys"]) or (
            is_hushed and _full_name(model, reported) not in loaded
        ):
            names.add(name)
    return names


def _full_name(model: Any, name: str) -> str:
    """The name in a model with a head, where the encoder's tensors have a prefix like `bert.`."""
    is_in_encoder = hasattr(model.base_model, name.partition(".")[0])
    return f"{model.base_model_prefix}.{name}" if is_in_encoder else name


def _name_of(parameter: Tensor, model: Any) -> str:
    return str(next(name for name, other in model.named_parameters() if other is parameter))
