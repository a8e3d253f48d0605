"""From a config to everything a run needs but the weights. Bad input is refused here."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from pretrain.config.schema import Config, TokenizerConfig
from pretrain.data.corpus import Corpus
from pretrain.data.examples import Examples
from pretrain.data.files import cache_dir, find_files
from pretrain.data.tokenizer import Tokenizer, has_tokenizer, load_tokenizer, train_tokenizer
from pretrain.data.tokenizing import shard_of
from pretrain.errors import SettingError
from pretrain.models import configuring
from pretrain.models.hub import fetch_model
from pretrain.models.source import ModelSource
from pretrain.objectives.base import Objective
from pretrain.objectives.registry import OBJECTIVES
from pretrain.randomness import torch_seed
from pretrain.training import resuming
from pretrain.training.checkpoints import Checkpoint
from pretrain.training.schedules import run_length


@dataclass(frozen=True)
class Materials:
    """The tokenizer and the model's source, and `config` with what they settle filled in."""

    config: Config
    tokenizer: Tokenizer
    source: ModelSource

    def examples(self, split: str) -> Examples:
        """The examples of `data.train` or `data.eval`, tokenizing the files that need it."""
        data = self.config.data
        shards = [
            shard_of(path, self.tokenizer, cache_dir(data), run_lines_on=data.layout == "blocks")
            for path in find_files(data, split)
        ]
        corpus = Corpus(shards)
        if not corpus.length:
            raise SettingError(f"data.{split}", "these files hold no text. Name files that do.")
        return Examples(corpus, self.tokenizer.vocabulary, data.layout, data.max_length)

    def build_objective(self) -> Objective:
        torch.manual_seed(torch_seed(self.config.seed, "weights"))
        options = self.config.objective
        return OBJECTIVES[options.name](options, self.source, self.tokenizer.vocabulary)


@dataclass(frozen=True)
class Plan:
    """A run that is ready to start, or to continue from `checkpoint`."""

    config: Config
    materials: Materials
    train_examples: Examples
    eval_examples: Examples | None
    step_count: int
    digests: dict[str, str]
    checkpoint: Checkpoint | None


def plan_run(config: Config, checkpoint: Checkpoint | None = None) -> Plan:
    if checkpoint:
        resuming.check_same_settings(_with_model_settled(config, checkpoint), checkpoint)
    materials = gather_materials(config, checkpoint)
    train_examples = materials.examples("train")
    eval_examples = materials.examples("eval") if config.data.eval else None
    digests = {
        "tokenizer": materials.tokenizer.vocabulary_digest,
        "data.train": train_examples.corpus.digest,
    }
    if checkpoint:
        resuming.check_same_inputs(digests, checkpoint)
    step_count = run_length(config.train, len(train_examples))
    schedule = resuming.settle_schedule(config, step_count, checkpoint)
    config = materials.config.model_copy(update={"schedule": schedule})
    return Plan(config, materials, train_examples, eval_examples, step_count, digests, checkpoint)


def gather_materials(config: Config, checkpoint: Checkpoint | None = None) -> Materials:
    """With a checkpoint, the weights are its own, and `model.init_from` need no longer exist."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    objective_class = OBJECTIVES[config.objective.name]
    folder = checkpoint.model_folder if checkpoint else None
    if folder is None and config.model.init_from:
        folder = fetch_model(config.model.init_from)
    # Before the tokenizer, which may take minutes to train.
    if folder:
        model_config = configuring.stored_config(folder, config.model)
    else:
        architecture = config.model.architecture or objective_class.default_architecture
        model_config = configuring.new_config(architecture, configuring.chosen_fields(config.model))

    if checkpoint and checkpoint.config.tokenizer == config.tokenizer:
        tokenizer = Tokenizer(checkpoint.model_folder)
    else:
        tokenizer = _configured_tokenizer(config, folder)
    token_fields = _token_fields(tokenizer)
    if folder is None:
        model_config.update({k: v for k, v in token_fields.items() if k not in config.model.config})
    configuring.check_fit(model_config, token_fields, config.data.max_length)

    dtype = torch.float64 if config.execution.precision == "fp64" else torch.float32
    source = ModelSource(model_config, folder, dtype)
    objective_class.check(config.objective, source)
    return Materials(_with_model(config, model_config.model_type), tokenizer, source)


def _token_fields(tokenizer: Tokenizer) -> dict[str, Any]:
    return {"vocab_size": tokenizer.vocabulary.size, "pad_token_id": tokenizer.vocabulary.pad_id}


def _with_model(config: Config, architecture: str | None) -> Config:
    settled = {"architecture": architecture, "config": configuring.chosen_fields(config.model)}
    return config.model_copy(update={"model": config.model.model_copy(update=settled)})


def _with_model_settled(config: Config, checkpoint: Checkpoint) -> Config:
    return _with_model(config, config.model.architecture or checkpoint.config.model.architecture)


def _configured_tokenizer(config: Config, model_folder: Path | None) -> Tokenizer:
    cache, settings = cache_dir(config.data), config.tokenizer
    if settings.train:
        tokenizer = train_tokenizer(settings, find_files(config.data, "train"), cache)
    elif settings.source:
        tokenizer = load_tokenizer(settings, settings.source, "tokenizer.source", cache)
    else:
        return load_tokenizer(settings, str(model_folder), "model.init_from", cache)
    if model_folder and has_tokenizer(model_folder):
        own = load_tokenizer(TokenizerConfig(), str(model_folder), "model.init_from", cache)
        # Renaming unused entries, as some do to add terms of their field, changes no meaning.
        if any(own.token_ids.get(token, id_) != id_ for token, id_ in tokenizer.token_ids.items()):
            raise SettingError(
                "tokenizer.train" if settings.train else "tokenizer.source",
                f"its ids are not those that the weights in {model_folder} were trained with. "
                "To use their own tokenizer, set tokenizer=null.",
            )
    return tokenizer
