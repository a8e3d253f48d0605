"""How often a model finds the right sentence of a pair likelier than the wrong one (BLiMP)."""

import numpy as np

from pretrain.config.probes import MinimalPairsProbe
from pretrain.data.readers.labelled import Column, LabelledFiles, as_text
from pretrain.probes.base import LIKELIHOOD, Embeddings, Probe
from pretrain.probes.similarity_function import SimilarityFunction


class MinimalPairs(Probe):
    baseline_name = "the shorter sentence"

    def __init__(self, config: MinimalPairsProbe, files: LabelledFiles) -> None:
        columns = [Column([name], as_text, "text_field") for name in config.text_field]
        good, bad = zip(*files.read("test", columns, lambda _, *texts: texts), strict=True)
        self.config, self.texts, self.targets = config, {LIKELIHOOD: [*good, *bad]}, len(good)

    def describe(self) -> str:
        return f"{self.targets:,} pairs"

    def score(self, embeddings: Embeddings, similarity: SimilarityFunction) -> dict[str, float]:
        good, bad = np.split(embeddings[LIKELIHOOD], 2)
        return {"accuracy": float(np.mean(good > bad))}

    def score_by_chance(self) -> dict[str, float]:
        return {"accuracy": 0.5}

    def score_without_network(self) -> dict[str, float]:
        """A sum of log-probabilities favours the shorter sentence. A tie counts as half."""
        good, bad = np.split(np.array(list(map(len, self.texts[LIKELIHOOD]))), 2)
        return {"accuracy": float(np.mean(np.sign(bad - good) + 1) / 2)}
