"""The generator of replaced token detection: its size, its first weights, and its embeddings."""

import copy
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pretrain.config.objectives import RtdOptions
from pretrain.errors import SettingError
from pretrain.models.architectures.registry import architecture_of, output_layer
from pretrain.models.config_file import read_config
from pretrain.models.configuration import sizes_for_width
from pretrain.models.field_names import own_names
from pretrain.models.hub import GENERATOR_FOLDER, fetch_model
from pretrain.models.loading import ModelSource
from pretrain.models.new_rows import NewRowsSource

log = logging.getLogger(__name__)

_OTHER_TABLES = ("position_embeddings", "token_type_embeddings")
_FIELDS_OF_EACH_LAYER = ("layer_types", "attention_window", "attention_windows", "rope_theta")
_COPIED_FIELDS = (
    "hidden_dropout_prob",
    "attention_probs_dropout_prob",
    "attention_dropout",
    "embedding_dropout",
    "mlp_dropout",
    "dropout",
    "max_position_embeddings",
    "max_relative_positions",
    "rope_parameters",
)


def generator_source(discriminator: ModelSource, options: RtdOptions) -> ModelSource:
    """The generator in the options, or else the one saved with the discriminator, or a new one."""
    if isinstance(discriminator, NewRowsSource):
        return discriminator.applied_to(generator_source(discriminator.as_trained(), options))
    options = options.for_architecture(discriminator.config.model_type)
    key = "model.init_from"
    folder = discriminator.folder and discriminator.folder / GENERATOR_FOLDER
    if options.generator_init_from and not discriminator.is_checkpoint:
        key = "objective.generator_init_from"
        folder = fetch_model(options.generator_init_from, key)
    if folder and folder.is_dir():
        return _trained_generator(discriminator, options, folder, key)
    return _new_generator(discriminator, options)


def _new_generator(discriminator: ModelSource, options: RtdOptions) -> ModelSource:
    config = copy.deepcopy(discriminator.config)
    depth = max(1, round(config.num_hidden_layers * options.generator_depth))
    config.num_hidden_layers = depth
    for name in _FIELDS_OF_EACH_LAYER:
        if isinstance(values := getattr(config, name, None), list | tuple):
            setattr(config, name, values[:depth])
    width = max(1, round(config.hidden_size * options.generator_width))
    if config.model_type != "electra" and width == config.hidden_size:
        # If the discriminator is pretrained, the generator starts as a copy of its embeddings,
        # first layers and masked-LM head. Random layers would pull those embeddings anywhere.
        return replace(discriminator, config=config, used_elsewhere=".*")
    if config.model_type != "electra" and options.embeddings != "untied":
        raise SettingError(
            "objective.generator_width",
            f"only in electra can a narrower generator have {options.embeddings} embeddings, and "
            f"this model is a {config.model_type}. Set this key to 1, or set objective.embeddings "
            "to untied.",
        )
    _set_width(config, width)
    return ModelSource(config, None, discriminator.dtype)


def _set_width(config: Any, width: int) -> None:
    sizes = {"hidden_size": width, **sizes_for_width(width, config.model_type)}
    heads = sizes["num_attention_heads"]
    head_size = width // heads
    # Some configs also store sizes that follow from those.
    derived = {
        "attention_head_size": head_size,
        "head_dim": head_size,
        "num_key_value_heads": heads,
    }
    sizes |= {name: size for name, size in derived.items() if getattr(config, name, None)}
    config.update({own: size for name, size in sizes.items() for own in own_names(config, name)})
    config.update(architecture_of(config).new_fields(config))
    if hasattr(config, "true_hidden_size"):  # MobileBERT derives it only in its constructor.
        config.true_hidden_size = config.intra_bottleneck_size if config.use_bottleneck else width
    if hasattr(config, "rope_parameters") and head_size % 2:
        raise SettingError(
            "objective.generator_width",
            f"it gives the generator attention heads of size {head_size}, and rotary position "
            "embeddings need an even size. Make its width a multiple of 64.",
        )


