"""The single-device step, written plainly: stock forward passes, a token mean, and a clip.

It shares no counting, normalizing, reducing or clipping code with the trainer, and runs in float64.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Chunk = Mapping[str, Tensor]  # Some rows of the global batch, as transformers takes them.


class Term(NamedTuple):
    weight: float
    count: Callable[[Chunk], int]
    summed_loss: Callable[[Chunk], Tensor]


def stock_terms(options: Any, networks: Mapping[str, Any]) -> dict[str, Term]:
    if options.name == "mlm":
        return {"mlm": _masked_tokens(networks[""], 1.0)}
    return {
        "mlm": _masked_tokens(networks["generator"], options.mlm_weight),
        "rtd": _replaced_tokens(networks[""], options.rtd_weight),
    }


def _run(model: Any, input_ids: Tensor, chunk: Chunk) -> Any:
    return model(input_ids=input_ids, attention_mask=chunk["attention_mask"])


def _masked_tokens(model: Any, weight: float) -> Term:
    def summed_loss(chunk: Chunk) -> Tensor:
        logits = _run(model, chunk["input_ids"], chunk).logits
        return F.cross_entropy(logits.flatten(0, 1), chunk["labels"].flatten(), reduction="sum")

    return Term(weight, lambda chunk: int((chunk["labels"] != -100).sum()), summed_loss)


def _replaced_tokens(discriminator: Any, weight: float) -> Term:
    """The trainer's samples are used, because rounding may flip a sample of our own."""

    def summed_loss(chunk: Chunk) -> Tensor:
        masked = chunk["labels"] != -100
        input_ids = torch.where(masked, chunk["samples"], chunk["input_ids"])
        logits = _run(discriminator, input_ids, chunk).logits
        replaced = masked & (input_ids != chunk["labels"])
        log_likelihoods = F.logsigmoid(torch.where(replaced, logits, -logits))
        return -log_likelihoods[chunk["attention_mask"] == 1].sum()

    return Term(weight, lambda chunk: int(chunk["attention_mask"].sum()), summed_loss)


def backward_token_mean(terms: Mapping[str, Term], chunks: Sequence[Chunk]) -> dict[str, float]:
    """Add the gradient of the whole batch's loss to `.grad`, and return the losses."""
    losses = {"loss": 0.0}
    for name, term in terms.items():
        count = sum(term.count(chunk) for chunk in chunks)
        mean = 0.0
        for chunk in chunks if count else ():
            part = term.summed_loss(chunk) / count
            (term.weight * part).backward()
            mean += part.item()
        losses[f"loss/{name}"] = mean
        losses["loss"] += term.weight * mean
    return losses


def clip(module: torch.nn.Module, max_norm: float | None) -> float:
    """Clip `.grad` in place, and return its norm from before."""
    gradients = [p.grad for p in module.parameters() if p.grad is not None]
    norm = float(sum(gradient.square().sum().item() for gradient in gradients) ** 0.5)
    if max_norm is not None and norm > max_norm:
        for gradient in gradients:
            gradient *= max_norm / norm
    return norm
