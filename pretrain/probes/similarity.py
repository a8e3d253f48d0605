"""The rank correlation between the similarities of pairs of texts and their labels."""

import warnings

import numpy as np

from pretrain.config.probes import SimilarityProbe
from pretrain.data.readers.labelled import Column, ProbeFiles, as_text
from pretrain.data.readers.labels import as_number
from pretrain.errors import SettingError
from pretrain.probes.base import Embeddings, Probe
from pretrain.probes.similarity_function import SimilarityFunction


class Similarity(Probe):
    def __init__(self, config: SimilarityProbe, files: ProbeFiles) -> None:
        columns = [Column([name], as_text, "text_field") for name in config.text_field]
        columns.append(Column([config.label_field], as_number, "label_field"))
        rows = files.read("test", columns, lambda _, *values: values)
        firsts, seconds, labels = zip(
            *files.with_labels(config.ignore_labels, rows)[0], strict=True
        )
        if len(set(labels)) < 2:
            raise SettingError(
                f"{files.key}.test",
                f"every pair has the label {labels[0]:g}, so there is nothing to rank. Add pairs "
                f"with other labels, or name another column in {files.key}.label_field.",
            )
        self.config = config
        self.texts = {"anchor": [*firsts, *seconds]}  # Similarity is symmetric, so one role serves.
        self.targets = list(labels)

    def describe(self) -> str:
        return f"{len(self.targets):,} pairs"

    def score(self, embeddings: Embeddings, similarity: SimilarityFunction) -> dict[str, float]:
        from scipy.stats import ConstantInputWarning, spearmanr

        firsts, seconds = np.split(similarity.prepared(embeddings["anchor"]), 2)
        similarities = similarity.of_each_pair(firsts, seconds)
        with warnings.catch_warnings(action="ignore", category=ConstantInputWarning):
            return {"spearman": float(spearmanr(similarities, self.targets).statistic)}

    def score_by_chance(self) -> dict[str, float]:
        return {"spearman": 0.0}
