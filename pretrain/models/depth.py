"""`model.keep_layers`: which layers of a trained model stay, and their config and tensors.

This works for any model, because transformers is asked where the layers are: they are in the lists
of modules whose length follows `num_hidden_layers`.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pretrain.errors import SettingError
from pretrain.models.architectures.registry import architecture_of, type_name

_KEY = "model.keep_layers"
FIELDS_OF_EACH_LAYER = ("layer_types", "attention_window", "attention_windows", "rope_theta")


def layers_to_keep(wanted: int | list[int], config: Any) -> list[int]:
    """`wanted` is the value of the key, and `config` is that of the trained model."""
    architecture = architecture_of(config)
    if reason := architecture.why_all_layers_stay:
        raise SettingError(
            _KEY, f"a {type_name(config)} model cannot drop layers: {reason}. Remove this key."
        )
    count = config.num_hidden_layers
    if isinstance(wanted, int):
        if wanted > count:
            raise SettingError(_KEY, f"it is {wanted}, but the model has {count} layers. Lower it.")
        return [round(n * (count - 1) / max(1, wanted - 1)) for n in range(wanted)]
    if wanted[-1] >= count:
        raise SettingError(
            _KEY, f"the model has no layer {wanted[-1]}. List layers from 0 to {count - 1}."
        )
    if wanted[0] and (reason := architecture.why_first_layer_stays(config)):
        raise SettingError(
            _KEY, f"this {config.model_type} needs its first layer: {reason}. Add 0 to the list."
        )
    return wanted


def config_with_layers(config: Any, layers: Sequence[int]) -> Any:
    """A copy of `config` that has only these layers. Each keeps its kind, such as its window."""
    smaller = copy.deepcopy(config)
    smaller.num_hidden_layers = len(layers)
    for name in FIELDS_OF_EACH_LAYER:
        if isinstance(values := getattr(config, name, None), list | tuple):
            setattr(smaller, name, [values[layer] for layer in layers])
    return smaller


def tensors_of_layers(trained: Any, layers: Sequence[int]) -> dict[str, Tensor]:
    """The state dict of a model that computes what `trained` does with only these layers."""
    count, stored = trained.config.num_hidden_layers, trained.state_dict()
    with torch.device("meta"):
        smaller = type(trained)(config_with_layers(trained.config, layers))
    old_prefixes = {
        f"{name}.{new}.": f"{name}.{old}."
        for name, module in smaller.named_modules()
        if isinstance(module, torch.nn.ModuleList)
        and len(module) < len(trained.get_submodule(name))
        for new, old in enumerate(layers)
    }
    tensors = {}
    for name, wanted in smaller.state_dict().items():
        prefix = next(filter(name.startswith, old_prefixes), "")
        tensor = stored[old_prefixes.get(prefix, "") + name.removeprefix(prefix)]
        if tensor.shape != wanted.shape:  # ESM's contact head has inputs from every layer.
            tensor = tensor.unflatten(-1, (count, -1))[..., layers, :].flatten(-2)
        if name.rpartition(".")[0].endswith(architecture_of(trained.config).divided_by_depth):
            tensor = tensor * math.sqrt(len(layers) / count)
        tensors[name] = tensor
    return tensors