def _trained_generator(
    discriminator: ModelSource, options: RtdOptions, folder: Path, key: str
) -> ModelSource:
    wanted = discriminator.config
    config = read_config(folder, key, wanted.model_type)
    width = "embedding_size" if hasattr(wanted, "embedding_size") else "hidden_size"
    shared = (width, "type_vocab_size", "position_biased_input")
    for name in ("model_type", "vocab_size", *(() if options.embeddings == "untied" else shared)):
        own, other = getattr(config, name, None), getattr(wanted, name, None)
        if own != other:
            untie = ", or set objective.embeddings to untied" if name in shared else ""
            raise SettingError(
                key,
                f"the generator's {name} is {own}, but the discriminator's is {other}. "
                f"Name a generator and a discriminator that were trained together{untie}.",
            )
    config.update(
        {n: copy.deepcopy(getattr(wanted, n)) for n in _COPIED_FIELDS if hasattr(wanted, n)}
    )
    return ModelSource(config, folder, discriminator.dtype, discriminator.is_checkpoint)


def report_start(generator: ModelSource, discriminator: ModelSource) -> None:
    """Say where the generator of a pretrained discriminator begins, unless it is just continued."""
    if discriminator.is_checkpoint:
        return
    if generator.folder is None:
        if discriminator.folder:
            log.warning("The generator is new. To continue one, set objective.generator_init_from.")
    elif generator.folder == discriminator.folder and generator.used_elsewhere:
        log.info(
            "The generator starts as a copy of %s, with the first %d of its %d layers.",
            generator.folder,
            *(source.config.num_hidden_layers for source in (generator, discriminator)),
        )
    elif rotations := getattr(generator.config, "rope_parameters", None):
        trained = read_config(generator.folder, "objective.generator_init_from").rope_parameters
        if trained != rotations:
            log.warning(
                "The generator in %s was trained with other rope_parameters, and now gets the "
                "discriminator's.",
                generator.folder,
            )


def embedding_tables(network: Any) -> list[Any]:
    """The word embeddings, and then the position and token type embeddings if there are any."""
    modules = network.base_model.named_modules()
    others = [module for name, module in modules if name.rpartition(".")[2] in _OTHER_TABLES]
    return [network.get_input_embeddings(), *others]


def _tied_modules(network: Any) -> dict[str, Any]:
    """The parts of the encoder that are or hold an embedding table, by name."""
    tables = set(embedding_tables(network))
    return {n: m for n, m in network.base_model.named_children() if tables & set(m.modules())}


def differing_embeddings(generator: Any, discriminator: Any) -> list[str]:
    """The names of the generator's tensors that `tie_embeddings` would replace by other values."""
    own, other = (
        torch.nn.ModuleDict(_tied_modules(network)).state_dict()
        for network in (generator, discriminator)
    )
    prefix = generator.base_model_prefix
    return [f"{prefix}.{name}" for name in own if not torch.equal(own[name], other[name])]


def tie_embeddings(generator: Any, discriminator: Any) -> None:
    """As in ELECTRA, the networks share their token, position and type embeddings and norm."""
    output = output_layer(generator)
    if output is not None and output.weight is generator.get_input_embeddings().weight:
        output.weight = discriminator.get_input_embeddings().weight
    for name, module in _tied_modules(discriminator).items():
        setattr(generator.base_model, name, module)


@torch.no_grad()
def disentangle_embeddings(generator: Any, discriminator: Any, keep_own: bool) -> None:
    """Store the discriminator's embeddings as differences from the generator's (He et al., 2021).

    The discriminator reads the sum of the two, and its gradient reaches only the difference. With
    `keep_own` the sum starts at its current embeddings, and otherwise at the generator's.
    """
    for own, shared in zip(
        embedding_tables(discriminator), embedding_tables(generator), strict=True
    ):
        own.weight.copy_(own.weight - shared.weight if keep_own else torch.zeros_like(own.weight))
        own.register_forward_hook(partial(_add_shared, shared))


def _add_shared(shared: Any, _: Any, inputs: tuple[Tensor], difference: Tensor) -> Tensor:
    return difference.add(shared(*inputs).detach())
