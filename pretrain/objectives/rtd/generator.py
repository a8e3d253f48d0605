"""The generator of replaced token detection: its size, its first weights, and its samples.

It samples with the Gumbel-max trick, from noise that depends only on the example. An inverse CDF
has a boundary for each vocabulary entry, and a rounding difference that crosses any of them changes
the sample. Gumbel-max changes only when the two best scores nearly tie. We first sample a group of
entries by its total probability, and then an entry of that group. That gives the same distribution
with 2 * sqrt(V) random numbers in place of V.
"""

import copy
import logging
import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pretrain.data.readers.discovery import cache_dir
from pretrain.data.tokenizer.base import Tokenizer
from pretrain.errors import SettingError
from pretrain.models.architectures.registry import architecture_of, output_layer
from pretrain.models.config import field_names_for, read_config, sizes_for_width
from pretrain.models.source import (
    ModelSource,
    warn_about_ignored_parts,
    warn_about_other_vocabulary,
)
from pretrain.objectives.rtd.options import RtdOptions
from pretrain.randomness import KEY_STEP, MIXING_FACTORS

log = logging.getLogger(__name__)

GENERATOR_FOLDER = "generator"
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
    trained: ModelSource | None
    if options.generator_init_from and not discriminator.is_checkpoint:
        trained = discriminator.load(options.generator_init_from, "objective.generator_init_from")
    else:
        trained = discriminator.load_subfolder(GENERATOR_FOLDER)
    if trained:
        return _trained_generator(discriminator, options, trained)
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
    config.update(
        {field: size for name, size in sizes.items() for field in field_names_for(config, name)}
    )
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
    discriminator: ModelSource, options: RtdOptions, generator: ModelSource
) -> ModelSource:
    change = discriminator.vocabulary_change
    wanted, config, key = discriminator.config, generator.config, generator.key
    width = "embedding_size" if hasattr(wanted, "embedding_size") else "hidden_size"
    shared = (width, "type_vocab_size", "position_biased_input")
    for name in ("model_type", "vocab_size", *(() if options.embeddings == "untied" else shared)):
        value, other = getattr(config, name, None), getattr(wanted, name, None)
        other = change.old_size if change and name == "vocab_size" else other
        if value != other:
            untie = ", or set objective.embeddings to untied" if name in shared else ""
            raise SettingError(
                key,
                f"the generator's {name} is {value}, but the discriminator's is {other}. "
                f"Name a generator and a discriminator that were trained together{untie}.",
            )
    generator = generator.with_vocabulary(change)
    generator.config.update(
        {n: copy.deepcopy(getattr(wanted, n)) for n in _COPIED_FIELDS if hasattr(wanted, n)}
    )
    return generator


def warn_about_generator(
    options: RtdOptions, discriminator: ModelSource, config: Any, tokenizer: Tokenizer
) -> None:
    """The warnings about `objective.generator_init_from`, which replaces any saved generator."""
    key, name = "objective.generator_init_from", options.generator_init_from
    if not name or discriminator.is_checkpoint:
        return
    folder = discriminator.load(name, key).folder
    assert folder is not None
    warn_about_ignored_parts(folder, key, discriminator.config)
    if not config.model.new_vocabulary:
        warn_about_other_vocabulary(tokenizer, folder, key, cache_dir(config.data))
    saved = discriminator.folder and discriminator.folder / GENERATOR_FOLDER
    if saved and saved.is_dir() and saved.resolve() != folder.resolve():
        log.warning("The weights in %s are not used or exported.", saved)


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


def share_embeddings(
    generator: Any, discriminator: Any, how: str, source: ModelSource, other_source: ModelSource
) -> None:
    """`how` is `objective.embeddings`. The sources are the generator's and the discriminator's."""
    if how == "disentangled":
        _disentangle_embeddings(generator, discriminator, other_source.folder is not None)
    if how != "tied":
        return
    if source.folder and (replaced := _differing_embeddings(generator, discriminator)):
        log.warning(
            "The generator in %s has other embeddings, which are replaced by the discriminator's: "
            "%s. To keep them, set objective.embeddings to untied or disentangled.",
            *(source.folder, ", ".join(replaced)),
        )
    _tie_embeddings(generator, discriminator)


