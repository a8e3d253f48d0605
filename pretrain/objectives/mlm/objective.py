"""BERT's masked language model (Devlin et al., 2019), with new masks in every epoch.

`clm` trains the same model and head to predict the next token, so a phase can change from one to
the other. Batches are built ahead of their step, so the rows say which of the two they are for.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoModelForMaskedLM, AutoModelForPreTraining

from pretrain.data.examples.base import ExampleSet, Rows
from pretrain.data.split import Split
from pretrain.data.tokenizer.base import Vocabulary
from pretrain.errors import SettingError
from pretrain.models.architectures.registry import ARCHITECTURES, architecture_of, type_name
from pretrain.models.encoder import vocabulary_head_of
from pretrain.models.head import at_least_float32, with_copied_head
from pretrain.models.source import ModelSource
from pretrain.objectives.base import Batch, Outcome, ratio
from pretrain.objectives.masked import MaskedObjective, masked_pass, states_by_head
from pretrain.objectives.masking import choose_positions, masked_batch, next_token_batch
from pretrain.objectives.mlm.options import INTERCHANGEABLE, MlmOptions


class MaskedLanguageModel(MaskedObjective):
    Options: type[Any] = MlmOptions
    prefetches_batches = handles_packed_rows = allows_sparse_gradients = True

    def __init__(self, options: MlmOptions, source: ModelSource, vocabulary: Vocabulary) -> None:
        super().__init__(options, source, vocabulary)
        self.task = options.sentence_task
        self.model = source.build(AutoModelForPreTraining if self.task else AutoModelForMaskedLM)
        self.mix = options.mix_terms()
        heads = {term: with_copied_head(self.model) for term in list(self.mix)[1:]}
        self.mix_heads = torch.nn.ModuleDict(heads) if heads else heads
        self._become("clm" if options.name == "clm" else "mlm")

    def switch_to(self, name: str) -> None:
        if name in INTERCHANGEABLE and name != self.token_term:
            self.options = self.options.with_values({"name": name})
            self._become(name)

    def _become(self, name: str) -> None:
        self.token_term, self.term_weights = name, {name: 1.0}
        if name == "clm":
            self.model.config.is_causal = True
            return
        if architecture_of(self.model.config).can_be_causal:
            vars(self.model.config).pop("is_causal", None)
        self.term_weights |= {term: rate.weight or rate.share for term, rate in self.mix.items()}
        if self.task:
            self.term_weights[self.task] = self.options.sentence_weight

    @property
    def held_out_weights(self) -> dict[str, float]:
        return {str(self.token_term): 1.0} if self.mix else self.term_weights

    @classmethod
    def resolve(cls, options: MlmOptions, source: ModelSource, config: Any) -> dict[str, Any]:
        for key, name in config.objective_names().items():
            if name == "clm" and not architecture_of(source.config).can_be_causal:
                types = ", ".join(n for n, each in ARCHITECTURES.items() if each.can_be_causal)
                raise SettingError(
                    key,
                    f"clm needs causal attention, which {type_name(source.config)} models do not "
                    f"have. Set this key to mlm, or use one of: {types}.",
                )
        return {}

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

    def extra_heads(self) -> list[Any]:
        return list(self.mix_heads.values())

    def models_by_term(self) -> dict[str, Any]:
        return {"mlm": self.model, **self.mix_heads}

    def make_batch(self, rows: Rows) -> Batch:
        if rows.scheduled.get("name", self.token_term) == "clm":
            return next_token_batch(rows)
        if self.mix and rows.quantiles is not None:  # Held-out rows have one rate.
            return self._mixed_batch(rows, rows.quantiles)
        batch = self._masked_batch(rows)
        if self.task and rows.sentence_labels is not None:
            batch.inputs["next_sentence_label"] = torch.from_numpy(rows.sentence_labels)
            batch.counts[self.task] = int((rows.sentence_labels >= 0).sum())
        return batch

    def _masked_batch(self, rows: Rows, rates: NDArray[np.float64] | None = None) -> Batch:
        chosen = choose_positions(rows, self.vocabulary, self.options, rates)
        ratios = self.options.mask_token_ratio, self.options.random_token_ratio
        return masked_batch(rows, chosen, self.vocabulary, *ratios)

    def _mixed_batch(self, rows: Rows, quantiles: NDArray[np.float64]) -> Batch:
        rates, shares = np.array([(rate.mask_prob, rate.share) for rate in self.mix.values()]).T
        head_ids = np.searchsorted(shares.cumsum()[:-1], quantiles)
        batch = self._masked_batch(rows, rates[head_ids])
        batch.inputs["head_id"] = torch.from_numpy(head_ids)
        of_tokens = head_ids[batch.extras["masked_positions"].numpy() // rows.input_ids.shape[1]]
        order = torch.from_numpy(of_tokens.argsort(kind="stable"))
        batch.extras.update({name: values[order] for name, values in batch.extras.items()})
        batch.counts.update({term: int((of_tokens == n).sum()) for n, term in enumerate(self.mix)})
        return batch

    def forward(self, batch: Batch) -> Outcome:
        if "head_id" in batch.inputs:
            models, loss = self.models_by_term(), vocabulary_head_of(self.model).summed_loss
            parts = states_by_head(models, batch).items()
            return Outcome({term: loss(models[term], *part)[0] for term, part in parts})
        masked = masked_pass(self.model, batch)
        outcome = Outcome({str(self.token_term): masked.loss}, masked.outputs)
        if self.task:
            pooled = self.model.base_model.pooler(masked.hidden)
            logits = at_least_float32(self.model.cls.seq_relationship(pooled))
            labels = batch.inputs["next_sentence_label"]
            outcome.summed_losses[self.task] = F.cross_entropy(logits, labels, reduction="sum")
            outcome.outputs["is_sentence_right"] = logits.argmax(dim=1) == labels
        return outcome

    def step_flops(self, lengths: NDArray[np.int64], scheduled: Mapping[str, Any]) -> float:
        if self.token_term == "clm":
            scheduled = {"mask_prob": 1.0}
        elif self.mix:
            scheduled = {"mask_prob": sum(r.mask_prob * r.share for r in self.mix.values())}
        return super().step_flops(lengths, scheduled)

    def log_likelihoods(self, inputs: dict[str, Tensor]) -> Tensor:
        if self.token_term != "clm":
            return super().log_likelihoods(inputs)
        ids = inputs["input_ids"]
        rows, columns = inputs["attention_mask"][:, 1:].nonzero().T
        values = self._log_probabilities(
            inputs, rows * ids.shape[1] + columns, ids[rows, columns + 1]
        )
        return values.new_zeros(len(ids)).index_add_(0, rows.cpu(), values)

    def statistic_sizes(self) -> dict[str, int]:
        return super().statistic_sizes() | {"sentences": 1}

    def statistics(self, batch: Batch, outcome: Outcome) -> dict[str, Tensor]:
        sentences = {"sentences": outcome.outputs["is_sentence_right"].sum()} if self.task else {}
        return super().statistics(batch, outcome) | sentences

    def metrics(self, totals: dict[str, Tensor], counts: dict[str, int]) -> dict[str, float]:
        if self.token_term == "clm":
            return {"next_token_accuracy": ratio(totals["correct"], counts["clm"])}
        metrics = super().metrics(totals, counts)
        if self.task:
            metrics[f"{self.task}_accuracy"] = ratio(totals["sentences"], counts[self.task])
        return metrics
