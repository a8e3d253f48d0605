"""BERT's masked language model (Devlin et al., 2019), with new masks in every epoch."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForMaskedLM

from pretrain.config.objectives import MlmOptions
from pretrain.data.examples import Rows
from pretrain.data.tokenizer import Vocabulary
from pretrain.models.architectures import logits_at
from pretrain.models.source import ModelSource
from pretrain.objectives.base import Batch, Objective, Outcome, at_least_float32, share
from pretrain.objectives.masking import choose_positions, masked_batch


class MaskedLanguageModel(Objective):
    def __init__(self, options: MlmOptions, source: ModelSource, vocabulary: Vocabulary) -> None:
        super().__init__(options, source, vocabulary)
        self.term_weights = {"mlm": 1.0}
        self.model = source.build(AutoModelForMaskedLM)

    def networks(self) -> dict[str, Any]:
        return {"": self.model}

    def make_batch(self, rows: Rows) -> Batch:
        chosen = choose_positions(rows, self.vocabulary, self.options.mask_prob)
        return masked_batch(rows, chosen, self.vocabulary, mask_share=0.8, random_share=0.1)

    def forward(self, batch: Batch) -> Outcome:
        summed_loss, log_probabilities = predict_masked(self.model, batch)
        return Outcome({"mlm": summed_loss}, {"log_probabilities": log_probabilities})

    def statistic_sizes(self) -> dict[str, int]:
        return {"correct": 1}

    def statistics(self, batch: Batch, outcome: Outcome) -> dict[str, Tensor]:
        return {"correct": count_correct(batch, outcome)}

    def metrics(self, totals: dict[str, Tensor], counts: dict[str, int]) -> dict[str, float]:
        return {"masked_accuracy": share(totals["correct"], counts["mlm"])}


def encoder_inputs(batch: Batch) -> dict[str, Tensor]:
    names = ("input_ids", "attention_mask", "token_type_ids")
    return {name: batch.inputs[name] for name in names if name in batch.inputs}


def predict_masked(model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """The summed cross-entropy of the masked tokens, and their log-probabilities, detached."""
    logits = logits_at(model, encoder_inputs(batch), batch.extras["masked_positions"])
    log_probabilities = F.log_softmax(at_least_float32(logits), dim=-1)
    summed_loss = F.nll_loss(log_probabilities, batch.extras["masked_ids"], reduction="sum")
    return summed_loss, log_probabilities.detach()


def count_correct(batch: Batch, outcome: Outcome) -> Tensor:
    guesses = outcome.outputs["log_probabilities"].argmax(dim=-1)
    return (guesses == batch.extras["masked_ids"]).sum()
