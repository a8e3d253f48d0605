"""The rank correlation between the similarities of pairs of texts and their labels."""

from typing import Any

import numpy as np

from pretrain.config.probes import SimilarityProbe
from pretrain.data.readers.labelled import LabelledFiles
from pretrain.data.readers.tasks import read_numbers
from pretrain.objectives.scores import correlations
from pretrain.probes.base import TERM, Embeddings, Probe, Task
from pretrain.probes.similarity_function import DECIMALS, SimilarityFunction


class Similarity(Probe):
    baseline_name = "TF-IDF"

    def __init__(self, config: SimilarityProbe, files: LabelledFiles) -> None:
        parts = dict(zip(files.parts, read_numbers(files, *files.parts), strict=True))
        firsts, seconds = zip(*(record.texts for record in parts["test"]), strict=True)
        self.config = config
        self.task = Task("regression", [config.label_field], parts) if config.train else None
        self.texts = {"anchor": [*firsts, *seconds]}  # Similarity is symmetric, so one role serves.
        self.targets = [record.label for record in parts["test"]]

    def describe(self) -> str:
        return f"{len(self.targets):,} pairs"

    def score(self, embeddings: Embeddings, similarity: SimilarityFunction) -> dict[str, float]:
        firsts, seconds = np.split(similarity.prepared(embeddings["anchor"]), 2)
        return self._ranked(similarity.of_each_pair(firsts, seconds))

    def score_by_chance(self) -> dict[str, float]:
        return {"spearman": 0.0}

    def score_without_network(self) -> dict[str, float]:
        from sklearn.feature_extraction.text import TfidfVectorizer

        rows = TfidfVectorizer(token_pattern=TERM).fit_transform(self.texts["anchor"])
        count = len(self.targets)
        return self._ranked(rows[:count].multiply(rows[count:]).sum(axis=1).A1.round(DECIMALS))

    def _ranked(self, similarities: Any) -> dict[str, float]:
        return {"spearman": correlations(self.targets, similarities)["spearman"]}
