"""A transformers config: reading it from a folder, applying `model.config`, and checking it.

A config.json may come from anyone, and transformers acts on many fields that no config class
declares. They name code to import, kernels to download and other files to read, and they would be
copied into the export. Every such name is text, so an undeclared field is kept only if it is a
number or a boolean, or is listed here or with its architecture.
"""

import copy
import dataclasses
import json
import logging
import os
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForMaskedLM, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from pretrain.config import registry
from pretrain.config.keys import all_keys
from pretrain.config.model import ModelConfig
from pretrain.errors import SettingError, did_you_mean, first_line
from pretrain.models.architectures.registry import (
    ARCHITECTURES,
    architecture_of,
    has_custom_code,
    position_count,
    reserved_positions,
    type_name,
    usable_positions,
)
from pretrain.models.resize import set_position_count

log = logging.getLogger(__name__)

INIT_FROM = "model.init_from"
BUILT_IN_ATTENTION = ("eager", "sdpa")
# These name code or files. A field whose name ends in `_implementation` may name a kernel.
FIELDS_THAT_LOAD = (
    "auto_map",
    "custom_pipelines",
    "configuration_files",
    "transformers_weights",
    "per_layer_config",
)
CUSTOM_CODE_REMEDY = (
    "To run the model's custom code, read it and set model.trust_code_from to its NAME@COMMIT or "
    "its folder."
)
_OLDER_FIELDS = ("rope_scaling", "num_labels", "output_attentions", "sliding_window")
HEAD_SIZE = 64
# The limit of each size. It is far above any published encoder's, and stops a mistyped number.
_SIZES = {
    "vocab_size": 2**24,
    "hidden_size": 2**15,
    "embedding_size": 2**15,
    "intermediate_size": 2**18,
    "num_hidden_layers": 2**9,
    "num_attention_heads": 2**12,
    "max_position_embeddings": 2**20,
    "type_vocab_size": 2**16,
}
_SWITCHES = ("token_dropout", "gelu_activation", "classifier_activation")  # Despite their names.


def difference(key: str, problem: str) -> SettingError:
    """The refusal of a run whose model would not be the trained one that `key` names."""
    return SettingError(
        key, f"{problem} To go on with a model that differs, set model.accept_differences=true."
    )


def read_fields(folder: Path, key: str) -> dict[str, Any]:
    """The file's content as it is. Errors name `key`, the config key that named the folder."""
    try:
        fields = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise _unreadable(folder, key, first_line(error)) from error
    if not isinstance(fields, dict):
        raise _unreadable(folder, key, "it is not a JSON object")
    return fields


def read_config(folder: Path, key: str, architecture: str | None = None) -> Any:
    """`architecture` is the model type to assume if the file, like many old ones, names none."""
    fields = read_fields(folder, key)
    model_type = fields.get("model_type") or architecture
    choices = ", ".join(registry.ARCHITECTURES)
    if model_type is None:
        raise SettingError(
            key,
            f"{folder}/config.json does not name its model_type. Set model.architecture to the "
            f"right one of: {choices}.",
        )
    if model_type not in (*registry.ARCHITECTURES, architecture):
        if fields.get("auto_map"):
            remedy = CUSTOM_CODE_REMEDY if key == INIT_FROM else "Name a model of a supported type."
            raise SettingError(key, f"this {model_type} model needs custom code. {remedy}")
        raise SettingError(key, registry.why_unsupported(str(model_type)))
    if model_type not in CONFIG_MAPPING:
        raise SettingError(key, f"this transformers has no {model_type} models. Upgrade it.")
    config_class = CONFIG_MAPPING[model_type]
    return _construct(folder, key, config_class, fields, partial(_is_kept, config_class))


def read_custom_config(folder: Path, key: str, config_class: Any, auto_map: dict[str, str]) -> Any:
    """A config for trusted code. That gets every field except those that transformers acts on."""

    def is_kept(name: str, value: Any) -> bool:
        is_internal = name.startswith("_") or hasattr(PreTrainedConfig, name)
        loads = name in FIELDS_THAT_LOAD or name.endswith("_implementation")
        return _is_kept(PreTrainedConfig, name, value) or not (is_internal or loads)

    config = _construct(folder, key, config_class, read_fields(folder, key), is_kept)
    config.auto_map = dict(auto_map)
    config.tie_word_embeddings = getattr(config, "tie_word_embeddings", False)
    return config


