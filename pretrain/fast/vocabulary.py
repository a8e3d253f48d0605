"""Cross-entropy over the vocabulary in one buffer: logits, then probabilities, then gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# Given some of the tokens' logits, which it must not keep, and which tokens those are.
Look = Callable[[Tensor, slice], Tensor]


def summed_cross_entropy(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    targets: Tensor,
    chunk_size: int | None = None,
    look: Look | None = None,
) -> tuple[Tensor, Tensor]:
    """The loss of `head(hidden)`, and what `look` returned for each token.

    With `chunk_size`, only that many tokens' logits exist at a time, and the backward pass computes
    them again.
    """

    def of_chunk(part: Tensor, tokens: slice) -> tuple[Tensor, Tensor]:
        logits = head(part)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        seen = look(logits.detach(), tokens) if look else targets[tokens]
        return _CrossEntropy.apply(logits, targets[tokens]), seen

    if chunk_size is None or len(hidden) <= chunk_size:
        return of_chunk(hidden, slice(None))
    results = [
        checkpoint(of_chunk, part, slice(n * chunk_size, (n + 1) * chunk_size), use_reentrant=False)
        for n, part in enumerate(hidden.split(chunk_size))
    ]
    losses, seen = zip(*results, strict=True)
    return torch.stack(losses).sum(), torch.cat(seen)


class _CrossEntropy(torch.autograd.Function):
    """Overwrites the logits, and allows one backward pass."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        # The target's probability may underflow, but the likeliest token's cannot.
        gaps = logits.amax(dim=1) - logits.gather(1, targets[:, None]).squeeze(1)
        probabilities = torch.softmax(logits, 1, out=logits.detach() if logits.is_cpu else None)
        ctx.save_for_backward(probabilities, targets)
        return (gaps - probabilities.amax(dim=1).log()).sum()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        probabilities, targets = ctx.saved_tensors
        probabilities[torch.arange(len(targets), device=targets.device), targets] -= 1
        return probabilities.mul_(gradients[0]), None
