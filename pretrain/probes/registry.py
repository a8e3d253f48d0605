"""The class of each kind of probe, and reading the probes that a config names."""

from collections.abc import Callable, Mapping
from typing import Any

from pretrain.config.probes import ProbeBase
from pretrain.config.schema import DataConfig
from pretrain.data.coverage import sample_of
from pretrain.data.readers.discovery import cache_dir
from pretrain.data.readers.labelled import LabelledFiles
from pretrain.data.tokenizer.base import Tokenizer
from pretrain.errors import SettingError
from pretrain.models.architectures.registry import usable_positions
from pretrain.objectives.base import Objective
from pretrain.probes.base import LIKELIHOOD, Probe
from pretrain.probes.classification import Classification
from pretrain.probes.minimal_pairs import MinimalPairs
from pretrain.probes.retrieval import Retrieval
from pretrain.probes.similarity import Similarity
from pretrain.probes.tagging import Tagging

KINDS: dict[str, Callable[[Any, LabelledFiles], Probe]] = {
    "classification": Classification,
    "similarity": Similarity,
    "retrieval": Retrieval,
    "tagging": Tagging,
    "minimal_pairs": MinimalPairs,
}


def read_probes(configs: Mapping[str, ProbeBase], data: DataConfig) -> dict[str, Probe]:
    """`data` must be the config's own section, so that a run's scores stay comparable."""
    probes = {}
    for name, config in configs.items():
        config = config.model_copy(update={"max_length": config.max_length or data.max_length})
        files = LabelledFiles.of_probe(f"probes.{name}", config, cache_dir(data))
        probes[name] = KINDS[config.kind](config, files)
    return probes


def check_probes_fit(
    probes: Mapping[str, Probe],
    model_config: Any,
    tokenizer: Tokenizer,
    data: DataConfig,
    objective_class: type[Objective],
) -> None:
    most = usable_positions(model_config)
    for name, probe in probes.items():
        if LIKELIHOOD in probe.texts and not objective_class.token_term:
            raise SettingError(
                f"probes.{name}",
                "it needs a model that predicts tokens, and this objective has none. Remove the "
                "probe, or choose another objective.name.",
            )
        if probe.config.max_length > most:
            raise SettingError(
                f"probes.{name}.max_length",
                f"it is {probe.config.max_length}, but the model has {most} positions. Lower it.",
            )
        for texts in probe.texts.values():
            sample = [text.replace("\t", " ") for text in sample_of(texts)]
            total = sum(len(text) - text.count(" ") for text in sample)
            if (lost := tokenizer.unknown_characters(sample)) > total * data.max_unknown_share:
                raise SettingError(
                    f"probes.{name}",
                    f"{lost / total:.0%} of the characters of its texts become the unknown token. "
                    "Write them as the training text is written, or use a tokenizer made for them. "
                    "To accept the loss, set data.max_unknown_share=1.",
                )