def read_config_like(config: Any, folder: Path, key: str) -> Any:
    """The config in `folder`, for the same classes as `config`."""
    if has_custom_code(config):
        return read_custom_config(folder, key, type(config), config.auto_map)
    return read_config(folder, key, config.model_type)


def _construct(
    folder: Path,
    key: str,
    config_class: Any,
    fields: dict[str, Any],
    is_kept: Callable[[str, Any], bool],
) -> Any:
    if fields.get("quantization_config"):
        raise SettingError(
            key, f"the weights in {folder} are quantized. Name the model that they were made from."
        )
    try:
        return config_class(**{n: v for n, v in fields.items() if is_kept(n, v)})
    except Exception as error:  # transformers' checks raise huggingface_hub's exception types.
        raise _unreadable(folder, key, first_line(error.__cause__ or error)) from error


def _is_kept(config_class: Any, name: str, value: Any) -> bool:
    if name == "return_dict":
        return False  # The objectives read a model's outputs by name.
    if name == "attn_implementation":
        return value in BUILT_IN_ATTENTION
    if name in _OLDER_FIELDS or name in (field.name for field in dataclasses.fields(config_class)):
        return True
    kind = architecture_of(config_class).undeclared_fields.get(name)
    if kind and isinstance(value, kind) and (kind is str or not _holds_text(value)):
        return True
    is_internal = name.startswith("_") or hasattr(config_class, name)
    return isinstance(value, int | float) and not is_internal


def _holds_text(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_text, value.values()))
    return any(map(_holds_text, value)) if isinstance(value, list) else isinstance(value, str)


def _unreadable(folder: Path, key: str, cause: str) -> SettingError:
    return SettingError(key, f"cannot read {folder}/config.json ({cause}). Restore that file.")


def _translations(config: Any) -> dict[str, tuple[str, ...]]:
    """BERT's names for fields, each with the names that this model type has for it."""
    mapped = {name: (field,) for name, field in config.attribute_map.items()}
    return mapped | dict(architecture_of(config).field_names)


def field_names_for(config: Any, name: str) -> tuple[str, ...]:
    """The fields that `name` sets. There are none if the model type derives the value itself."""
    return _translations(config).get(name, (name,))


def _bert_name(config: Any, name: str) -> str:
    """BERT's name for the field, so that its value can be checked like BERT's."""
    usual = (usual for usual, fields in _translations(config).items() if name in fields)
    return name if name == "vocab_size" else next(usual, name)  # XLM also calls that n_words.


def _settable_fields(config: Any) -> list[str]:
    """The names that `model.config` may have."""
    inherited = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    declared = [field.name for field in dataclasses.fields(config) if field.name not in inherited]
    undeclared = list(architecture_of(config).undeclared_fields)
    if has_custom_code(config):  # Its class may declare nothing, and just set attributes.
        undeclared += [n for n in vars(config) if n not in {*inherited, "auto_map"} and n[0] != "_"]
    return list(dict.fromkeys([*declared, *undeclared, *_translations(config)]))


