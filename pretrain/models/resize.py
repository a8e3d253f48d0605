"""Changes the shape of a trained model: its number of positions, and its vocabulary.

Every new row starts from trained ones. This works for any model, because transformers is asked
which tensors have a row for each token: they are those whose shape follows `vocab_size`.
"""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from pretrain.config.model import ModelConfig
from pretrain.data.tokenizer.base import Tokenizer
from pretrain.data.tokenizer.extension import Extension
from pretrain.data.tokenizer.loading import tokenizer_of_model
from pretrain.data.tokenizer.spelling import origins_after_growth, origins_in_other_vocabulary
from pretrain.errors import SettingError
from pretrain.models.architectures.base import SPECIAL_IDS
from pretrain.models.architectures.registry import (
    architecture_of,
    position_count,
    reserved_positions,
    usable_positions,
)
from pretrain.models.depth import tensors_of_layers

log = logging.getLogger(__name__)

_SINUSOID_FIELDS = ("sinusoidal_pos_embds", "sinusoidal_embeddings")


def set_position_count(config: Any, count: int, key: str) -> None:
    """Give the config of trained weights more positions. Errors name `key`, which asks for them."""
    if count == (old_count := config.max_position_embeddings):
        return
    has_sinusoids = any(getattr(config, name, False) for name in _SINUSOID_FIELDS)
    if has_sinusoids or not architecture_of(config).can_add_positions:
        raise SettingError(
            key,
            f"this {config.model_type} has {old_count - reserved_positions(config)} positions, in "
            "a form that cannot grow. Lower this key, or start from a model with more positions.",
        )
    if getattr(config, "max_relative_positions", 1) < 1:
        # DeBERTa would derive it from the new count, which would change what each distance means.
        config.max_relative_positions = old_count
    config.max_position_embeddings = count


def is_position_table(name: str) -> bool:
    """Whether the tensor of this name has a row for each position."""
    return name.split(".")[-2:] == ["position_embeddings", "weight"]


def repeated_positions(config: Any, old_count: int, old_reserved: int | None = None) -> Tensor:
    """For each position in `config`, the row of a table of `old_count` rows that it starts from.

    New positions repeat the learned embeddings, which keeps neighbours' relations intact. RoBERTa's
    positions start after its padding id, so `old_reserved` differs if that id has changed.
    """
    rows, reserved = torch.arange(config.max_position_embeddings), reserved_positions(config)
    old_reserved = reserved if old_reserved is None else old_reserved
    rows[reserved:] = old_reserved + (rows[reserved:] - reserved) % (old_count - old_reserved)
    if reserved != old_reserved:
        rows[:reserved] = old_reserved - 1  # Of the reserved rows, only the padding's is used.
    return rows


def adapt_network(network: Any, wanted: Any) -> dict[Parameter, Tensor]:
    """Give the network the positions and the RoPE settings of the config `wanted`, in place.

    Returns each position table that has grown, with the old row that each of its rows is a copy of.
    """
    if getattr(network.config, "model_type", None) != wanted.model_type:
        return {}  # A user's objective has built it from another config.
    config, base, grown = network.config, network.base_model, {}
    old_count, count = config.max_position_embeddings, wanted.max_position_embeddings
    set_position_count(config, count, "data.max_length")
    if hasattr(config, "rope_parameters"):
        config.rope_parameters = copy.deepcopy(wanted.rope_parameters)
        base.rotary_emb = type(base.rotary_emb)(config).to(network.device, network.dtype)
    for name, module in base.named_modules() if count > old_count else ():
        # A table that two networks share grows only once.
        if is_position_table(f"{name}.weight") and module.num_embeddings < count:
            rows = repeated_positions(config, module.num_embeddings).to(network.device)
            grown[module.weight], module.num_embeddings = rows, count
            module.weight.data, module.weight.grad = module.weight.data[rows], None
        if "position_ids" in module._buffers:
            module.position_ids = torch.arange(count, device=network.device)[None]
        if "token_type_ids" in module._buffers:
            module.token_type_ids = module.token_type_ids.new_zeros(1, count)
    return grown


@dataclass(frozen=True)
class VocabularyChange:
    """How trained weights get the rows of a larger vocabulary, or of another one."""

    old_size: int
    fields: dict[str, Any]  # The config's new vocabulary size and special ids.
    # For each new row, the old rows whose mean it starts as. An empty list stands for all of them.
    old_ids: list[list[int]] = field(repr=False)

    def new_rows(self, tensor: Tensor, axis: int) -> Tensor:
        rows = tensor.movedim(axis, 0)
        table = rows.reshape(len(rows), -1)
        lengths = [len(ids) for ids in self.old_ids]
        starts = torch.tensor([0, *accumulate(lengths[:-1])])
        old_ids = torch.tensor(list(chain.from_iterable(self.old_ids)))
        means = F.embedding_bag(old_ids, table, starts, mode="mean")
        if 0 in lengths:
            # NumPy adds in one thread, so every worker gets the same bits.
            mean = table.numpy().mean(axis=0, dtype="float64")
            means[torch.tensor(lengths) == 0] = torch.from_numpy(mean).to(table.dtype)
        return means.view(-1, *rows.shape[1:]).movedim(0, axis).contiguous()


