"""From a config to everything a run needs but the weights. Bad input is refused here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from pretrain.config.combinations import check_coupled
from pretrain.config.schema import Config, TokenizerConfig
from pretrain.data.examples import ExampleSet
from pretrain.data.files import cache_dir, corpora_of
from pretrain.data.mixing import Ingredient
from pretrain.data.prepared import Prepared
from pretrain.data.records import holds_pairs
from pretrain.data.source import Source
from pretrain.data.split import Split
from pretrain.data.tokenizer import Tokenizer, has_tokenizer, load_tokenizer, train_on_corpora
from pretrain.errors import SettingError
from pretrain.models import configuring
from pretrain.models.hub import fetch_model
from pretrain.models.source import ModelSource
from pretrain.objectives.base import CoupledObjective, Objective
from pretrain.objectives.registry import find_objective
from pretrain.randomness import torch_seed
from pretrain.storage import value_digest
from pretrain.training import resuming
from pretrain.training.checkpoints import Checkpoint
from pretrain.training.saving import load_unexported
from pretrain.training.schedules import run_length


@dataclass(frozen=True)
class Materials:
    """The tokenizer and the model's source, and `config` with what they settle filled in."""

    config: Config
    tokenizer: Tokenizer
    source: ModelSource
    checkpoint: Checkpoint | None
    opened: dict[str, Any] = field(default_factory=dict)  # See `Split.opened`.

    def examples(self, split: str, only: str | None = None) -> ExampleSet:
        """The examples of `data.train` or `data.eval`, tokenizing the files that need it."""
        objective_class, options = find_objective(self.config.objective)
        files = Split(split, self.config.data, self.tokenizer, only, self.opened)
        return objective_class.examples(options, files)

    def parts(self, split: str) -> dict[str, ExampleSet]:
        """The examples of each corpus of that split, if they have names.

        A small corpus may have no held-out document, and is then left out.
        """
        corpora = {n: c.key for n, c in corpora_of(self.config.data, split).items() if n}
        if not set(corpora.values()) <= self.opened.keys():
            self.examples(split)
        return {
            name: self.examples(split, name)
            for name, key in corpora.items()
            if key not in self.opened or any(shard.length for shard in self.opened[key][1])
        }

    def mix(self) -> list[Ingredient]:
        """Empty unless the training corpora have weights."""
        corpora = corpora_of(self.config.data, "train").items()
        return [
            Ingredient(n, len(self.examples("train", n)), c.weight) for n, c in corpora if c.weight
        ]

    def build_objective(self) -> Objective:
        objective_class, options = find_objective(self.config.objective)
        torch.manual_seed(torch_seed(self.config.seed, "weights"))
        objective = objective_class(options, self.source, self.tokenizer.vocabulary)
        if self.checkpoint:
            load_unexported(objective, self.checkpoint.folder)
        return objective.to(self.source.dtype)


@dataclass(frozen=True)
class Plan:
    """A run that is ready to start, or to continue from `checkpoint`."""

    config: Config
    materials: Materials
    train_examples: ExampleSet
    eval_examples: ExampleSet | None
    step_count: int
    digests: dict[str, str]
    checkpoint: Checkpoint | None
    mix: Sequence[Ingredient] = ()
    eval_parts: Mapping[str, ExampleSet] = field(default_factory=dict)

    def epochs_after(self, step: int) -> float:
        return step * self.config.train.batch_size / len(self.train_examples)


def plan_run(config: Config, checkpoint: Checkpoint | None = None) -> Plan:
    if checkpoint:
        resuming.check_same_settings(_with_model_settled(config, checkpoint), checkpoint)
    materials = gather_materials(config, checkpoint)
    train_examples = materials.examples("train")
    eval_examples = materials.examples("eval") if config.data.eval else None
    mix, text_digest = materials.mix(), train_examples.corpus.digest
    if mix or len(train_examples.corpus.part_starts) > 2:
        total = sum(ingredient.weight for ingredient in mix)
        shares = [[name, f"{weight / total:.12g}"] for name, _, weight in mix]
        text_digest = value_digest(
            [text_digest, train_examples.corpus.part_starts.tolist(), shares]
        )
    digests = {"tokenizer": materials.tokenizer.vocabulary_digest, "data.train": text_digest}
    if checkpoint:
        resuming.check_same_inputs(digests, checkpoint)
    step_count = run_length(config.train, len(train_examples))
    schedule = resuming.settle_schedule(config, step_count, checkpoint)
    config = materials.config.model_copy(update={"schedule": schedule})
    return Plan(
        config,
        materials,
        train_examples,
        eval_examples,
        step_count,
        digests,
        checkpoint,
        mix,
        materials.parts("eval"),
    )


