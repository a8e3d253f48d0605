"""A student learns the teacher's distribution at each masked token (Sanh et al., 2019).

Tokens are matched by their text, so the student may have a trimmed vocabulary. The teacher's
distribution is then the one over the student's tokens.
"""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForMaskedLM

from pretrain.config.probes import OF_TEACHER
from pretrain.config.values import final_value
from pretrain.data.examples.base import Rows
from pretrain.data.tokenizer.base import Tokenizer, Vocabulary
from pretrain.errors import SettingError
from pretrain.models.architectures.registry import architecture_of, usable_positions
from pretrain.models.encoder import INPUT_NAMES, hidden_states_at, vocabulary_head_of
from pretrain.models.flops import training_flops
from pretrain.models.head import at_least_float32, cross_entropy
from pretrain.models.layout import to_device
from pretrain.models.source import ModelSource
from pretrain.objectives.base import Batch, Outcome, ratio
from pretrain.objectives.distillation.base import TEACHER_KEY, Distillation
from pretrain.objectives.distillation.options import DistillMlmOptions
from pretrain.objectives.masked import encoder_inputs, pad_tokens, states_by_head
from pretrain.objectives.mlm.objective import MaskedLanguageModel
from pretrain.objectives.mlm.options import MlmOptions

_HAS_NO_HEAD = re.compile(r"(?<!LMHead)Model$|Classification$|Answering$|^ElectraForPreTraining$")


