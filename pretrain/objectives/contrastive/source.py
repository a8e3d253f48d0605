"""What a contrastive run takes from the sentence-transformers model that it starts from.

Without `objective.pooling` the run continues the whole model, and the keys that the config leaves
unset get that model's values. With it, the run takes only the transformer.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from pretrain.data.tokenizer.base import Tokenizer
from pretrain.data.tokenizer.loading import lowercases
from pretrain.errors import InputError
from pretrain.models.architectures.registry import usable_positions
from pretrain.models.sentence_folder import modules_folder
from pretrain.models.source import ModelSource, warn_about_sentence_modules
from pretrain.objectives.contrastive.options import ContrastiveOptions, Prompts
from pretrain.objectives.contrastive.sentence_model import (
    Normalize,
    SentenceModel,
    read_sentence_model,
)

log = logging.getLogger(__name__)


def _read(source: ModelSource) -> SentenceModel | None:
    width = getattr(source.config, "hidden_size", 0)
    if not (source.folder and (model := read_sentence_model(source.folder, width))):
        return None
    most = usable_positions(source.config)
    return replace(model, max_length=min(model.max_length or most, most))


def _whole_model(source: ModelSource) -> SentenceModel | None:
    try:
        return _read(source)
    except InputError as error:
        raise InputError(f"{error} To use only its transformer, set objective.pooling.") from error


def sentence_model(options: ContrastiveOptions, source: ModelSource) -> SentenceModel:
    """The source's pooling and layers, or else the pooling of the options and a normalization."""
    whole = None if options.pooling else _whole_model(source)
    return whole or SentenceModel((options.pooling or "mean",))


def defaults_of_source(
    options: ContrastiveOptions, source: ModelSource, config: Any
) -> dict[str, Any]:
    if options.pooling or not (model := _whole_model(source)):
        return {"objective.pooling": "mean"}
    lengths = config.row_lengths()
    if "max_length" not in config.data.model_fields_set:
        lengths["data.max_length"] = model.max_length
    return {
        "data.max_length": model.max_length,
        "objective.prompts": model.settings.training_prompts,
        "objective.anchor_max_length": model.query_length
        and min(model.query_length, max(lengths.values())),
    }


def warn_about_changes(
    options: ContrastiveOptions, max_length: int, source: ModelSource, tokenizer: Tokenizer
) -> None:
    """Name everything that makes the run embed a text in another way than its source does."""
    if source.folder is None:
        return
    try:
        model, folder = _read(source), modules_folder(source.folder)
    except InputError:  # The run takes only the transformer, or it would have been refused.
        return warn_about_sentence_modules(source.folder)
    if model and options.pooling:
        _warn_about_unused_parts(options, max_length, model, folder)
    elif model:
        _warn_about_overrides(options, max_length, model, folder, tokenizer)


def _warn_about_overrides(
    options: ContrastiveOptions,
    max_length: int,
    model: SentenceModel,
    folder: Path,
    tokenizer: Tokenizer,
) -> None:
    if model.left_out:
        log.warning(
            "These sentence-transformers parts of %s cannot be continued, and are not used or "
            "exported: %s. The export's text embeddings may differ from this model's.",
            *(folder, ", ".join(model.left_out)),
        )
    prompts = model.settings.training_prompts
    for key, given, trained in [
        ("objective.prompts", _show(options.prompts), prompts and _show(prompts)),
        ("objective.anchor_max_length", options.anchor_max_length, model.query_length),
        ("data.max_length", max_length, model.max_length),
    ]:
        if trained and given != trained:
            log.warning(
                "%s is %s, but %s has %s. The run and its export use the config's value. Remove "
                "that key to keep the model's.",
                *(key, given, folder, trained),
            )
    if model.lowercase and not lowercases(tokenizer):
        log.warning(
            "%s lowercases its texts (do_lower_case), but the run's tokenizer does not. To keep "
            "that, use the model's own tokenizer.",
            folder,
        )
    is_normalized = isinstance(next(reversed(model.layers.values()), None), Normalize)
    if (name := model.settings.similarity_fn_name) not in (None, "cosine") and not is_normalized:
        log.warning(
            "%s compares embeddings by %s, but this objective trains their cosine and not their "
            "lengths. Compare the export's embeddings by their cosine.",
            *(folder, name),
        )


def _warn_about_unused_parts(
    options: ContrastiveOptions, max_length: int, model: SentenceModel, folder: Path
) -> None:
    remedy = "To continue the whole model, set objective.pooling=null."
    if model.pooling != (options.pooling,):
        log.warning(
            "%s was trained with %s pooling, but objective.pooling is %s. The export's text "
            "embeddings will differ from that model's. %s",
            *(folder, " and ".join(model.pooling), options.pooling, remedy),
        )
    layers = [path for path, layer in model.layers.items() if not isinstance(layer, Normalize)]
    prompts = model.settings.training_prompts
    is_unused = {
        f"its prompts {_show(prompts)}": prompts and prompts != options.prompts,
        "include_prompt: false": options.prompts and not model.include_prompt,
        "do_lower_case": model.lowercase,
        "truncate_dim": model.settings.truncate_dim,
        "query_length": model.query_length,
        f"its maximum length of {model.max_length}": model.max_length != max_length,
        "the lengths of its embeddings, which are not normalized": len(layers) == len(model.layers),
    }
    if unused := [*layers, *model.left_out, *(name for name in is_unused if is_unused[name])]:
        log.warning(
            "With objective.pooling set, these sentence-transformers parts of %s are not used or "
            "exported: %s. %s",
            *(folder, ", ".join(unused), remedy),
        )


def _show(prompts: Prompts | None) -> str:
    prompts = prompts or Prompts()
    return f"{{anchor: {prompts.anchor!r}, candidate: {prompts.candidate!r}}}"
