"""Reads the tensors of a transformers folder, which may come from anyone, into a network.

transformers is given these tensors and never the folder, because it would also act on other files
there, such as an adapter's config or the pickled metadata of a distributed checkpoint.
"""

import json
import logging
import pickle
import re
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers.core_model_loading import PrefixChange, WeightRenaming

from pretrain.errors import InputError, first_line
from pretrain.models.architectures.registry import has_custom_code, output_bias_names, output_layer
from pretrain.models.config import difference

log = logging.getLogger(__name__)

WEIGHT_FIELDS = ("tie_word_embeddings", "legacy")  # The tensors decide these fields of a config.
_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")  # In order of preference.
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
# These lie inside an encoder, but its hidden states need nothing from the file for them.
_NOT_NEEDED = re.compile(
    r"\.(pooler|contact_head)\.|\.(inv_freq|\w+_ids)$|^roformer\.encoder\.embed_positions\."
)
# Published models also have these leftovers, which their own configs have switched off.
_LEFTOVER = re.compile(
    r"\.(embeddings_project|embeddings\.position_embeddings)\.|\.(_weight|version)$"
)


def weight_files(folder: Path) -> list[Path]:
    """The one file or the shards that hold the weights. It is empty if there are no weights."""
    for name in _FILE_NAMES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return _shards(index)
    return []


def _shards(index: Path) -> list[Path]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        outside = [name for name in names if Path(name).name != name or name == ".."]
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(index, error) from error
    if outside:
        raise InputError(
            f"{index} lists {outside[0]!r}, which is not the name of a file in its own folder. "
            "Download the model again, from a source that you trust."
        )
    return [index.with_name(name) for name in names if name]


def check_weights(folder: Path) -> None:
    """Find a missing or truncated file quickly, without reading the tensors."""
    for path in weight_files(folder):
        if not path.is_file():
            raise InputError(f"{path} is missing. Download or copy it again.")
        try:
            if path.suffix == ".safetensors":
                safe_open(path, "pt")  # This checks the file's length against its header.
        except (SafetensorError, OSError) as error:
            raise _damaged(path, error) from error


def read_weights(folder: Path) -> dict[str, Tensor]:
    """The tensors may be views of the files. They have the names that transformers uses today."""
    check_weights(folder)
    tensors, files = {}, weight_files(folder)
    if not files:
        raise InputError(f"{folder} has no {' or '.join(_FILE_NAMES)}. Download or copy it again.")
    for path in files:
        for name, tensor in _read_file(path).items():
            for old, new in _OLD_NAMES.items():
                name = name.replace(old, new)
            tensors[name] = tensor.detach()
    return tensors


def _read_file(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        content = None
    except Exception as error:  # safetensors, zipfile and torch each raise different types.
        raise _damaged(path, error) from error
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in content.items()
    ):
        raise InputError(
            f"{path} holds something other than named tensors. Loading that could run code, so it "
            "is refused. Use a copy of the model that has model.safetensors."
        )
    return content


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is damaged ({first_line(error)}). Download or copy it again.")


@dataclass(frozen=True)
class BuildRecord:
    """What building a network has found. Its export needs this, so it stays with the network."""

    module_names: frozenset[str]  # The network's children, before an objective adds any.
    # The source's pooler, if the network has no place for it. The export keeps it.
    unused_tensors: dict[str, Tensor] = field(default_factory=dict)
    new_names: Sequence[str] = ()  # The tensors that bear on its outputs, and were never trained.


def record_of(network: Any) -> BuildRecord:
    """A network that was not loaded from a folder lacks nothing, and leaves nothing unused."""
    return getattr(network, "build_record", None) or BuildRecord(frozenset(network._modules))


