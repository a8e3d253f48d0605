"""The single-device step, written plainly: transformers' forward, a token mean, and a clip.

It shares no counting, normalizing, reducing or clipping code with the trainer, and runs in float64.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Chunk = Any  # Some rows of the global batch: a `Batch`, whose `inputs` are transformers'.


class Term(NamedTuple):
    weight: float
    count: Callable[[Chunk], int]
    summed_loss: Callable[[Chunk], Tensor]


def backward_token_mean(terms: Mapping[str, Term], chunks: Sequence[Chunk]) -> dict[str, float]:
    """Add the gradient of the whole batch's loss to `.grad`, and return the losses."""
    losses = {"loss": 0.0}
    for name, term in terms.items():
        count = sum(term.count(chunk) for chunk in chunks)
        mean = 0.0
        for chunk in chunks if count else ():
            part = term.summed_loss(chunk) / count
            if part.requires_grad:
                (term.weight * part).backward()
            mean += part.item()
        losses[f"loss/{name}"] = mean
        losses["loss"] += term.weight * mean
    return losses


def freeze_all_but_embeddings(objective: Any) -> None:
    """A parameter trains if it would be larger in a model with twice as many tokens."""
    trained = set()
    for network in objective.networks().values():
        config = copy.deepcopy(network.config)
        config.vocab_size *= 2
        with torch.device("meta"):
            larger = type(network)(config).state_dict()
        for name, weights in network.named_parameters():
            if larger.get(name, weights).numel() > weights.numel():
                trained.add(weights)
    for weights in objective.parameters():
        weights.requires_grad = weights.requires_grad and weights in trained


def clip(module: torch.nn.Module, max_norm: float | None) -> float:
    """Clip `.grad` in place, and return its norm from before."""
    gradients = [p.grad for p in module.parameters() if p.grad is not None]
    norm = float(sum(gradient.square().sum().item() for gradient in gradients) ** 0.5)
    if max_norm is not None and norm > max_norm:
        for gradient in gradients:
            gradient *= max_norm / norm
    return norm
