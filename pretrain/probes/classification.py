"""Logistic regression on mean-pooled, standardized hidden states."""

import warnings
from typing import Any

import numpy as np

from pretrain.config.probes import ClassificationProbe
from pretrain.data.readers.labelled import Column, ProbeFiles, as_text_or_nothing
from pretrain.data.readers.labels import as_label
from pretrain.errors import SettingError, did_you_mean
from pretrain.probes.base import PLAIN, Embeddings, Probe
from pretrain.probes.similarity_function import SimilarityFunction

MAX_ITERATIONS = 1000


class Classification(Probe):
    def __init__(self, config: ClassificationProbe, files: ProbeFiles) -> None:
        columns = [Column([name], as_text_or_nothing, "text_field") for name in config.text_field]
        columns.append(Column([config.label_field], as_label, "label_field"))
        parts = (files.read(part, columns, _labelled_text) for part in ("train", "test"))
        train, test = files.with_labels(config.ignore_labels, *parts)
        known = {label for *_, label in train}
        if len(known) < 2:
            raise SettingError(
                f"{files.key}.train",
                f"every text has the label '{train[0][2]}'. Add texts with another label, or name "
                f"another column in {files.key}.label_field.",
            )
        for place, _, label in test:
            if label not in known:
                raise SettingError(
                    f"{files.key}.test",
                    f"{place}: the label '{label}' does not occur in {files.key}.train, so it "
                    f"cannot be predicted.{did_you_mean(label, known)} Add it there, or remove "
                    "the records that have it.",
                )
        self.config = config
        self.texts = {PLAIN: [text for _, text, _ in train + test]}
        self.targets = [[label for *_, label in rows] for rows in (train, test)]

    def describe(self) -> str:
        train, test = self.targets
        return f"{len(set(train)):,} labels, {len(train):,} texts to fit and {len(test):,} to score"

    def score(self, embeddings: Embeddings, similarity: SimilarityFunction) -> dict[str, float]:
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=MAX_ITERATIONS))
        return self._fit_and_score(classifier, embeddings[PLAIN].astype(np.float64))

    def score_by_chance(self) -> dict[str, float]:
        from sklearn.dummy import DummyClassifier

        no_features = np.zeros((len(self.texts[PLAIN]), 1))
        return self._fit_and_score(DummyClassifier(strategy="most_frequent"), no_features)

    def _fit_and_score(self, classifier: Any, features: Any) -> dict[str, float]:
        from sklearn.metrics import accuracy_score, f1_score

        train, test = self.targets
        # The user cannot act on scikit-learn's advice, such as to allow more iterations.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            classifier.fit(features[: len(train)], train)
            predicted = classifier.predict(features[len(train) :])
            return {
                "accuracy": float(accuracy_score(test, predicted)),
                "macro_f1": float(f1_score(test, predicted, average="macro")),
            }


def _labelled_text(place: str, *values: str) -> tuple[str, str, str]:
    *parts, label = values
    if not any(parts):
        raise ValueError("the text is empty. Fill it in.")
    return place, " ".join(filter(None, parts)), label