def require_model_tokenizer(folder: Path, cache: Path) -> Tokenizer:
    if tokenizer := tokenizer_of_model(folder, cache):
        return tokenizer
    raise SettingError(
        "model.new_vocabulary",
        f"{folder} has no tokenizer, so nothing says which token each of its embeddings is for. "
        "Copy the files of the model's own tokenizer, such as its vocab.txt, into that folder.",
    )


def vocabulary_change_for(
    tokenizer: Tokenizer, config: Any, folder: Path, model: ModelConfig, cache: Path
) -> VocabularyChange | None:
    """It is None if the weights in `folder` already have a trained row for every token."""
    size, row_count = tokenizer.vocabulary.size, config.vocab_size
    extension = Extension.of(tokenizer)
    if model.new_vocabulary:
        former = require_model_tokenizer(folder, cache)
        origins = origins_in_other_vocabulary(tokenizer, former, row_count)
        ids = _special_ids(config, tokenizer)
    elif extension or size > row_count:
        # Some tables have spare rows after their tokenizer's last id, which were never trained.
        if trained := tokenizer_of_model(folder, cache):
            trained_count = min(row_count, trained.vocabulary.size)
        else:
            trained_count = min(row_count, extension.first_new_id if extension else size)
        if trained_count >= size:
            return None
        origins, ids = origins_after_growth(tokenizer, trained_count, max(size, row_count)), {}
    else:
        return None

    fields = {"vocab_size": len(origins.old_ids), **ids}
    _check_given_fields(fields, model)
    without_pieces = origins.old_ids.count([])
    log.info(
        "Of the %s tokens, %s keep their trained embeddings, and %s start from those of their "
        "former pieces.%s",
        *(f"{size:,}", f"{origins.shared_count:,}"),
        f"{size - origins.shared_count - without_pieces:,}",
        f" The other {without_pieces:,} have no known piece, and start from the mean embedding."
        * bool(without_pieces),
        extra={"workers_repeat_it": True},
    )
    return VocabularyChange(row_count, fields, origins.old_ids)


def change_for_trimming(
    whole: Tokenizer,
    trimmed: Tokenizer,
    config: Any,
    earlier: VocabularyChange | None,
    model: ModelConfig,
) -> VocabularyChange:
    """`config` has the rows of `whole`, which the weights get through `earlier` if it is set."""
    new_ids = {whole.token_ids[token]: id_ for token, id_ in trimmed.token_ids.items()}
    fields = {"vocab_size": len(new_ids), **_special_ids(config, trimmed)}
    for name in fields.keys() - {"vocab_size"}:
        if isinstance(id_ := getattr(config, name), int) and id_ in new_ids:
            fields[name] = new_ids[id_]  # A config may give a role to another token than usual.
    _check_given_fields(fields, model)
    rows = sorted(new_ids, key=new_ids.__getitem__)
    if earlier:
        return VocabularyChange(earlier.old_size, fields, [earlier.old_ids[row] for row in rows])
    return VocabularyChange(config.vocab_size, fields, [[row] for row in rows])


def _special_ids(config: Any, tokenizer: Tokenizer) -> dict[str, int]:
    return {
        name: getattr(tokenizer.vocabulary, role)
        for name, role in (*SPECIAL_IDS, *architecture_of(config).special_ids)
        if getattr(config, name, None) is not None
    }


def _check_given_fields(fields: dict[str, int], model: ModelConfig) -> None:
    for name, value in fields.items():
        if model.config.get(name, value) != value:
            raise SettingError(
                f"model.config.{name}",
                f"it is {model.config[name]}, but this tokenizer needs {value}. Remove this key.",
            )


def copy_resized(
    trained: Any, model: Any, change: VocabularyChange | None, layers: Sequence[int]
) -> None:
    """Give `model` the weights of `trained`, which has other positions, tokens or layers."""
    old, new = trained.config, model.config
    old_reserved, growth = reserved_positions(old), usable_positions(new) - usable_positions(old)
    moves_positions = growth or position_count(new) != position_count(old)
    axes = vocabulary_axes(type(model), new) if change else {}
    tensors = tensors_of_layers(trained, layers) if layers else trained.state_dict()
    wanted = model.state_dict()
    for name, tensor in tensors.items():
        if change and name in axes:
            tensors[name] = change.new_rows(tensor, axes[name])
        elif moves_positions and (is_position_table(name) or tensor.shape != wanted[name].shape):
            tensors[name] = tensor[repeated_positions(new, len(tensor), old_reserved)]
            if growth > 0:
                log.info("The %d new rows of %s repeat the trained ones.", growth, name)
    model.load_state_dict(tensors)


def updated_config(config: Any, fields: dict[str, Any]) -> Any:
    """A copy of `config` with these fields, and as many usable positions as before."""
    changed = copy.deepcopy(config)
    changed.update(fields)
    if shift := reserved_positions(changed) - reserved_positions(config):
        changed.max_position_embeddings += shift
    return changed


def vocabulary_axes(model_class: Any, config: Any) -> dict[str, int]:
    """For each tensor with an entry for every token, the axis that runs over the tokens."""

    def shapes(vocab_size: int) -> dict[str, torch.Size]:
        with torch.device("meta"):
            model = model_class(updated_config(config, {"vocab_size": vocab_size}))
        return {name: tensor.shape for name, tensor in model.state_dict().items()}

    usual, larger = shapes(config.vocab_size), shapes(config.vocab_size + 1)
    return {
        name: axis
        for name, shape in usual.items()
        for axis, size in enumerate(shape)
        if size != larger[name][axis]
    }
