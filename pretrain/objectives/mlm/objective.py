"""BERT's masked language model (Devlin et al., 2019), with new masks in every epoch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForMaskedLM, AutoModelForPreTraining

from pretrain.data.examples.base import ExampleSet, Rows
from pretrain.data.split import Split
from pretrain.data.tokenizer.base import Vocabulary
from pretrain.errors import SettingError
from pretrain.models.head import at_least_float32
from pretrain.models.source import ModelSource
from pretrain.objectives.base import Batch, Outcome, ratio
from pretrain.objectives.masked import MaskedObjective, masked_pass
from pretrain.objectives.masking import choose_positions, masked_batch
from pretrain.objectives.mlm.options import MlmOptions


class MaskedLanguageModel(MaskedObjective):
    Options = MlmOptions
    prefetches_batches = handles_packed_rows = allows_sparse_gradients = True

    def __init__(self, options: MlmOptions, source: ModelSource, vocabulary: Vocabulary) -> None:
        super().__init__(options, source, vocabulary)
        self.task = options.sentence_task
        self.term_weights = {"mlm": 1.0}
        if self.task:
            self.term_weights[self.task] = options.sentence_weight
        self.model = source.build(AutoModelForPreTraining if self.task else AutoModelForMaskedLM)

    @classmethod
    def check(cls, options: MlmOptions, source: ModelSource) -> None:
        if options.sentence_task and source.config.model_type != "bert":
            raise SettingError(
                "objective.sentence_task",
                f"only bert has a head for it, not {source.config.model_type}. Set this to null.",
            )

    @classmethod
    def examples(cls, options: MlmOptions, split: Split) -> ExampleSet:
        return split.examples(options.sentence_task)

    def networks(self) -> dict[str, Any]:
        return {"": self.model}

    def make_batch(self, rows: Rows) -> Batch:
        chosen = choose_positions(rows, self.vocabulary, self.options)
        ratios = self.options.mask_token_ratio, self.options.random_token_ratio
        batch = masked_batch(rows, chosen, self.vocabulary, *ratios)
        if self.task and rows.sentence_labels is not None:
            batch.inputs["next_sentence_label"] = torch.from_numpy(rows.sentence_labels)
            batch.counts[self.task] = int((rows.sentence_labels >= 0).sum())
        return batch

    def forward(self, batch: Batch) -> Outcome:
        masked = masked_pass(self.model, batch)
        outcome = Outcome({"mlm": masked.loss}, masked.outputs)
        if self.task:
            pooled = self.model.base_model.pooler(masked.hidden)
            logits = at_least_float32(self.model.cls.seq_relationship(pooled))
            labels = batch.inputs["next_sentence_label"]
            outcome.summed_losses[self.task] = F.cross_entropy(logits, labels, reduction="sum")
            outcome.outputs["is_sentence_right"] = logits.argmax(dim=1) == labels
        return outcome

    def statistic_sizes(self) -> dict[str, int]:
        return super().statistic_sizes() | {"sentences": 1}

    def statistics(self, batch: Batch, outcome: Outcome) -> dict[str, Tensor]:
        sentences = {"sentences": outcome.outputs["is_sentence_right"].sum()} if self.task else {}
        return super().statistics(batch, outcome) | sentences

    def metrics(self, totals: dict[str, Tensor], counts: dict[str, int]) -> dict[str, float]:
        metrics = super().metrics(totals, counts)
        if self.task:
            metrics[f"{self.task}_accuracy"] = ratio(totals["sentences"], counts[self.task])
        return metrics
