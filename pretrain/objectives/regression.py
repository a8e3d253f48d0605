"""Fine-tuning on one number for each text or pair of texts, by the squared error."""

from collections.abc import Iterable, Sequence
from typing import Any

from pretrain.config.schema import DataConfig
from pretrain.data.readers.discovery import CorpusFiles
from pretrain.data.readers.tasks import Labelled, read_numbers
from pretrain.models.source import ModelSource
from pretrain.objectives.base import Batch, Outcome
from pretrain.objectives.options import RegressionOptions
from pretrain.objectives.scores import correlations
from pretrain.objectives.supervised import SupervisedObjective


class Regression(SupervisedObjective):
    Options = RegressionOptions
    term = problem_type = "regression"
    score_names = ("spearman", "pearson")
    read, scores = staticmethod(read_numbers), staticmethod(correlations)
    prefetches_batches = allows_sparse_gradients = True

    @classmethod
    def find_labels(cls, corpora: Iterable[CorpusFiles], data: DataConfig) -> list[str]:
        return [data.label_field or "score"]

    @classmethod
    def labels_for(cls, source: ModelSource, found: list[str]) -> list[str]:
        """Any head with one output is kept, such as a reranker's."""
        return stored if len(stored := cls._labels_of_head(source)) == 1 else found

    @classmethod
    def targets(cls, records: Sequence[Labelled], labels: Sequence[str], key: str) -> list[Any]:
        return [record.label for record in records]

    def forward(self, batch: Batch) -> Outcome:
        predicted = self.logits(batch)[:, 0]
        loss = (predicted - batch.inputs["labels"].to(predicted.dtype)).square().sum()
        return Outcome({self.term: loss}, {"predicted": predicted.detach()})

    def name_of(self, value: Any) -> str:
        return f"{value:.4g}"
