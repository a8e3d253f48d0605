"""Deciding what a contrastive run takes from the sentence-transformers model that it starts from.

Without `objective.pooling` the run continues the whole model, and the keys that the config leaves
unset get that model's values. With it, the run takes only the transformer, as release 0.2.0 did.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from pretrain.checkpoint.store import Checkpoint
from pretrain.config.combinations import check_anchor_length
from pretrain.config.objectives import ContrastiveOptions, Prompts
from pretrain.config.schema import Config
from pretrain.data.tokenizer.base import Tokenizer
from pretrain.data.tokenizer.lowercasing import lowercases
from pretrain.errors import InputError
from pretrain.models.architectures.registry import position_count, reserved_positions
from pretrain.models.loading import ModelSource
from pretrain.models.sentence_folder import modules_folder
from pretrain.models.source_warnings import warn_about_sentence_modules
from pretrain.objectives.contrastive.sentence_model import (
    Normalize,
    SentenceModel,
    read_sentence_model,
)
from pretrain.rules import FIRST_RULES

log = logging.getLogger(__name__)


def with_settings_of_run(config: Config, checkpoint: Checkpoint) -> Config:
    """Give the unset keys the values that the checkpoint's run settled on when it began."""
    if not isinstance(config.objective, ContrastiveOptions) or config.objective.pooling:
        return config
    stored = checkpoint.config
    if not isinstance(earlier := stored.objective, ContrastiveOptions):
        return config
    if earlier.pooling:
        return _with_options(config, pooling=earlier.pooling)
    return _with_defaults(
        config, earlier.prompts, earlier.anchor_max_length, stored.data.max_length
    )


def overrides_run(config: Config, checkpoint: Checkpoint) -> bool:
    """A resume may not pool or prompt in another way than its run, but an evaluation may."""
    own, stored = config.objective, checkpoint.config.objective
    return any(getattr(own, k, None) != getattr(stored, k, None) for k in ("pooling", "prompts"))


def continue_sentence_model(
    config: Config, folder: Path | None, model_config: Any, rules: int
) -> tuple[Config, SentenceModel | None]:
    """Return the settled config, and the model in `folder` if the run continues it whole."""
    if not isinstance(options := config.objective, ContrastiveOptions):
        return config, None
    is_whole = options.pooling is None and rules != FIRST_RULES
    model = _read(folder, model_config) if folder and is_whole else None
    if model is None:
        return _with_options(config, pooling=options.pooling or "mean"), None
    prompts = model.settings.training_prompts
    return _with_defaults(config, prompts, model.query_length, model.max_length), model


def with_skipped_tokens(model: SentenceModel, options: Any, tokenizer: Tokenizer) -> SentenceModel:
    """Under `include_prompt: false`, the pooling skips a prompt and the special token before it."""
    if model.include_prompt or not options.prompts:
        return model
    prompts = {view: prompt for view, prompt in options.prompts if prompt}
    encodings = tokenizer.encode_batch(list(prompts.values()))
    counts = {view: 1 + len(own.ids) for view, own in zip(prompts, encodings, strict=True)}
    return replace(model, skipped_tokens=counts)


def warn_about_changes(config: Config, source: ModelSource, tokenizer: Tokenizer) -> None:
    """Name everything that makes the run embed a text in another way than its source does."""
    if source.folder is None:
        return
    folder = modules_folder(source.folder)
    if not isinstance(config.objective, ContrastiveOptions):
        warn_about_sentence_modules(source.folder)
    elif source.sentence_model:
        _warn_about_overrides(config, source.sentence_model, folder, tokenizer)
    else:
        try:
            if model := _read(source.folder, source.config):
                _warn_about_unused_parts(config, model, folder)
        except InputError:  # The run does not depend on the damaged file.
            warn_about_sentence_modules(source.folder)


def _warn_about_overrides(
    config: Config, model: SentenceModel, folder: Path, tokenizer: Tokenizer
) -> None:
    options = config.objective
    assert isinstance(options, ContrastiveOptions)
    if model.left_out:
        log.warning(
            "These sentence-transformers parts of %s cannot be continued, and are not used or "
            "exported: %s. The export's text embeddings may differ from this model's.",
            *(folder, ", ".join(model.left_out)),
        )
    prompts = model.settings.training_prompts
    for key, own, trained in [
        ("objective.prompts", _show(options.prompts), prompts and _show(prompts)),
        ("objective.anchor_max_length", options.anchor_max_length, model.query_length),
        ("data.max_length", config.data.max_length, model.max_length),
    ]:
        if trained and own != trained:
            log.warning(
                "%s is %s, but %s has %s. The run and its export use the config's value. Remove "
                "that key to keep the model's.",
                *(key, own, folder, trained),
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


def _read(folder: Path, model_config: Any) -> SentenceModel | None:
    model = read_sentence_model(folder, getattr(model_config, "hidden_size", 0))
    if model is None:
        return None
    most = position_count(model_config) - reserved_positions(model_config)
    return replace(model, max_length=min(model.max_length or most, most))


def _warn_about_unused_parts(config: Config, model: SentenceModel, folder: Path) -> None:
    options, remedy = config.objective, "To continue the whole model, set objective.pooling=null."
    assert isinstance(options, ContrastiveOptions)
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
        f"its maximum length of {model.max_length}": model.max_length != config.data.max_length,
        "the lengths of its embeddings, which are not normalized": len(layers) == len(model.layers),
    }
    if unused := [*layers, *model.left_out, *(name for name in is_unused if is_unused[name])]:
        log.warning(
            "With objective.pooling set, these sentence-transformers parts of %s are not used or "
            "exported: %s. %s",
            *(folder, ", ".join(unused), remedy),
        )


def _with_defaults(
    config: Config, prompts: Prompts | None, anchor_max_length: int | None, max_length: int | None
) -> Config:
    options = config.objective
    assert isinstance(options, ContrastiveOptions)
    if "max_length" not in config.data.model_fields_set:
        data = config.data.model_copy(update={"max_length": max_length})
        config = config.model_copy(update={"data": data})
    lengths = [config.data.max_length, *(phase.data.max_length for phase in config.phases)]
    check_anchor_length(options.anchor_max_length, lengths)
    anchor_max_length = anchor_max_length and min(anchor_max_length, max(filter(None, lengths)))
    return _with_options(
        config,
        prompts=options.prompts or prompts,
        anchor_max_length=options.anchor_max_length or anchor_max_length,
    )


def _with_options(config: Config, **options: Any) -> Config:
    return config.model_copy(update={"objective": config.objective.model_copy(update=options)})


def _show(prompts: Prompts | None) -> str:
    prompts = prompts or Prompts()
    return f"{{anchor: {prompts.anchor!r}, candidate: {prompts.candidate!r}}}"
