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
import re
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pretrain.data.tokenizer.base import Tokenizer
from pretrain.data.tokenizer.trimming import untrimmed
from pretrain.errors import SettingError
from pretrain.models.architectures.registry import architecture_of, output_layer
from pretrain.models.config import field_names_for, read_config, sizes_for_width
from pretrain.models.depth import config_with_layers
from pretrain.models.dropout import DROPOUT_FIELDS
from pretrain.models.source import ModelSource
from pretrain.models.weights import read_weights
from pretrain.objectives.rtd.options import RtdOptions
from pretrain.randomness import KEY_STEP, MIXING_FACTORS

log = logging.getLogger(__name__)

GENERATOR_FOLDER = "generator"
_OTHER_TABLES = ("position_embeddings", "token_type_embeddings")
_IN_EMBEDDINGS = re.compile(r"(\w*embeddings|embed_tokens)\..*(weight|bias)")
_COPIED_FIELDS = (
    *DROPOUT_FIELDS,
    "max_position_embeddings",
    "max_relative_positions",
    "rope_parameters",
)


def generator_source(discriminator: ModelSource, options: RtdOptions) -> ModelSource:
    if trained := _saved_generator(discriminator, options):
        return _trained_generator(discriminator, options, trained)
    return _new_generator(discriminator, options)


def _saved_generator(discriminator: ModelSource, options: RtdOptions) -> ModelSource | None:
    """The generator in the options, or else any that was saved with the discriminator."""
    if options.generator_init_from and not discriminator.is_checkpoint:
        return discriminator.load(options.generator_init_from, "objective.generator_init_from")
    return discriminator.load_subfolder(GENERATOR_FOLDER)


def embeddings_of_source(discriminator: ModelSource, options: RtdOptions) -> str | None:
    """The value of `objective.embeddings` under which a trained generator keeps its own."""
    if discriminator.is_checkpoint or not (generator := _saved_generator(discriminator, options)):
        return None
    ours, theirs = _stored_embeddings(generator), _stored_embeddings(discriminator)
    if ours and all(name in theirs and ours[name].equal(theirs[name]) for name in ours):
        return "tied"
    can_share = all(
        getattr(generator.config, name, None) == getattr(discriminator.config, name, None)
        for name in _fields_of_embeddings(discriminator.config)
    )
    return "disentangled" if can_share and generator.config.model_type != "electra" else "untied"


def _stored_embeddings(source: ModelSource) -> dict[str, Tensor]:
    source.fetch_weights()
    tensors = read_weights(source.folder) if source.folder else {}
    return {m[0]: t.float() for n, t in tensors.items() if (m := _IN_EMBEDDINGS.search(n))}


def _fields_of_embeddings(config: Any) -> tuple[str, ...]:
    width = "embedding_size" if hasattr(config, "embedding_size") else "hidden_size"
    return width, "type_vocab_size", "position_biased_input"


def _new_generator(discriminator: ModelSource, options: RtdOptions) -> ModelSource:
    depth = max(1, round(discriminator.config.num_hidden_layers * options.generator_depth))
    config = config_with_layers(discriminator.config, range(depth))
    width = max(1, round(config.hidden_size * options.generator_width))
    if config.model_type != "electra" and width == config.hidden_size:
        # If the discriminator is pretrained, the generator starts as a copy of its embeddings,
        # first layers and masked-LM head. Random layers would pull those embeddings anywhere.
        layers = discriminator.kept_layers[:depth]
        return replace(discriminator, config=config, kept_layers=layers, used_elsewhere=".*")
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
    shared = _fields_of_embeddings(wanted)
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


def check_generator(
    options: RtdOptions, discriminator: ModelSource, config: Any, tokenizer: Tokenizer
) -> None:
    """Refuse a trained generator that the discriminator's tokens or positions would not suit."""
    if not (generator := _saved_generator(discriminator, options)):
        return
    if not config.model.new_vocabulary:
        whole = untrimmed(tokenizer) if config.model.trim_vocabulary else tokenizer
        generator.check_tokenizer(whole, config.tokenizer)
    # What model.config changes in a discriminator also holds for a generator that was like it.
    folder, wanted = discriminator.folder, discriminator.config
    stored = read_config(folder, discriminator.key, wanted.model_type) if folder else wanted
    for name in ("rope_parameters", "max_relative_positions"):
        value, *suitable = (getattr(c, name, None) for c in (generator.config, wanted, stored))
        if value not in suitable:
            generator.refuse_difference(
                f"the generator in {generator.folder} was trained with other {name}, and would "
                "get the discriminator's. Name two models that were trained together."
            )


def report_start(generator: ModelSource, discriminator: ModelSource) -> None:
    """Say where the generator of a pretrained discriminator begins, unless it is just continued."""
    if discriminator.is_checkpoint:
        return
    if generator.folder is None:
        if discriminator.folder:
            log.info("The generator is new. To continue one, set objective.generator_init_from.")
    elif generator.folder == discriminator.folder and generator.used_elsewhere:
        log.info(
            "The generator starts as a copy of %s, with the first %d of its %d layers.",
            generator.folder,
            *(source.config.num_hidden_layers for source in (generator, discriminator)),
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


def share_embeddings(generator: Any, discriminator: Any, how: str, source: ModelSource) -> None:
    """`how` is `objective.embeddings`, and `source` is the discriminator's."""
    if how == "disentangled":
        _disentangle_embeddings(generator, discriminator, source.folder is not None)
    elif how == "tied":
        _tie_embeddings(generator, discriminator)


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