@dataclass(frozen=True)
class WeightLoader:
    """The encoder is loaded as it was trained, or is refused. A head may be new or left out."""

    folder: Path
    key: str
    dtype: torch.dtype
    is_checkpoint: bool
    accepts_differences: bool
    used_elsewhere: str
    replaced: str

    def load(self, model_class: Any, config: Any, stored: Any) -> Any:
        """`model_class` may be an auto class, and `stored` is the config in the folder.

        The `WEIGHT_FIELDS` of `config` are changed to what the tensors show.
        """
        named = read_weights(self.folder).items()
        tensors = {name: tensor for name, tensor in named if not re.fullmatch(self.replaced, name)}
        if any(n.endswith(".weight") and t.element_size() == 1 for n, t in tensors.items()):
            raise InputError(
                f"the weights in {self.folder} are quantized. Name the model that they were made "
                "from."
            )
        # DeBERTa has two heads, and the published configs do not say which one was trained.
        heads = {name.partition(".")[0] for name in tensors} & {"cls", "lm_predictions"}
        if hasattr(config, "legacy") and len(heads) == 1 and not has_custom_code(config):
            config.legacy = heads == {"cls"}
        model, report = self._load_as_trained(model_class, config, stored, tensors)
        self._check_fit(model, report)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if name in report["missing_keys"] and name.endswith(".bias"):
                parameter.data.zero_()  # transformers leaves Longformer's output bias unwritten.
        missing = [name for name in report["missing_keys"] if _is_needed(model, name)]
        left_out = _left_out(model, tensors, report)
        self._check_encoder(model, missing, {*left_out, *report["unexpected_keys"]})
        unused = self._unused(model, tensors, left_out)
        for parameter in model.parameters():
            # Loaded tensors may be views of the file, which is deleted when its checkpoint is.
            parameter.data = parameter.data.clone()
        heads = {name for name in missing if not _is_in_encoder(model, name)}
        model.build_record = BuildRecord(frozenset(model._modules), unused, sorted(heads))
        if conversions := getattr(model, "_weight_conversions", None):
            # Saving undoes these, and would put an older prefix on the unused tensors too.
            model._weight_conversions = [c for c in conversions if not isinstance(c, PrefixChange)]
        return model

    def _load_as_trained(
        self, model_class: Any, config: Any, stored: Any, tensors: dict[str, Tensor]
    ) -> tuple[Any, dict[str, Any]]:
        """An output layer that was trained apart from the embeddings stays apart from them."""
        if config.tie_word_embeddings:
            model, report = self._load(model_class, config, tensors)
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
            self._note("has its own output layer, so tie_word_embeddings becomes false.")
        elif stored.tie_word_embeddings:
            return self._load(model_class, config, tensors)
        if names := output_bias_names(config):
            in_head, in_layer = names  # transformers 4 saves this bias under the first only.
            if in_head in tensors and in_layer not in tensors:
                tensors = tensors | {in_layer: tensors[in_head]}
        return self._load(model_class, config, tensors)

    def _load(
        self, model_class: Any, config: Any, tensors: dict[str, Tensor]
    ) -> tuple[Any, dict[str, Any]]:
        try:
            # An auto class would look for a folder, so the class that it maps to does the loading.
            classes = getattr(model_class, "_model_mapping", {type(config): model_class})
            model, report = classes[type(config)].from_pretrained(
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
        # A copy with fewer layers has no use for ESM's contact head, which reads all of them.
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
        if _name_of(model.get_input_embeddings().weight, model) in report["missing_keys"]:
            raise InputError(
                f"{self.folder}: these weights do not have the names that {type(model).__name__} "
                "expects. Save them with save_pretrained."
            )

    def _check_encoder(self, model: Any, missing: list[str], unused: set[str]) -> None:
        extra = [
            name
            for name in unused
            if _is_needed(model, name)
            and not _LEFTOVER.search(full_name(model, name))
            and not re.fullmatch(self.used_elsewhere, name)
        ]
        problems = {
            "lacks weights of the encoder, which would be random": missing,
            f"has weights of the encoder that {type(model).__name__} would not use": extra,
        }
        for problem, names in problems.items():
            found = [name for name in names if _is_in_encoder(model, name)]
            if found and not self.accepts_differences:
                raise difference(
                    self.key,
                    f"{self.folder} {problem}: {listed(found)}. Check that the weights belong to "
                    "its config.json.",
                )
        if missing:
            self._note(f"lacks these weights, which are newly initialized: {listed(missing)}.")

    def _unused(
        self, model: Any, tensors: dict[str, Tensor], names: Iterable[str]
    ) -> dict[str, Tensor]:
        """Copies of the tensors that only the export needs, under their full names.

        A head that is not trained soon stops fitting the encoder. So it is left out, and
        transformers reports it as missing. A checkpoint keeps whatever its run began with.
        """
        kept, dropped = {}, []
        for name in sorted(n for n in names if not re.fullmatch(self.used_elsewhere, n)):
            tensor, full = tensors[name], full_name(model, name)
            if self.is_checkpoint or full.startswith(f"{model.base_model_prefix}.pooler."):
                dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
                kept[full] = tensor.to(dtype, copy=True).contiguous()
            elif not _is_in_encoder(model, name):
                dropped.append(name)
        if dropped:
            self._note(
                f"has a head that the run does not use, and so leaves out: {listed(dropped)}."
            )
        return kept

    def _note(self, message: str) -> None:
        if not self.is_checkpoint:  # The launch that began the run has already said it.
            log.info("%s %s", self.folder, message)


def listed(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"{first} and {len(others):,} more" if others else first


def _is_in_encoder(model: Any, name: str) -> bool:
    return full_name(model, name).startswith(f"{model.base_model_prefix}.")


def _is_needed(model: Any, name: str) -> bool:
    return not _NOT_NEEDED.search(full_name(model, name))


def _ties(model: Any, output: Any) -> bool:
    """Under `tie_word_embeddings`, LUKE ties other tensors, and not its output layer."""
    return _name_of(output.weight, model) in (model._tied_weights_keys or {})


def _left_out(model: Any, tensors: dict[str, Tensor], report: dict[str, Any]) -> set[str]:
    """The names in `tensors` that were not loaded, whether or not transformers reports them."""
    renamings = [
        conversion
        for conversion in getattr(model, "_weight_conversions", None) or ()
        if isinstance(conversion, WeightRenaming)
    ]
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    loaded = {full_name(model, name) for name in model.state_dict()}
    names = set()
    for name in tensors:
        reported = name
        for renaming in renamings:
            reported, _ = renaming.rename_source_key(reported)
        is_ignored = any(re.search(pattern, name) for pattern in ignored) and "inv_freq" not in name
        if {name, reported} & set(report["unexpected_keys"]) or (
            is_ignored and full_name(model, reported) not in loaded
        ):
            names.add(name)
    return names


def full_name(model: Any, name: str) -> str:
    """The name in a model with a head, where the encoder's tensors have a prefix like `bert.`."""
    is_in_encoder = hasattr(model.base_model, name.partition(".")[0])
    return f"{model.base_model_prefix}.{name}" if is_in_encoder else name


def _name_of(parameter: Tensor, model: Any) -> str:
    return str(next(name for name, other in model.named_parameters() if other is parameter))