def _differing_embeddings(generator: Any, discriminator: Any) -> list[str]:
    """The names of the generator's tensors that tying would replace by other values."""
    values, others = (
        torch.nn.ModuleDict(_tied_modules(network)).state_dict()
        for network in (generator, discriminator)
    )
    prefix = generator.base_model_prefix
    return [f"{prefix}.{name}" for name in values if not torch.equal(values[name], others[name])]


def _tie_embeddings(generator: Any, discriminator: Any) -> None:
    """As in ELECTRA, the networks share their token, position and type embeddings and norm."""
    output = output_layer(generator)
    if output is not None and output.weight is generator.get_input_embeddings().weight:
        output.weight = discriminator.get_input_embeddings().weight
    for name, module in _tied_modules(discriminator).items():
        setattr(generator.base_model, name, module)


@torch.no_grad()
def _disentangle_embeddings(generator: Any, discriminator: Any, is_trained: bool) -> None:
    """Store the discriminator's embeddings as differences from the generator's (He et al., 2021).

    The discriminator reads the sum of the two, and its gradient reaches only the difference. If it
    `is_trained`, the sum starts at its current embeddings, and otherwise at the generator's.
    """
    for table, shared in zip(
        embedding_tables(discriminator), embedding_tables(generator), strict=True
    ):
        table.weight.copy_(
            table.weight - shared.weight if is_trained else torch.zeros_like(table.weight)
        )
        table.register_forward_hook(partial(_add_shared, shared))


def _add_shared(shared: Any, _: Any, inputs: tuple[Tensor], difference: Tensor) -> Tensor:
    return difference.add(shared(*inputs).detach())


def _group_size(vocab_size: int) -> int:
    return math.isqrt(vocab_size - 1) + 1


def gumbel_noise(keys: Tensor, vocab_size: int) -> Tensor:
    """The noise for one sample per key. The tensor holds their bits as int64."""
    return -(-_uniforms(keys, 2 * _group_size(vocab_size)).log()).log().float()


def _uniforms(keys: Tensor, count: int) -> Tensor:
    """`uniform(derive(keys[:, None], arange(count)))` from randomness.py, in torch.

    torch computes with signed integers only. Their products and sums have the same bits.
    """

    def shifted(values: Tensor, bits: int) -> Tensor:
        return (values >> bits) & ((1 << (64 - bits)) - 1)  # The mask clears the sign bits.

    step, first, second = (factor - 2**64 for factor in (KEY_STEP, *MIXING_FACTORS))
    mixed = keys[:, None] + torch.arange(1, count + 1, device=keys.device) * step
    mixed = (mixed ^ shifted(mixed, 30)) * first
    mixed = (mixed ^ shifted(mixed, 27)) * second
    mixed = mixed ^ shifted(mixed, 31)
    return (shifted(mixed, 12).double() + 0.5) / 2.0**52


def sample_tokens(log_probabilities: Tensor, noise: Tensor) -> Tensor:
    """Logits work too, because adding a constant to a row does not change its sample."""
    vocab_size = log_probabilities.shape[1]
    size = _group_size(vocab_size)
    whole_groups = vocab_size // size
    probabilities = log_probabilities.softmax(dim=1)
    masses = [probabilities[:, : whole_groups * size].unflatten(1, (whole_groups, size)).sum(dim=2)]
    if vocab_size % size:
        masses.append(probabilities[:, whole_groups * size :].sum(dim=1, keepdim=True))
    group_scores = torch.cat(masses, dim=1).log()
    groups = (group_scores + noise[:, : group_scores.shape[1]]).argmax(dim=1, keepdim=True)

    members = groups * size + torch.arange(size, device=groups.device)
    valid_members = members.clamp(max=vocab_size - 1)
    scores = log_probabilities.gather(1, valid_members) + noise[:, size:]
    best = scores.masked_fill(members >= vocab_size, -math.inf).argmax(dim=1, keepdim=True)
    return valid_members.gather(1, best).squeeze(1)
