"""An objective with a frozen second model, an option that phases change, and samples."""

import torch
import torch.nn.functional as F
from transformers import AutoModelForMaskedLM

from pretrain.api import Batch, Free, Objective, Options, Outcome, PerPhase


class Distill(Objective):
    class Options(Options):
        teacher: str
        weight: PerPhase[float] = 1.0
        note: Free[str] = ""

    frozen_models = {"teacher": AutoModelForMaskedLM}  # noqa: RUF012

    def __init__(self, options, source, vocabulary):
        super().__init__(options, source, vocabulary)
        self.term_weights = {"distill": 1.0}
        self.model = source.build(AutoModelForMaskedLM)

    def networks(self):
        return {"": self.model}

    def make_batch(self, rows):
        inputs = {
            name: torch.tensor(getattr(rows, name)) for name in ("input_ids", "attention_mask")
        }
        return Batch(inputs, {"distill": int(rows.attention_mask.sum())})

    def forward(self, batch):
        student, teacher = (
            model(**batch.inputs).logits.log_softmax(-1)
            for model in (self.model, self.frozen["teacher"])
        )
        divergences = F.kl_div(student, teacher, log_target=True, reduction="none").sum(-1)
        summed = (divergences * batch.inputs["attention_mask"]).sum()
        return Outcome({"distill": batch.scheduled["weight"] * summed})

    def samples(self, batches, tokenizer):
        for batch in batches:
            yield f"a row of {int(batch.inputs['attention_mask'].sum())} tokens"
