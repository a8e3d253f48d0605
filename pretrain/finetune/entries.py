"""The models that a sweep compares, with their data for each task. Bad input is refused here."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import transformers

from pretrain.config.schema import Config
from pretrain.data.examples.labelled import LabelledExamples
from pretrain.data.readers.discovery import cache_dir, content_digest
from pretrain.data.readers.tasks import Labelled
from pretrain.data.tokenizer.loading import has_tokenizer
from pretrain.errors import InputError, SettingError
from pretrain.files import value_digest
from pretrain.hub import SMALL_FILES, download
from pretrain.models.config import INIT_FROM, read_fields
from pretrain.models.sentence_folder import transformer_folder
from pretrain.models.weights import weight_files
from pretrain.objectives.supervised import SupervisedObjective
from pretrain.probes.base import Probe
from pretrain.probes.registry import read_probes
from pretrain.training.defaults import micro_batch_tokens, model_shape
from pretrain.training.inputs import RunInputs, load_inputs

log = logging.getLogger(__name__)

DEV_SHARE = 0.1  # Without `dev`, this share of the training texts takes its place.


class Model(NamedTuple):
    name: str  # As the results show it.
    source: str  # A hub name or a folder.
    is_untrained: bool = False  # Only the source's sizes and tokenizer are used.
    keep_layers: int | list[int] | None = None


@dataclass(frozen=True, eq=False)
class Entry:
    """One model on one task. Its trials differ only in their rates and seeds."""

    model: Model
    task_name: str
    probe: Probe
    inputs: RunInputs
    examples: Mapping[str, LabelledExamples]  # These are `train`, `dev` and `test`.
    weights_digest: str

    @property
    def metric(self) -> str:
        """The score by which the rate is chosen and the models are compared."""
        return self.inputs.objective_class.score_names[0]

    @property
    def shape(self) -> tuple[int, int]:
        return model_shape(self.inputs.source.config)

    @property
    def cost(self) -> float:
        """About proportional to the time of one of its trials."""
        (layer_count, width), train = self.shape, self.examples["train"]
        settings, length = self.inputs.config.train, train.corpus.counts["tokens"] / len(train)
        return (settings.steps or 1) * length * layer_count * width**2

    @cached_property
    def digest(self) -> str:
        """It covers all that a trial learns from, and no name or path."""
        config = self.inputs.config
        parts = [each.corpus.digest for each in self.examples.values()]
        settings = config.model_dump(mode="json", include={"objective", "train"})
        return value_digest([self.weights_digest, parts, settings, config.execution.precision])

    @property
    def folder(self) -> Path:
        """Where the best of its trials is kept. Other weights of the same name get another one."""
        name = re.sub(r"[^\w.-]+", "-", "-".join(Path(self.model.name).parts[-2:])).strip("-.")
        parent = Path(self.inputs.config.output_dir, "models", self.task_name)
        return parent / f"{name[-50:]}-{self.weights_digest[:8]}"


def load_entries(config: Config, models: Sequence[Model]) -> list[Entry]:
    transformers.logging.disable_progress_bar()
    entries = []
    for name, probe in read_probes(config.labelled_probes(), config.data).items():
        parts = _with_dev(name, probe)
        sizes = ", ".join(f"{len(records):,} in {part}" for part, records in parts.items())
        log.info("%s: %s%s", name, sizes, " (dev is taken from train)" * (not probe.config.dev))
        for model in models:
            try:
                entries.append(_load_entry(config, model, name, probe, parts))
            except SettingError as error:
                if error.key in ("model.init_from", "objective.name"):
                    raise InputError(f"cannot fine-tune {model.name}: {error.problem}") from error
                key = f"probes.{name}.max_length" if error.key == "data.max_length" else error.key
                raise SettingError(key, f"with {model.name}, {error.problem}") from error
    return entries


def _with_dev(name: str, probe: Probe) -> dict[str, list[Labelled]]:
    """A hash of its text decides whether a record goes to `dev`, so its copies go with it."""
    assert probe.task
    train, test = probe.task.parts["train"], probe.task.parts["test"]
    if not (dev := probe.task.parts.get("dev")):
        hashes = [value_digest(record.texts) for record in train]
        distinct = sorted(set(hashes))
        if len(distinct) < 4:
            raise SettingError(
                f"probes.{name}.train", "it has too few texts to fine-tune. Add more."
            )
        first_trained = distinct[max(2, round(DEV_SHARE * len(distinct)))]
        dev = [record for record, n in zip(train, hashes, strict=True) if n < first_trained]
        train = [record for record, n in zip(train, hashes, strict=True) if n >= first_trained]
    tested, trained = ({tuple(record.texts) for record in each} for each in (test, train))
    untested = [record for record in dev if tuple(record.texts) not in tested]
    copy_count = sum(tuple(record.texts) in trained for record in test)
    if 2 * copy_count > len(test) or 2 * len(untested) < len(dev):
        part = "dev" if probe.config.dev and 2 * copy_count <= len(test) else "train"
        raise SettingError(
            f"probes.{name}.{part}",
            f"it has largely the same texts as probes.{name}.test, so the model would be trained "
            "or chosen on the test. Name files that have no texts in common.",
        )
    if copy_count:
        log.info("%s: texts of test that are in train too: %d.", name, copy_count)
    return {"train": train, "dev": untested, "test": test}


def _load_entry(
    config: Config, model: Model, name: str, probe: Probe, parts: Mapping[str, list[Labelled]]
) -> Entry:
    assert probe.task
    inputs = load_inputs(_trial_config(config, model, probe, len(parts["train"])))
    source, objective_class = inputs.source, inputs.objective_class
    # No other worker waits for a part of the batch, so it is divided only if it is too large.
    tokens = config.execution.micro_batch_tokens or micro_batch_tokens(inputs.config, source.config)
    config = inputs.config.with_values({"execution.micro_batch_tokens": tokens})
    assert source.folder
    assert issubclass(objective_class, SupervisedObjective)
    files = [source.folder / "config.json", *weight_files(source.folder) * (not model.is_untrained)]
    digests = [content_digest(path, cache_dir(config.data)) for path in files]
    digests += map(str, source.kept_layers)
    source = replace(source, folder=None) if model.is_untrained else source
    labels = objective_class.labels_for(source, probe.task.labels)
    examples = {}
    for part, records in parts.items():
        key = f"probes.{name}.{part if getattr(probe.config, part) else 'train'}"
        examples[part] = objective_class.encode(records, labels, inputs.tokenizer, config.data, key)
    if count := sum(each.notes.get("texts cut to fit their rows", 0) for each in examples.values()):
        log.info("%s: texts that are cut to max_length for %s: %d.", name, model.name, count)
    config = config.with_values({"objective.labels": labels})
    inputs = replace(inputs, config=config, options=config.objective, source=source)
    inputs = inputs.with_examples(examples["train"])
    return Entry(model, name, probe, inputs, examples, value_digest(digests))


def _trial_config(config: Config, model: Model, probe: Probe, example_count: int) -> Config:
    """Of a run's own settings, only those that say how to read text and execute a step apply."""
    assert probe.task
    settings, data = config.finetune, config.data
    steps = -(-round(settings.epochs * example_count) // settings.batch_size)
    trial = Config.model_validate(
        {
            "output_dir": ".",
            "tokenizer": {"source": "."},
            "data": {"train": ".", "layout": "lines", "max_length": probe.config.max_length},
            "objective": {"name": probe.task.objective, "labels": probe.task.labels},
            "optimizer": {"eps": 1e-8},
            "schedule": {"warmup_ratio": 0.1},
            "train": {
                "steps": max(1, min(steps, settings.max_steps or steps)),
                "batch_size": settings.batch_size,
            },
        }
    )
    return trial.with_values(
        {
            "output_dir": config.output_dir,
            "model.init_from": model.source,
            "model.keep_layers": model.keep_layers,
            "model.accept_differences": config.model.accept_differences,
            **_missing_parts(config, model.source),
            "data.cache_dir": data.cache_dir,
            "data.special_tokens": data.special_tokens,
            "data.max_unknown_share": data.max_unknown_share,
            "execution": config.execution,
        }
    )


def _missing_parts(config: Config, name: str) -> dict[str, str | None]:
    """The config's model type, code and tokenizer apply only to a model that needs them."""
    folder = (
        Path(name) if Path(name).exists() else download(name, INIT_FROM, SMALL_FILES, has_tokenizer)
    )
    folder = transformer_folder(folder)
    fields = read_fields(folder, INIT_FROM) if (folder / "config.json").exists() else {}
    return {
        "model.architecture": None if "model_type" in fields else config.model.architecture,
        "model.trust_code_from": config.model.trust_code_from if "auto_map" in fields else None,
        "tokenizer.source": None if has_tokenizer(folder) else config.tokenizer.source,
    }
