"""Logistic regression on the hidden state of each word's first piece."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain, islice
from statistics import mode

from pretrain.config.probes import TaggingProbe
from pretrain.data.readers.labelled import LabelledFiles
from pretrain.data.readers.tasks import check_labels, labels_of, read_tags, with_other_prefixes
from pretrain.objectives.scores import tag_scores
from pretrain.probes.base import (
    WORDS,
    Embeddings,
    Probe,
    Task,
    fit_and_predict,
    logistic_regression,
)
from pretrain.probes.similarity_function import SimilarityFunction

MAX_ITERATIONS = 200  # A task has about twenty times as many words as a classification has texts.


class Tagging(Probe):
    baseline_name = "most frequent tag"

    def __init__(self, config: TaggingProbe, files: LabelledFiles) -> None:
        parts = dict(zip(files.parts, read_tags(files, *files.parts), strict=True))
        self.train, self.test = parts["train"], parts["test"]
        labels = labels_of(self.train, files, key := f"{files.key}.train")
        for part, records in parts.items():
            check_labels(records, with_other_prefixes(labels), f"{files.key}.{part}", key)
        self.config, self.task = config, Task("tagging", labels, parts)
        self.texts = {WORDS: ["\t".join(record.texts) for record in self.train + self.test]}
        self.targets = [[record.label for record in records] for records in (self.train, self.test)]

    def describe(self) -> str:
        fitted, scored = (sum(map(len, sentences)) for sentences in self.targets)
        return f"{fitted:,} words to fit and {scored:,} to score"

    def score(self, embeddings: Embeddings, similarity: SimilarityFunction) -> dict[str, float]:
        classifier, tags = logistic_regression(MAX_ITERATIONS), list(chain(*self.targets[0]))
        return self._scores(fit_and_predict(classifier, embeddings[WORDS], tags))

    def score_by_chance(self) -> dict[str, float]:
        usual = mode(chain(*self.targets[0]))
        return self._scores(usual for _ in chain(*self.targets[1]))

    def score_without_network(self) -> dict[str, float]:
        """Each word gets the tag that it most often has in training."""
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for record in self.train:
            for word, tag in zip(record.texts, record.label, strict=True):
                counts[word][tag] += 1
        tags = {word: each.most_common(1)[0][0] for word, each in counts.items()}
        usual = mode(chain(*self.targets[0]))
        return self._scores(tags.get(word, usual) for record in self.test for word in record.texts)

    def _scores(self, predicted: Iterable[str]) -> dict[str, float]:
        expected, tags = self.targets[1], iter(predicted)
        return tag_scores(expected, [list(islice(tags, len(each))) for each in expected])
