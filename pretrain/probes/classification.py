"""Logistic regression on mean-pooled, standardized hidden states."""

from typing import Any

import numpy as np

from pretrain.config.probes import ClassificationProbe
from pretrain.data.readers.labelled import LabelledFiles
from pretrain.data.readers.tasks import check_labels, labels_of, read_classes
from pretrain.objectives.scores import class_scores
from pretrain.probes.base import (
    PLAIN,
    TERM,
    Embeddings,
    Probe,
    Task,
    fit_and_predict,
    logistic_regression,
)
from pretrain.probes.similarity_function import SimilarityFunction

MAX_ITERATIONS = 1000


class Classification(Probe):
    baseline_name = "TF-IDF"

    def __init__(self, config: ClassificationProbe, files: LabelledFiles) -> None:
        parts = dict(zip(files.parts, read_classes(files, *files.parts), strict=True))
        train, test = parts["train"], parts["test"]
        labels = labels_of(train, files, key := f"{files.key}.train")
        for part, records in parts.items():
            check_labels(records, labels, f"{files.key}.{part}", key)
        self.config, self.task = config, Task("classification", labels, parts)
        self.texts = {PLAIN: [" ".join(record.texts) for record in train + test]}
        self.targets = [[record.label for record in records] for records in (train, test)]

    def describe(self) -> str:
        train, test = self.targets
        return f"{len(set(train)):,} labels, {len(train):,} texts to fit and {len(test):,} to score"

    def score(self, embeddings: Embeddings, similarity: SimilarityFunction) -> dict[str, float]:
        features = embeddings[PLAIN].astype(np.float64)
        return self._fit_and_score(logistic_regression(MAX_ITERATIONS), features)

    def score_by_chance(self) -> dict[str, float]:
        from sklearn.dummy import DummyClassifier

        no_features = np.zeros((len(self.texts[PLAIN]), 1))
        return self._fit_and_score(DummyClassifier(strategy="most_frequent"), no_features)

    def score_without_network(self) -> dict[str, float]:
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.pipeline import make_pipeline
        from sklearn.svm import LinearSVC

        terms = TfidfVectorizer(token_pattern=TERM, ngram_range=(1, 2), sublinear_tf=True)
        return self._fit_and_score(
            make_pipeline(terms, LinearSVC(random_state=0)), self.texts[PLAIN]
        )

    def _fit_and_score(self, classifier: Any, features: Any) -> dict[str, float]:
        train, test = self.targets
        return class_scores(test, fit_and_predict(classifier, features, train))