def head_count(width: int, head_size: int = HEAD_SIZE) -> int:
    return max(n for n in range(1, max(1, width // head_size) + 1) if width % n == 0)


def sizes_for_width(hidden_size: int, architecture: str = "electra") -> dict[str, int]:
    """The head count and the feed-forward size, in the proportions of the published models."""
    heads, ratio = head_count(hidden_size), ARCHITECTURES[architecture].intermediate_ratio
    return {"num_attention_heads": heads, "intermediate_size": round(ratio * hidden_size)}


def chosen_fields(model: ModelConfig, architecture: str) -> dict[str, Any]:
    """`model.config`, with the sizes that follow from a new model's width."""
    width = model.config.get("hidden_size", 0)
    if model.init_from is None and not _expected_value("hidden_size", width):
        return sizes_for_width(width, architecture) | model.config
    return model.config


def new_config(architecture: str, fields: dict[str, Any], vocabulary: Any = None) -> Any:
    """The tokenizer's `vocabulary` supplies the defaults of the size and the special ids."""
    checked = CONFIG_MAPPING[architecture]()
    _set_fields(checked, fields)
    is_fixed = "intermediate_size" in fields and not field_names_for(checked, "intermediate_size")
    if vocabulary and is_fixed and fields["intermediate_size"] != 4 * checked.hidden_size:
        log.info(
            "model.config.intermediate_size is ignored: in %s it is always 4 times hidden_size.",
            architecture,
        )
    fields = {
        field: getattr(checked, field)
        for name in fields
        for field in field_names_for(checked, name)
    }
    described = ARCHITECTURES[architecture]
    defaults = {required.name: required.value for required in described.requirements}
    if vocabulary:
        defaults["vocab_size"] = vocabulary.size
        ids = {name: getattr(vocabulary, role) for name, role in described.special_ids}
        defaults |= {name: ids[name] for name in ids.keys() & _settable_fields(checked)}
    with _blaming_model_config():
        defaults |= described.new_fields(checked)
        config = type(checked)(**defaults | fields)  # The constructor derives some fields.
    _check_requirements(config, fields)
    return config


def parameter_count(config: Any) -> int:
    """Many types check how their sizes fit together only here, when the model is built."""
    with _blaming_model_config(), torch.device("meta"):
        return int(AutoModelForMaskedLM.from_config(copy.deepcopy(config)).num_parameters())


def check_fits_memory(config: Any) -> None:
    count = parameter_count(config)
    limits = (
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        resource.getrlimit(resource.RLIMIT_AS)[0],  # It is negative if there is no limit.
    )
    if 4 * count > (memory := min(limit for limit in limits if limit > 0)):
        raise SettingError(
            "model.config",
            f"the model would have {count:,} parameters, which take {4 * count / 1e9:,.1f} GB, and "
            f"only {memory / 1e9:,.1f} GB of memory can be used here. Lower its sizes.",
        )


def _check_requirements(config: Any, fields: dict[str, Any], key: str = INIT_FROM) -> None:
    """`fields` are those that the user set. Any other field comes from the model in `key`."""
    for name, value, reason, suits_trained_weights in architecture_of(config).requirements:
        if (found := getattr(config, name)) == value:
            continue
        cause = f"{config.model_type} cannot be trained exactly with {name} {json.dumps(found)}"
        if name in fields:
            raise SettingError(f"model.config.{name}", f"{cause}: {reason}. Remove this key.")
        if not suits_trained_weights:
            raise SettingError(key, f"{cause}: {reason}. Name another model.")
        setattr(config, name, value)
    languages = list(getattr(config, "languages", ()))
    if config.model_type == "xmod" and config.default_language not in languages:
        if len(languages) != 1 and key != INIT_FROM:
            raise SettingError(
                key, "this xmod has no default_language. Add one to its config.json."
            )
        if len(languages) != 1 or config.default_language:
            raise SettingError(
                "model.config.default_language",
                f"xmod has adapters for each language. Set this key to one of: "
                f"{', '.join(languages)}.",
            )
        config.default_language = languages[0]


@contextmanager
def _blaming_model_config() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers' checks raise huggingface_hub's exception types.
        cause = first_line(error.__cause__ or error)
        raise SettingError("model.config", f"{cause}. Change those fields.") from error


def apply_to_trained(config: Any, model: ModelConfig, folder: Path, key: str) -> Any:
    """Update the config of the weights in `folder` with `model.config`, if they still fit it."""
    for name in _SIZES:
        if _expected_value(name, size := getattr(config, name, 1)) and name != "type_vocab_size":
            raise _unreadable(folder, key, f"its {name} is {size}")
    if model.architecture not in (None, type_name(config)):
        raise SettingError(
            "model.architecture",
            f"it is '{model.architecture}', but {folder} holds a {config.model_type} model. "
            "Set this key to null.",
        )
    positions = model.config.get("max_position_embeddings")
    may_grow = isinstance(positions, (int, float)) and positions > position_count(config)
    if may_grow and _is_whole_number(positions):
        # Only this size may grow, so that a model can go on to longer rows.
        set_position_count(config, int(positions or 0), "model.config.max_position_embeddings")
    for name, value in model.config.items():
        if _bert_name(config, name) not in _SIZES:
            continue
        stored = next(
            (getattr(config, field, None) for field in field_names_for(config, name)), None
        )
        if stored in (None, value):
            continue
        cause = f"the weights in {folder} have {stored}"
        remedy = "Remove this key, or all of them with model.config=null."
        if _bert_name(config, name) == "num_hidden_layers":
            if model.keep_layers:
                cause = f"model.keep_layers keeps {stored}"
            elif value in range(1, stored) and not architecture_of(config).why_all_layers_stay:
                remedy += f" To drop the other layers, set model.keep_layers={value}."
        raise SettingError(f"model.config.{name}", f"it is {value}, but {cause}. {remedy}")
    _set_fields(config, model.config)
    _check_requirements(config, model.config, key)
    with _blaming_model_config():
        if "rope_parameters" in model.config:
            config.standardize_rope_params()
        config.validate()
    if architecture_of(config).positions_follow_padding_id and config.pad_token_id is None:
        raise _unreadable(folder, key, "it has no pad_token_id")
    return config


def change_fields(config: Any, fields: dict[str, Any], max_length: int | None) -> None:
    """Apply `model.config` to a model in training, and add the positions that its rows need."""
    before, needed = position_count(config), (max_length or 0) + reserved_positions(config)
    if not fields and needed <= before:
        return
    _set_fields(config, fields)
    if "max_position_embeddings" in fields and config.max_position_embeddings < max(before, needed):
        raise SettingError(
            "model.config.max_position_embeddings",
            f"by then the model needs {max(before, needed)} positions. Raise this key, or "
            "remove it.",
        )
    count, config.max_position_embeddings = max(config.max_position_embeddings, needed), before
    is_named = "max_position_embeddings" in fields
    key = "model.config.max_position_embeddings" if is_named else "data.max_length"
    set_position_count(config, count, key)
    if "rope_parameters" in fields:
        with _blaming_model_config():
            config.standardize_rope_params()
            config.validate()


def _is_whole_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())


def _set_fields(config: Any, fields: dict[str, Any]) -> None:
    known = _settable_fields(config)
    for name, value in fields.items():
        if name not in known:
            ours = [other for other in all_keys() if other.endswith(f".{name}")]
            hint = f" Did you mean '{ours[0]}'?" if ours else did_you_mean(name, known)
            hint = hint or f" Its fields are {', '.join(known)}."
            raise SettingError(
                f"model.config.{name}", f"{type(config).__name__} has no such field.{hint}"
            )
        for field in field_names_for(config, name):
            if field == name or field not in fields:
                _set_field(config, field, value, f"model.config.{name}")
    heads = getattr(config, "num_attention_heads", None)
    if heads and getattr(config, "hidden_size", 0) % heads:
        raise SettingError(
            "model.config.num_attention_heads",
            f"{heads} heads do not divide hidden_size {config.hidden_size}. Change one of them.",
        )


def _set_field(config: Any, name: str, value: Any, key: str) -> None:
    default, usual_name = vars(config).get(name), _bert_name(config, name)
    kind = architecture_of(config).undeclared_fields.get(name)
    if type(default) is float and type(value) is int:
        value = float(value)
    elif (usual_name in _SIZES or kind is int) and _is_whole_number(value):
        value = int(value)
    elif name == "rope_parameters" and isinstance(value, dict) and default:
        value = _merged_rotations(default, value)
    elif name == "pos_att_type" and isinstance(value, str):
        value = [part.strip() for part in value.lower().split("|")]  # As DeBERTa's config does.
    may_be_zero = name == "type_vocab_size" and type(config)().type_vocab_size == 0
    if not (may_be_zero and value == 0) and (expected := _expected_value(usual_name, value)):
        raise SettingError(key, f"expected {expected}, got '{value}'.")
    if kind and type(value) is not kind:
        raise SettingError(key, f"expected a value of the type {kind.__name__}, got '{value}'.")
    try:
        setattr(config, name, value)
    except Exception as error:  # transformers' type checks raise huggingface_hub's types.
        raise SettingError(key, f"expected a value like {default!r}, got '{value}'.") from error


def _merged_rotations(current: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Each kind of layer keeps the RoPE settings that `changes` does not mention."""
    if "rope_theta" in current:  # All layers of this type rotate alike.
        if kinds := [name for name, value in changes.items() if isinstance(value, dict)]:
            raise SettingError(
                f"model.config.rope_parameters.{kinds[0]}",
                "this model has one kind of layer. Set model.config.rope_parameters.rope_theta.",
            )
        return _merged_rotation(current, changes, "model.config.rope_parameters")
    merged = dict(current)
    for kind, given in changes.items():
        key = f"model.config.rope_parameters.{kind}"
        if kind not in current or not isinstance(given, dict | None):
            example = f"model.config.rope_parameters.{next(iter(current))}.rope_theta"
            raise SettingError(
                key, f"expected settings under {' or '.join(current)}, such as {example}."
            )
        merged[kind] = _merged_rotation(current[kind], given or {}, key)
    return merged


def _merged_rotation(current: dict[str, Any], given: dict[str, Any], key: str) -> dict[str, Any]:
    # Another type of RoPE has other settings, and keeps only the theta.
    names_type = "rope_type" in given or "type" in given
    merged = ({"rope_theta": current["rope_theta"]} if names_type else current) | given
    theta, types = merged["rope_theta"], ("default", *ROPE_INIT_FUNCTIONS)
    if type(theta) not in (int, float) or theta <= 0:
        raise SettingError(f"{key}.rope_theta", f"expected a number above 0, got '{theta}'.")
    if given.get("rope_type", "default") not in types:
        raise SettingError(f"{key}.rope_type", f"expected one of {', '.join(types)}.")
    return merged


def _expected_value(name: str, value: Any) -> str | None:
    """What an invalid value should be. transformers checks these limits late or not at all."""
    from transformers.activations import ACT2FN  # This is slow to import, and exports need none.

    is_number = type(value) in (int, float)
    if name in _SIZES and not (type(value) is int and 0 < value <= _SIZES[name]):
        return f"a whole number above 0 and at most {_SIZES[name]:,}"
    if type(value) is bool and name in _SWITCHES:
        return None
    if ("dropout" in name or "layerdrop" in name) and not (is_number and 0 <= value < 1):
        return "a probability below 1"
    if name.endswith(("_eps", "_range")) and not (is_number and value > 0):
        return "a number above 0"
    if name.endswith(("_act", "activation", "activation_function")) and str(value) not in ACT2FN:
        return f"one of {', '.join(ACT2FN)}"
    if name in ("is_decoder", "add_cross_attention") and value:
        return "false, as only encoders can be trained"
    return None


def check_model_fits(
    config: Any, vocabulary: Any, max_length: int, segments: int, checks_pad_id: bool = True
) -> None:
    if vocabulary.size > config.vocab_size:
        raise SettingError(
            "model.config.vocab_size",
            f"the tokenizer has {vocabulary.size} entries, and the model only "
            f"{config.vocab_size} embeddings. Remove this key, or use the model's own tokenizer.",
        )
    if checks_pad_id and getattr(config, "pad_token_id", None) not in (None, vocabulary.pad_id):
        raise SettingError(
            "model.config.pad_token_id",
            f"it is {config.pad_token_id}, but the tokenizer pads with {vocabulary.pad_id}. "
            f"Set this key to {vocabulary.pad_id}.",
        )
    if max_length > usable_positions(config):
        raise SettingError(
            "data.max_length",
            f"it is {max_length}, but the model has {usable_positions(config)} "
            "positions. Lower it, or set "
            f"model.config.max_position_embeddings={max_length + reserved_positions(config)}.",
        )
    if segments == 2 and getattr(config, "type_vocab_size", 1) < 2:
        raise SettingError(
            "data.segments", f"this {config.model_type} has no second token type. Set this to 1."
        )
