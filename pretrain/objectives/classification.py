"""Fine-tuning on one class for each text or pair of texts."""

from typing import Any

from pretrain.data.readers.tasks import read_classes
from pretrain.models.head import cross_entropy
from pretrain.objectives.base import Batch, Outcome
from pretrain.objectives.options import ClassificationOptions
from pretrain.objectives.scores import class_scores
from pretrain.objectives.supervised import SupervisedObjective


class Classification(SupervisedObjective):
    Options = ClassificationOptions
    term, problem_type = "classification", "single_label_classification"
    score_names = ("accuracy", "macro_f1")
    read, scores = staticmethod(read_classes), staticmethod(class_scores)
    prefetches_batches = allows_sparse_gradients = True

    def forward(self, batch: Batch) -> Outcome:
        logits = self.logits(batch)
        loss = cross_entropy(logits, batch.inputs["labels"])
        return Outcome({self.term: loss}, {"predicted": logits.argmax(dim=1)})

    def name_of(self, value: Any) -> str:
        return str(self.labels[value])
