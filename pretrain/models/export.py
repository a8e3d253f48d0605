"""What an export holds for one network, so that transformers 4.57 and 5 give the same outputs."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from pretrain.models.architectures.registry import architecture_of, output_bias_names
from pretrain.models.weights import record_of


def export_tensors(network: Any, trained: dict[str, Tensor]) -> dict[str, Tensor]:
    """`trained` is the network's state dict. The result adds its source's unused tensors."""
    record = record_of(network)
    others = dict(record.unused_tensors)
    if network.base_model is network:
        # A module that was added to a bare encoder is stored beside it, like a head.
        added = network._modules.keys() - record.module_names
        others |= {name: t for name, t in trained.items() if name.partition(".")[0] in added}
        trained = {name: t for name, t in trained.items() if name.partition(".")[0] not in added}
        # transformers 4 needs the encoder's prefix if, and only if, the file also holds a head.
        prefix = f"{network.base_model_prefix}."
        if all(name.startswith(prefix) for name in others):
            others = {name.removeprefix(prefix): tensor for name, tensor in others.items()}
        else:
            trained = {prefix + name: tensor for name, tensor in trained.items()}
    return _with_shared_bias(network.config, others | trained)


def _with_shared_bias(config: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Store an untied output layer's bias under both of its names, as version 4 may read either."""
    if names := output_bias_names(config):
        in_head, in_layer = names
        if in_layer in tensors and tensors[in_layer] is not tensors.get(in_head):
            return tensors | {in_head: tensors[in_layer].clone()}
    return tensors


def add_transformers4_fields(config: Any) -> None:
    """Repeat the settings that version 4 reads under other names. Version 5 ignores those."""
    config.update(architecture_of(config).transformers4_fields(config.to_dict()))


def weights_digest(module: torch.nn.Module) -> str:
    """SHA-256 of every parameter's bytes, in order."""
    digest = hashlib.sha256()
    for parameter in module.parameters():
        digest.update(parameter.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()
