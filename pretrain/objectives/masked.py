"""What the objectives that predict masked tokens have in common: their loss, metric and samples."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pretrain.config.values import final_value
from pretrain.models.encoder import INPUT_NAMES, hidden_states_at, vocabulary_head_of
from pretrain.models.flops import training_flops
from pretrain.models.head import OnLogits
from pretrain.models.layout import round_count
from pretrain.objectives.base import Batch, Objective, Outcome, ratio, real_tokens, token_names
from pretrain.objectives.masking import IGNORED_LABEL, check_words_fit


class MaskedObjective(Objective):
    """Its options are `MaskingOptions`, and its loss has the term `mlm`."""

    token_term = "mlm"

    @classmethod
    def check_training(cls, inputs: Any, examples: Any) -> None:
        check_words_fit(inputs.options, examples, inputs.tokenizer.vocabulary)

    @property
    def predictor(self) -> Any:
        """The network that predicts the masked tokens."""
        return self.networks()[""]

    def count_training_flops(self, lengths: NDArray[np.int64]) -> float:
        others = (network for network in self.networks().values() if network is not self.predictor)
        flops = training_flops(self.predictor, lengths, final_value(self.options.mask_prob))
        return flops + sum(training_flops(network, lengths) for network in others)

    def step_flops(self, lengths: NDArray[np.int64], scheduled: Mapping[str, Any]) -> float:
        flops, usual = self.count_training_flops(lengths), final_value(self.options.mask_prob)
        if (rate := scheduled["mask_prob"]) != usual:
            flops += training_flops(self.predictor, lengths, rate)
            flops -= training_flops(self.predictor, lengths, usual)
        return flops

    def log_likelihoods(self, inputs: dict[str, Tensor]) -> Tensor:
        """Each token of a text is masked in turn, and their log-probabilities are summed."""
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        columns = torch.arange(ids.shape[1], device=ids.device)
        is_text = (columns > 0) & (columns < mask.sum(dim=1, keepdim=True) - 1)
        sums = torch.zeros(len(ids), dtype=torch.float64)
        # No pass has more rows than `inputs`, so it fits wherever they do.
        for places in is_text.nonzero().split(len(ids)) if is_text.any() else ():
            rows, positions = places.T
            copies, targets = ids[rows], ids[rows, positions]
            positions = positions + ids.shape[1] * torch.arange(len(rows), device=ids.device)
            copies.view(-1)[positions] = self.vocabulary.mask_id
            masked = {"input_ids": copies, "attention_mask": mask[rows]}
            sums.index_add_(0, rows.cpu(), self._log_probabilities(masked, positions, targets))
        return sums

    def _log_probabilities(
        self, inputs: dict[str, Tensor], positions: Tensor, targets: Tensor
    ) -> Tensor:
        hidden = hidden_states_at(self.predictor, inputs, positions)
        _, losses = vocabulary_head_of(self.predictor).summed_loss(
            self.predictor, hidden, targets, partial(_token_losses, targets)
        )
        assert losses is not None
        return -losses.cpu().double()

    def statistic_sizes(self) -> dict[str, int]:
        return {"correct": 1}

    def statistics(self, batch: Batch, outcome: Outcome) -> dict[str, Tensor]:
        return {"correct": (outcome.outputs["guesses"] == batch.extras["masked_ids"]).sum()}

    def metrics(self, totals: dict[str, Tensor], counts: dict[str, int]) -> dict[str, float]:
        return {"masked_accuracy": ratio(totals["correct"], counts["mlm"])}

    def samples(self, batches: Iterable[Batch], tokenizer: Any) -> Iterator[str]:
        for number, batch in enumerate(batches):
            if "guesses" not in (outputs := self.forward(batch).outputs):
                return  # A subclass has another forward pass.
            kind = "predicted" if self.token_term == "clm" else "masked"
            yield "" if number else f"A {kind} token shows as [guess|original]."
            yield from self.sample_lines(batch, outputs, tokenizer)

    def sample_lines(
        self, batch: Batch, outputs: Mapping[str, Tensor], tokenizer: Any
    ) -> list[str]:
        tokens = real_tokens(tokenizer, batch.inputs, 0)
        pairs = torch.stack([outputs["guesses"], batch.extras["masked_ids"]], dim=1)
        positions = batch.extras["masked_positions"] + (self.token_term == "clm")
        for position, pair in zip(positions.tolist(), pairs, strict=True):
            tokens[position] = f"[{'|'.join(token_names(tokenizer, pair))}]"
        return [" ".join(tokens)]


def _token_losses(targets: Tensor, logits: Tensor, tokens: slice) -> Tensor:
    return F.cross_entropy(logits, targets[tokens], reduction="none")


@dataclass(frozen=True)
class MaskedPass:
    loss: Tensor
    hidden: Tensor  # [rows, 1, width]: the last hidden state of each row's first token.
    token_values: Tensor | None  # For each masked token, what `on_logits` returned.
    outputs: dict[str, Tensor]


def encoder_inputs(batch: Batch) -> dict[str, Tensor]:
    return {name: batch.inputs[name] for name in INPUT_NAMES if name in batch.inputs}


def padded_count(batch: Batch) -> int:
    """The number of tokens to give the vocabulary head. The compiler treats 0 and 1 apart."""
    return round_count(max(2, len(batch.extras["masked_ids"])))


def pad_tokens(values: Tensor, count: int, filler: int = 0) -> Tensor:
    return F.pad(values, [0, 0] * (values.ndim - 1) + [0, count - len(values)], value=filler)


def states_by_head(models: Mapping[str, Any], batch: Batch) -> dict[str, tuple[Tensor, Tensor]]:
    """The hidden states and the targets of each term's masked tokens, with padding.

    The models share one encoder, and the batch lists its masked tokens term by term. A head without
    tokens gets only padding, so that every micro-batch has the same graph.
    """
    counts = [batch.counts[term] for term in models]
    sizes = [round_count(max(2, count)) for count in counts]
    positions = map(pad_tokens, batch.extras["masked_positions"].split(counts), sizes)
    first = next(iter(models.values()))
    hidden = hidden_states_at(first, encoder_inputs(batch), torch.cat(list(positions)))
    parts = zip(models, hidden.split(sizes), batch.extras["masked_ids"].split(counts), strict=True)
    return {
        term: (states, pad_tokens(targets, len(states), IGNORED_LABEL))
        for term, states, targets in parts
    }


def masked_pass(model: Any, batch: Batch, on_logits: OnLogits | None = None) -> MaskedPass:
    """The masked tokens are padded to `padded_count`, and `on_logits` gets the padding too."""
    row_count, length = batch.inputs["input_ids"].shape
    masked_count, token_count = len(batch.extras["masked_ids"]), padded_count(batch)
    positions = pad_tokens(batch.extras["masked_positions"], token_count)
    targets = pad_tokens(batch.extras["masked_ids"], token_count, IGNORED_LABEL)
    row_starts = torch.arange(0, row_count * length, length, device=positions.device)
    hidden = hidden_states_at(model, encoder_inputs(batch), torch.cat([row_starts, positions]))
    first, masked = hidden.split([row_count, len(positions)])

    def argmax_and_on_logits(logits: Tensor, tokens: slice) -> Tensor:
        best = logits.argmax(dim=1)
        return torch.stack([best, on_logits(logits, tokens) if on_logits else best], dim=1)

    is_training = torch.is_grad_enabled()  # Only evaluation needs the most likely tokens.
    loss, token_values = vocabulary_head_of(model).summed_loss(
        model, masked, targets, on_logits if is_training else argmax_and_on_logits
    )
    outputs = {}
    if token_values is not None:
        token_values = token_values[:masked_count]
        if not is_training:
            outputs["guesses"], token_values = token_values.unbind(dim=1)
    return MaskedPass(loss, first[:, None], token_values, outputs)
