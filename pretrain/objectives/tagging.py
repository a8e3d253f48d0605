"""Fine-tuning on one tag for each word. The tag is on the word's first piece."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForTokenClassification

from pretrain.config.schema import DataConfig
from pretrain.data.coverage import check_texts
from pretrain.data.examples.labelled import NO_LABEL, LabelledExamples, LabelledRows, sentence_rows
from pretrain.data.readers.tasks import Labelled, check_labels, read_tags, with_other_prefixes
from pretrain.data.tokenizer.base import Tokenizer
from pretrain.models.head import cross_entropy
from pretrain.objectives.base import Batch, Outcome, real_tokens
from pretrain.objectives.options import TaggingOptions
from pretrain.objectives.scores import tag_scores
from pretrain.objectives.supervised import SupervisedObjective


class Tagging(SupervisedObjective):
    """An example is a sentence, however many rows it needs, so no entity is scored in parts."""

    Options = TaggingOptions
    term, auto_class = "tagging", AutoModelForTokenClassification
    score_names = ("f1", "precision", "recall", "accuracy")
    read, scores = staticmethod(read_tags), staticmethod(tag_scores)
    prefetches_batches = allows_sparse_gradients = True

    @classmethod
    def encode(
        cls,
        records: Sequence[Labelled],
        labels: Sequence[str],
        tokenizer: Tokenizer,
        data: DataConfig,
        key: str,
    ) -> LabelledExamples:
        check_texts(key, [" ".join(record.texts) for record in records], tokenizer, data)
        known = labels if key.endswith(".train") else with_other_prefixes(labels)
        check_labels(records, known, key, "data.train or objective.labels")
        numbers = {tag: number for number, tag in enumerate(known)}
        tags = [[numbers[tag] for tag in record.label] for record in records]
        rows = sentence_rows([record.texts for record in records], tags, tokenizer, data.max_length)
        notes = {
            "words": sum(map(len, tags)),
            "long sentences divided into rows": sum(len(each) > 1 for each in rows),
        }
        pad_id = tokenizer.vocabulary.pad_id
        return LabelledExamples(records, rows, None, notes, pad_id, data.max_length)

    def make_batch(self, rows: LabelledRows) -> Batch:
        """A held-out tag that the head lacks has no loss, and counts as a mistake in the scores."""
        labels = np.where(rows.labels < len(self.labels), rows.labels, NO_LABEL)
        positions = np.flatnonzero(rows.word_starts)
        inputs = super().make_batch(rows).inputs | {"labels": torch.from_numpy(labels)}
        extras = {
            "positions": positions,
            "tags": rows.labels.ravel()[positions],
            "first_rows": rows.first_rows,
            "word_counts": np.add.reduceat(rows.word_starts.sum(axis=1), rows.first_rows),
        }
        counts = {self.term: int((labels != NO_LABEL).sum())}
        return Batch(inputs, counts, {name: torch.from_numpy(a) for name, a in extras.items()})

    def forward(self, batch: Batch) -> Outcome:
        positions = batch.extras["positions"]
        logits = self.logits_at(batch, positions)
        loss = cross_entropy(logits, batch.inputs["labels"].flatten()[positions])
        return Outcome({self.term: loss}, {"predicted": logits.argmax(dim=1)})

    def predictions(self, batch: Batch, outcome: Outcome) -> list[tuple[Any, Any]]:
        names, counts = with_other_prefixes(self.labels), batch.extras["word_counts"].tolist()
        tags, predicted = (
            [[names[id_] for id_ in sentence.tolist()] for sentence in ids.cpu().split(counts)]
            for ids in (batch.extras["tags"], outcome.outputs["predicted"])
        )
        return list(zip(tags, predicted, strict=True))

    def name_of(self, value: Any) -> str:
        return " ".join(value)

    def describe_example(self, batch: Batch, row: int, tokenizer: Any) -> Iterator[str]:
        bounds = [*batch.extras["first_rows"].tolist(), len(batch.inputs["labels"])]
        for number in range(bounds[row], bounds[row + 1]):
            tokens = real_tokens(tokenizer, batch.inputs, number)
            pairs = zip(tokens, batch.inputs["labels"][number].tolist(), strict=False)
            yield " ".join(f"[{t}|{self.labels[id_]}]" if id_ >= 0 else t for t, id_ in pairs)