class DistillMlm(Distillation, MaskedLanguageModel):
    Options = DistillMlmOptions
    frozen_models: ClassVar[Mapping[str, Any]] = {"teacher": AutoModelForMaskedLM}
    prefetches_batches = handles_packed_rows = allows_sparse_gradients = True

    def __init__(
        self, options: DistillMlmOptions, source: ModelSource, vocabulary: Vocabulary
    ) -> None:
        super().__init__(options, source, vocabulary)
        self.distilled = options.distilled_terms()
        shares = self.term_weights
        self.term_weights = {term: options.mlm_weight * share for term, share in shares.items()}
        share = sum(shares[term] for term in self.distilled)
        self.term_weights["distill"] = options.distill_weight * share

    def build_frozen(self, key: str, source: ModelSource) -> MaskedLanguageModel:
        self._own_tokenizer = source.tokenizer()
        return MaskedLanguageModel(MlmOptions(), source, self.vocabulary)

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        self.teacher_tokenizer = theirs = self._own_tokenizer or tokenizer
        self.teacher.vocabulary = theirs.vocabulary
        self.teacher.finish_building(theirs)
        # The teacher's id of each of the student's. It is None if the two models have the same.
        self.teacher_ids: Tensor | None = None
        is_same_size = self.model.config.vocab_size == self.teacher.model.config.vocab_size
        if not (is_same_size and tokenizer.token_ids == theirs.token_ids):
            self.teacher_ids = torch.full([tokenizer.vocabulary.size], theirs.vocabulary.pad_id)
            ids = [theirs.token_ids[token] for token in tokenizer.token_ids]
            self.teacher_ids[list(tokenizer.token_ids.values())] = torch.tensor(ids)

    @classmethod
    def resolve(cls, options: Any, source: ModelSource, config: Any) -> dict[str, Any]:
        _check_reads_rows(options, source, config)
        return {}

    @classmethod
    def check_second_models(
        cls, options: DistillMlmOptions, source: ModelSource, config: Any, tokenizer: Tokenizer
    ) -> None:
        teacher = source.load(options.teacher, TEACHER_KEY)
        _check_predicts_masked_tokens(teacher)
        if theirs := teacher.tokenizer():
            _check_has_tokens(theirs, tokenizer)
        else:
            super().check_second_models(options, source, config, tokenizer)
        if (size := (theirs or tokenizer).vocabulary.size) > teacher.config.vocab_size:
            raise SettingError(
                TEACHER_KEY,
                f"it has {teacher.config.vocab_size:,} word embeddings for {size:,} tokens. Name a "
                "teacher with the student's vocabulary.",
            )

    @classmethod
    def check_training(cls, inputs: Any, examples: Any) -> None:
        super().check_training(inputs, examples)
        # A scaling rule may have set the row length since `resolve` checked it.
        _check_reads_rows(inputs.options, inputs.source, inputs.config)

    @property
    def held_out_weights(self) -> dict[str, float]:
        return {"mlm": self.options.mlm_weight, "distill": self.options.distill_weight}

    def make_batch(self, rows: Rows) -> Batch:
        """The teacher gets only the rows that it teaches, with its own ids."""
        batch = super().make_batch(rows)
        is_read = torch.ones(len(rows.input_ids), dtype=torch.bool)
        if (head_ids := batch.inputs.get("head_id")) is not None:
            is_read = torch.tensor([term in self.distilled for term in self.mix])[head_ids]
        inputs = {name: tensor[is_read] for name, tensor in encoder_inputs(batch).items()}
        if self.teacher_ids is not None:
            inputs["input_ids"] = self.teacher_ids[inputs["input_ids"]]
        batch.inputs.update({f"teacher_{name}": tensor for name, tensor in inputs.items()})
        positions, length = batch.extras["masked_positions"], rows.input_ids.shape[1]
        positions = positions[is_read[positions // length]]
        skipped_rows = (~is_read).cumsum(dim=0)[positions // length]
        batch.extras["teacher_positions"] = positions - skipped_rows * length
        batch.counts["distill"] = len(positions)
        return batch

    def forward(self, batch: Batch) -> Outcome:
        models, distilled = {"mlm": self.model}, ["mlm"]
        if "head_id" in batch.inputs:
            models, distilled = self.models_by_term(), self.distilled
        counts = [batch.counts[term] for term in distilled]
        taught = dict(zip(distilled, self._teacher_states(batch).split(counts), strict=True))
        head, outcome, divergences = vocabulary_head_of(self.model), Outcome({}), []
        for term, (states, targets) in states_by_head(models, batch).items():
            if term not in taught:
                outcome.summed_losses[term] = head.summed_loss(models[term], states, targets)[0]
                continue
            compare = partial(self._compare, models[term])
            if size := head.chunk_size:
                compare = partial(checkpoint, compare, use_reentrant=False)
            tensors = states, pad_tokens(taught[term], len(states)), targets
            chunks = list(map(compare, *(each.split(size or len(each)) for each in tensors)))
            values = {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}
            outcome.summed_losses[term] = values.pop("loss").sum()
            divergences.append(values.pop("divergence"))
            outcome.outputs.update({name: v[: batch.counts[term]] for name, v in values.items()})
        outcome.summed_losses["distill"] = torch.cat(divergences).sum()
        return outcome

    def _teacher_states(self, batch: Batch) -> Tensor:
        teacher, positions = self.teacher.model, batch.extras["teacher_positions"]
        names = [name for name in INPUT_NAMES if name in batch.inputs]
        inputs = {name: batch.inputs[f"teacher_{name}"] for name in names}
        if not len(positions):
            return torch.zeros(0, teacher.config.hidden_size).to(teacher.device, teacher.dtype)
        with self.teaching():
            return hidden_states_at(teacher, inputs, positions)

    def _compare(
        self, model: Any, states: Tensor, teacher_states: Tensor, targets: Tensor
    ) -> dict[str, Tensor]:
        """The losses of some masked tokens. Those with a negative target are padding."""
        temperature, logits = self.options.temperature, _logits(model, states)
        with self.teaching():
            theirs = _logits(self.teacher.model, teacher_states, self.teacher_ids)
            wanted = (theirs / temperature).log_softmax(dim=1)
        predicted = (logits[:, : theirs.shape[1]] / temperature).log_softmax(dim=1)
        divergences = (wanted.exp() * (wanted - predicted)).sum(dim=1) * (targets >= 0)
        values = {
            "loss": cross_entropy(logits, targets)[None],
            "divergence": temperature**2 * divergences,
        }
        if not torch.is_grad_enabled():
            values["guesses"], values["teacher_guesses"] = logits.argmax(1), theirs.argmax(1)
            values["teacher_losses"] = F.cross_entropy(theirs, targets, reduction="none")
        return values

    def step_flops(self, lengths: NDArray[np.int64], scheduled: Mapping[str, Any]) -> float:
        rates = [
            (self.mix[t].mask_prob, self.mix[t].share) for t in self.mix if t in self.distilled
        ]
        training = sum(
            share * training_flops(self.teacher.model, lengths, rate)
            for rate, share in rates or [(final_value(scheduled["mask_prob"]), 1.0)]
        )
        return super().step_flops(lengths, scheduled) + training / 3  # It has no backward pass.

    def statistic_sizes(self) -> dict[str, int]:
        return super().statistic_sizes() | {"teacher_loss": 1, "teacher_correct": 1}

    def statistics(self, batch: Batch, outcome: Outcome) -> dict[str, Tensor]:
        is_right = outcome.outputs["teacher_guesses"] == batch.extras["masked_ids"]
        return super().statistics(batch, outcome) | {
            "teacher_loss": outcome.outputs["teacher_losses"].sum(),
            "teacher_correct": is_right.sum(),
        }

    def metrics(self, totals: dict[str, Tensor], counts: dict[str, int]) -> dict[str, float]:
        return super().metrics(totals, counts) | {
            f"loss/mlm{OF_TEACHER}": ratio(totals["teacher_loss"], counts["mlm"]),
            f"masked_accuracy{OF_TEACHER}": ratio(totals["teacher_correct"], counts["mlm"]),
        }


def _logits(model: Any, states: Tensor, ids: Tensor | None = None) -> Tensor:
    logits = architecture_of(model.config).vocabulary_head(model, states)
    return at_least_float32(logits if ids is None else logits[:, to_device(ids, logits.device)])


def _check_predicts_masked_tokens(teacher: ModelSource) -> None:
    """The weights of a local model show whether it has the head, once they are loaded."""
    (saved_as, *_), config = teacher.config.architectures or [""], teacher.config
    if getattr(config, "is_causal", False) or getattr(config, "is_decoder", False):
        raise SettingError(
            TEACHER_KEY, "this model predicts the next token. Name a masked language model."
        )
    if teacher.hub_name and _HAS_NO_HEAD.search(str(saved_as)):
        teacher.refuse_difference(
            f"{teacher.hub_name} was saved as {saved_as}, which predicts no masked tokens. Name a "
            "masked language model, or set objective.name=distill_embeddings."
        )


def _check_has_tokens(teacher: Tokenizer, student: Tokenizer) -> None:
    if missing := [token for token in student.token_ids if token not in teacher.token_ids]:
        example = min(missing, key=student.token_ids.__getitem__)
        raise SettingError(
            TEACHER_KEY,
            f"it lacks {len(missing):,} of the student's {len(student.token_ids):,} tokens, such "
            f"as {example!r}, so it cannot predict them. Name a teacher with the student's "
            "vocabulary. Or name the teacher in tokenizer.source too, with "
            "model.new_vocabulary=true if the student is a trained model.",
        )


def _check_reads_rows(options: DistillMlmOptions, student: ModelSource, config: Any) -> None:
    teacher = student.load(options.teacher, TEACHER_KEY).config
    for key, length in config.row_lengths().items():
        if length > (most := usable_positions(teacher)):
            raise SettingError(
                key, f"it is {length}, but the teacher has {most} positions. Lower it."
            )
    if config.data.segments == 2 and getattr(teacher, "type_vocab_size", 1) < 2:
        raise SettingError("data.segments", "the teacher has no second token type. Set this to 1.")
