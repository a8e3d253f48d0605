"""Warns when a new run would use trained weights in another way than they were trained.

`weights.py` warns about single tensors. These warnings are about what gives the tensors their
meaning: the model's config, its vocabulary, and the other files in its folder.
"""

import json
import logging
import re
from pathlib import Path
from typing import Any

from pretrain.config.schema import TokenizerConfig
from pretrain.data.tokenizer.base import Tokenizer
from pretrain.data.tokenizer.loading import has_tokenizer, load_tokenizer
from pretrain.errors import InputError
from pretrain.models.architectures.registry import architecture_of
from pretrain.models.config import (
    BUILT_IN_ATTENTION,
    CUSTOM_CODE_REMEDY,
    FIELDS_THAT_LOAD,
    INIT_FROM,
    field_names_for,
    read_config_like,
    read_fields,
)
from pretrain.models.sentence_folder import modules_folder, readable_modules
from pretrain.models.weights import full_name, record_of

log = logging.getLogger(__name__)

# Under any value of these fields, the trained weights compute the same outputs.
_FREE_FIELDS = re.compile(
    r"(?!token_).*dropout.*|.*layerdrop|init_std|(initializer|summary|sparse)_.*"
    r"|(bos|eos|cls|sep)_token_id|use_cache|max_position_embeddings|classifier_pooling"
    r"|deterministic_flash_attn|default_language"
)
_PLACEHOLDER_TOKEN = re.compile(r"[\[<]unused_?\d+[\]>]")  # Users rename these to add words.


def warn_about_changed_fields(folder: Path, config: Any, fields: dict[str, Any]) -> None:
    """`config` is that of the weights in `folder`, after the user's `fields` were applied to it."""
    trained = read_config_like(config, folder, INIT_FROM)
    pad_id_matters = architecture_of(config).positions_follow_padding_id
    for name, _, reason, _ in architecture_of(config).requirements:
        if name not in fields and (old := getattr(trained, name)) != getattr(config, name):
            log.warning(
                "%s has %s %s, which cannot be trained exactly: %s. The run and export use %s.",
                *(folder, name, old, reason, getattr(config, name)),
            )
    for name in (field for given in fields for field in field_names_for(config, given)):
        old, new = getattr(trained, name, None), getattr(config, name)
        is_free = _FREE_FIELDS.fullmatch(name) or (name == "pad_token_id" and not pad_id_matters)
        if old != new and not is_free:
            log.warning(
                "model.config.%s is %s, but the weights in %s were trained with %s. Remove that "
                "key to use them as they were trained.",
                *(name, json.dumps(new), folder, json.dumps(old)),
            )


def warn_about_ignored_parts(folder: Path, key: str, config: Any) -> None:
    """Name what the folder adds to the transformers model that `config` describes."""
    fields = read_fields(folder, key)
    kept = config.to_dict()
    ignored = [name for name in FIELDS_THAT_LOAD if fields.get(name) and not kept.get(name)]
    if fields.get("attn_implementation") not in (None, *BUILT_IN_ATTENTION):
        ignored.append("attn_implementation")
    # transformers 5 has lost the relative position embeddings of BERT and its relatives.
    has_position_table = not kept.keys() & {"rope_parameters", "position_embedding_type"}
    if has_position_table and fields.get("position_embedding_type") not in (None, "absolute"):
        ignored.append("position_embedding_type")
    if ignored:
        log.warning(
            "These fields of %s/config.json are ignored, and left out of the export: %s. The "
            "weights are loaded into transformers' %s, which may not be how they were trained."
            "%s",
            *(folder, ", ".join(ignored), config.model_type),
            f" {CUSTOM_CODE_REMEDY}" * ("auto_map" in ignored),
        )
    if (folder / "adapter_config.json").exists():
        log.warning(
            "The weights of the adapter in %s (adapter_config.json) are not used or exported. To "
            "keep them, merge the adapter into the model first.",
            folder,
        )


def warn_about_encoder(network: Any, folder: Path) -> None:
    """Name the missing and the unused tensors that bear on the hidden states, and no head's."""
    record = record_of(network)
    problems = {
        "lacks weights of the encoder, which are random": record.missing_names,
        "has weights that the encoder does not use": list(record.unused_tensors),
    }
    in_encoder = rf"{network.base_model_prefix}\.(?!pooler\.)"
    for problem, names in problems.items():
        if found := [name for name in names if re.match(in_encoder, full_name(network, name))]:
            log.warning("%s %s: %s.", folder, problem, ", ".join(found))


def warn_about_sentence_modules(folder: Path) -> None:
    """Call this if the run takes the transformer, without the modules that follow it."""
    folder = modules_folder(folder)
    if dropped := [str(module) for module in readable_modules(folder)[1:]]:
        log.warning(
            "These sentence-transformers modules of %s are not used or exported: %s. The export's "
            "text embeddings will differ from this model's.",
            *(folder, ", ".join(dropped)),
        )


def warn_about_other_vocabulary(tokenizer: Tokenizer, folder: Path, key: str, cache: Path) -> None:
    """`tokenizer` is the run's, and `key` is the setting that named the weights in `folder`."""
    try:
        trained = has_tokenizer(folder) and load_tokenizer(
            TokenizerConfig(), str(folder), key, cache
        )
    except InputError:  # The run does not depend on this tokenizer.
        trained = False
    if not trained:
        log.warning(
            "%s has no tokenizer to compare the run's with. If the run's vocabulary is a new one, "
            "the trained word embeddings of %s lose their meaning. To have this checked, put the "
            "model's own tokenizer in that folder. Then model.new_vocabulary=true can also carry "
            "them over to a new vocabulary.",
            *(folder, key),
        )
        return
    tokens = {id_: token for token, id_ in tokenizer.token_ids.items()}
    changed = sorted(
        (id_, token)
        for token, id_ in trained.token_ids.items()
        if tokens.get(id_, token) != token and not _PLACEHOLDER_TOKEN.fullmatch(token)
    )
    if changed:
        id_, token = changed[0]
        log.warning(
            "The run's vocabulary gives %d of the trained word embeddings of %s to other tokens. "
            "For example, id %d is %r in %s, and is now %r. Use that model's own tokenizer to keep "
            "their meaning, or set model.new_vocabulary=true.",
            *(len(changed), key, id_, token, folder, tokens[id_]),
        )
