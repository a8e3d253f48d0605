"""What every kind of probe provides: texts to encode, scores for the result, and baselines."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pretrain.data.readers.tasks import Labelled
from pretrain.files import value_digest
from pretrain.probes.similarity_function import SimilarityFunction

# The role of texts that are neither queries nor documents. Stored digests hold this value.
PLAIN = "mean-pooled"
WORDS = "words"  # Such a text has tabs between its words, and gets a row for each of them.
LIKELIHOOD = "likelihood"  # Such a text gets its log-likelihood in place of an embedding.
Embeddings = Mapping[str, NDArray[np.float32]]  # For each role, the rows of its texts.
# For the baselines, a term is a word or a sign, or one letter of a script that has no spaces.
TERM = r"[^\W\u0e00-\u0eff\u3040-\u9fff]+|\S"


class Task(NamedTuple):
    """What `pretrain finetune` needs of a probe."""

    objective: str
    labels: list[str]
    parts: dict[str, list[Labelled]]  # These are `train`, `test` and perhaps `dev`.


class Probe(ABC):
    """It is built from its config and its files, and refuses files that it cannot score.

    A subclass imports scikit-learn and SciPy only when it scores, since that takes a second.
    """

    config: Any
    texts: dict[str, list[str]]  # By role.
    targets: Any  # The labels, scores or judgments, as plain lists.
    baseline_name: str
    task: Task | None = None

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def score(self, embeddings: Embeddings, similarity: SimilarityFunction) -> dict[str, float]:
        """A value for each of `config.metrics`."""

    @abstractmethod
    def score_by_chance(self) -> dict[str, float]:
        """The scores of a model that knows nothing about the texts."""

    @abstractmethod
    def score_without_network(self) -> dict[str, float]:
        """The scores of the usual method that only counts words."""

    @cached_property
    def chance(self) -> dict[str, float]:
        return self.score_by_chance()

    @cached_property
    def baseline(self) -> dict[str, float]:
        return self.score_without_network()

    @cached_property
    def digest(self) -> str:
        """Two probes with the same digest are the same task, whatever their names and files."""
        return value_digest([self.config.metrics, self.config.max_length, self.texts, self.targets])


def fit_and_predict(classifier: Any, features: Any, labels: list[str]) -> list[str]:
    """The first rows of `features` have the `labels`, and the others are predicted."""
    # The user cannot act on scikit-learn's advice, such as to allow more iterations.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        classifier.fit(features[: len(labels)], labels)
        return list(classifier.predict(features[len(labels) :]).tolist())


def logistic_regression(most_iterations: int) -> Any:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return make_pipeline(StandardScaler(), LogisticRegression(max_iter=most_iterations))
