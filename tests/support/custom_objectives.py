"""Objectives as users write them."""

import torch
import torch.nn.functional as F
from transformers import AutoModelForTokenClassification

from pretrain.api import Batch, Objective, Outcome, hidden_states
from pretrain.objectives.contrastive.objective import Contrastive as Contrastive
from pretrain.objectives.mlm.objective import MaskedLanguageModel
from pretrain.objectives.rtd.objective import ReplacedTokenDetection


class Tagger(Objective):
    """Says of each token whether its id is odd."""

    def __init__(self, options, source, vocabulary):
        super().__init__(options, source, vocabulary)
        self.term_weights = {"odd": 1.0}
        self.model = source.build(AutoModelForTokenClassification)

    def networks(self):
        return {"": self.model}

    def make_batch(self, rows):
        inputs = {
            name: torch.tensor(getattr(rows, name)) for name in ("input_ids", "attention_mask")
        }
        return Batch(inputs, {"odd": int(rows.attention_mask.sum())})

    def logits(self, batch):
        return self.model(**batch.inputs).logits

    def forward(self, batch):
        targets = batch.inputs["input_ids"] % 2
        losses = F.cross_entropy(self.logits(batch).transpose(1, 2), targets, reduction="none")
        return Outcome({"odd": (losses * batch.inputs["attention_mask"]).sum()})


class ReadsHiddenStates(Tagger):
    def logits(self, batch):
        output = self.model(**batch.inputs, output_hidden_states=True)
        return output.logits + output.hidden_states[1][..., :2]


class HasHook(Tagger):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        query = self.model.bert.encoder.layer[0].attention.self.query
        query.register_forward_hook(lambda module, inputs, output: 3 * output)


class HasAdapter(Tagger):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        block = self.model.bert.encoder.layer[1].output
        block.dense = torch.nn.Sequential(block.dense, torch.nn.Tanh())


class HasFrozenLayer(Tagger):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.model.bert.embeddings.requires_grad_(False)
        self.model.bert.encoder.layer[0].requires_grad_(False)


class HasNoKeyBias(Tagger):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.model.bert.encoder.layer[0].attention.self.key.bias = None


class MasksInPlace(Tagger):
    def logits(self, batch):
        batch.inputs["attention_mask"][:, 1] = 0
        return super().logits(batch)


class PenalizesGradient(Tagger):
    def forward(self, batch):
        table = self.model.get_input_embeddings().weight
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            loss = super().forward(batch).summed_losses["odd"]
        (gradient,) = torch.autograd.grad(loss, table, create_graph=True)
        return Outcome({"odd": loss + gradient.square().sum()})


class HasHookOnHead(MaskedLanguageModel):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.model.cls.predictions.register_forward_hook(lambda module, inputs, output: output / 2)


class CopiesExtras(ReplacedTokenDetection):
    def make_batch(self, rows):
        batch = super().make_batch(rows)
        return Batch(batch.inputs, batch.counts, {**batch.extras, "added": torch.zeros(1)})


class HasBatchNorm(Tagger):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.normalize = torch.nn.BatchNorm1d(2)

    def logits(self, batch):
        return self.normalize(super().logits(batch).transpose(1, 2)).transpose(1, 2)


class HasUnusualConstants(Tagger):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.order = torch.nn.Parameter(torch.arange(3), requires_grad=False)
        self.register_buffer("limits", torch.tensor([-torch.inf, torch.nan]))
        self.model.register_buffer("graph", torch.eye(3).to_sparse(), persistent=False)


class CountsItsPasses(Tagger):
    """With an equal share of the micro-batches, all workers count the same wrong number."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.register_buffer("passes", torch.zeros(()))

    def logits(self, batch):
        self.passes += self.training
        return super().logits(batch)


class DropsOutInItsLoss(Contrastive):
    def loss(self, batch, embeddings, own):
        dropped = {view: F.dropout(embeddings[view], 0.3, self.training) for view in self.views}
        return super().loss(batch, {**embeddings, **dropped}, own)


class TagsPackedRows(Tagger):
    handles_packed_rows = True

    def make_batch(self, rows):
        batch = super().make_batch(rows)
        batch.inputs["document_ids"] = torch.tensor(rows.document_ids)
        return batch

    def logits(self, batch):
        return self.model.classifier(hidden_states(self.model, batch.inputs))


class GivesDocumentIdsToTheModel(TagsPackedRows):
    handles_packed_rows = True
    logits = Tagger.logits