def gather_materials(config: Config, checkpoint: Checkpoint | None = None) -> Materials:
    """With a checkpoint, the weights are its own, and `model.init_from` need no longer exist."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    objective_class, options = find_objective(config.objective)
    if issubclass(objective_class, CoupledObjective):
        check_coupled(config)
    folder = checkpoint.model_folder if checkpoint else None
    if folder is None and config.model.init_from:
        folder = fetch_model(config.model.init_from, "model.init_from")
    # Before the tokenizer, which may take minutes to train.
    if folder:
        model_config = configuring.stored_config(folder, config.model)
    else:
        architecture = config.model.architecture or objective_class.default_architecture
        fields = configuring.chosen_fields(config.model, architecture)
        configuring.new_config(architecture, fields)

    if config.data.prepared:
        Prepared(config.data.prepared).check_whole()
    if checkpoint and checkpoint.config.tokenizer == config.tokenizer:
        tokenizer = Tokenizer(checkpoint.model_folder)
    else:
        tokenizer = _configured_tokenizer(config, folder)
    if folder is None:
        model_config = configuring.new_config(architecture, fields, tokenizer.vocabulary)
    configuring.check_fit(model_config, tokenizer.vocabulary, config.data)

    dtype = torch.float64 if config.execution.precision == "fp64" else torch.float32
    source = ModelSource(model_config, folder, dtype, is_checkpoint=checkpoint is not None)
    objective_class.check(options, source)
    return Materials(_with_model(config, model_config.model_type), tokenizer, source, checkpoint)


def _with_model(config: Config, architecture: str) -> Config:
    fields = configuring.chosen_fields(config.model, architecture)
    model = config.model.model_copy(update={"architecture": architecture, "config": fields})
    return config.model_copy(update={"model": model})


def _with_model_settled(config: Config, checkpoint: Checkpoint) -> Config:
    architecture = config.model.architecture or checkpoint.config.model.architecture
    return _with_model(config, str(architecture))


def _configured_tokenizer(config: Config, model_folder: Path | None) -> Tokenizer:
    cache, settings = cache_dir(config.data), config.tokenizer
    if config.data.prepared:
        tokenizer = _prepared_tokenizer(config, Prepared(config.data.prepared))
    elif settings.train:
        tokenizer = train_on_corpora(settings, _tokenizer_corpora(config), cache)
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


def _prepared_tokenizer(config: Config, prepared: Prepared) -> Tokenizer:
    source, cache = config.tokenizer.source, cache_dir(config.data)
    if source and Path(source).exists():
        prepared.check_tokenizer(
            load_tokenizer(config.tokenizer, source, "tokenizer.source", cache)
        )
    return prepared.tokenizer(config.tokenizer)


def _tokenizer_corpora(config: Config) -> list[tuple[list[Source], float]]:
    """The training text, with each corpus's share by weight. No held-out document is in it."""
    objective_class, options = find_objective(config.objective)
    kind = (
        getattr(options, "pairs", "auto") if issubclass(objective_class, CoupledObjective) else ""
    )
    corpora = list(corpora_of(config.data, "train").values())
    groups = []
    for sources in (corpus.sources() for corpus in corpora):
        is_pairs = kind == "records" or (kind == "auto" and holds_pairs(sources[0]))
        groups.append([replace(s, is_pairs=is_pairs and s.format != "text") for s in sources])
    if total := sum(corpus.weight or 0 for corpus in corpora):
        return [(g, (c.weight or 0) / total) for g, c in zip(groups, corpora, strict=True)]
    return [([source for group in groups for source in group], 1.0)]
