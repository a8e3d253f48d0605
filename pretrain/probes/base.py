"""What every kind of probe provides: texts to embed, and scores for their embeddings."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pretrain.files import value_digest
from pretrain.probes.similarity_function import SimilarityFunction

# The role of texts that are neither queries nor documents. Stored digests hold this value.
PLAIN = "mean-pooled"
Embeddings = Mapping[str, NDArray[np.float32]]  # For each role, a row for each of its texts.


class Probe(ABC):
    """It is built from its config and its files, and refuses files that it cannot score.

    A subclass imports scikit-learn and SciPy only when it scores, since that takes a second.
    """

    config: Any
    texts: dict[str, list[str]]  # By role.
    targets: Any  # The labels, scores or judgments, as plain lists.

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def score(self, embeddings: Embeddings, similarity: SimilarityFunction) -> dict[str, float]:
        """A value for each of `config.metrics`."""

    @abstractmethod
    def score_by_chance(self) -> dict[str, float]:
        """The scores of a model that knows nothing about the texts."""

    @cached_property
    def chance(self) -> dict[str, float]:
        return self.score_by_chance()

    @cached_property
    def digest(self) -> str:
        """Two probes with the same digest are the same task, whatever their names and files."""
        return value_digest([self.config.metrics, self.config.max_length, self.texts, self.targets])
