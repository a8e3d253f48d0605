"""The update: on any number of workers, the clipped gradient of one device's token-mean loss."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from torch import Tensor
from torch.nn import Parameter

from pretrain.distributed.group import Group
from pretrain.update.clipping import clip_factor, gradient_norm
from pretrain.update.coupled import CoupledLoss, Sums
from pretrain.update.fixed_point import FixedPointSum
from pretrain.update.gradients import GradientSum
from pretrain.update.loss_scale import LossScale
from pretrain.update.tally import Tally


class Counted(Protocol):
    @property
    def counts(self) -> Mapping[str, int]:
        """For each loss term, how many tokens of this micro-batch it sums over."""


MicroBatch = TypeVar("MicroBatch", bound=Counted)


@dataclass(frozen=True)
class StepResult:
    """Figures of the whole global batch, the same on every worker."""

    loss: float
    term_losses: dict[str, float]  # Unweighted.
    counts: dict[str, int]
    grad_norm: float  # Of the mean gradient, before clipping.

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Update:
    def __init__(
        self,
        parameters: Iterable[Parameter],
        group: Group,
        term_weights: Mapping[str, float],
        max_norm: float | None = 1.0,
        normalization: Literal["global", "local"] = "global",
        loss_scale: LossScale | None = None,
        bitwise: bool = False,
    ) -> None:
        if normalization not in ("global", "local"):
            raise ValueError(f"normalization is 'global' or 'local', not {normalization!r}.")
        if max_norm is not None and not max_norm > 0:
            raise ValueError(f"max_norm must be above 0, or None for no clip, not {max_norm}.")
        self.group = group
        self.term_weights = dict(term_weights)
        self.max_norm = max_norm
        self.normalization = normalization
        self.loss_scale = loss_scale
        self.gradients = (FixedPointSum if bitwise else GradientSum)(parameters, group)
        self.after_reduce: Callable[[], None] | None = None  # To look at `.grad` before the clip.
        # Tensors to be summed in place along with the gradient, which spares them a round trip.
        self.passengers: Callable[[], Mapping[str, Tensor]] = dict

    def compute(
        self,
        micro_batches: Sequence[MicroBatch],
        summed_losses: Callable[[MicroBatch], Sums] | CoupledLoss,
    ) -> StepResult:
        """Leave the update in each parameter's `.grad`, ready for `optimizer.step()`.

        `micro_batches` is this worker's share of the step, and may be empty. If the result is not
        finite, every `.grad` is None.
        """
        if isinstance(summed_losses, CoupledLoss) and self.normalization == "local":
            raise ValueError("A coupled loss needs global normalization.")
        # Whether fp16 overflows depends on the worker count, so skipping would drop different
        # batches on different clusters. The step is replayed instead.
        for scale in self.loss_scale.halvings() if self.loss_scale else [1.0]:
            for _ in self.gradients.tries():
                result = self._attempt(micro_batches, summed_losses, scale)
            if result.is_finite or not math.isfinite(result.loss):  # No scale cures the loss.
                break
        if self.loss_scale and result.is_finite:
            self.loss_scale.record_success(scale)
        return result

    def _attempt(
        self,
        micro_batches: Sequence[MicroBatch],
        summed_losses: Callable[[MicroBatch], Sums] | CoupledLoss,
        scale: float,
    ) -> StepResult:
        # 1. Count each term's tokens in the whole global batch, before any backward pass.
        tally = Tally(self.term_weights, [m.counts for m in micro_batches], self.group)

        # 2. Divide each summed loss by the tokens per worker, N / k.
        k = self.gradients.begin(tally.micro_batch_count)  # In bitwise mode, virtual workers.

        def normalize(index: int, sums: Sums) -> list[Tensor]:
            divisors = tally.divisors(index, self.normalization)  # Omits terms without tokens.
            tally.record(index, sums, divisors)
            return [self.term_weights[t] * sums[t] / (n / k) for t, n in divisors.items()]

        for terms in self._forward_passes(micro_batches, summed_losses, normalize, tally):
            self.gradients.add(terms, scale)

        # 3. Sum over the workers, once. The result is k times the mean gradient.
        alongside = {"losses": tally.losses(), **self.passengers()}
        summed_gradient = self.gradients.reduce(scale, alongside=alongside)
        if self.after_reduce:
            self.after_reduce()

        # 4. The sum is k times the mean, so the limit is too.
        summed_norm = gradient_norm(summed_gradient)
        limit = None if self.max_norm is None else k * self.max_norm
        summed_gradient *= clip_factor(summed_norm, limit) / k

        result = self._result(tally, summed_norm / k)
        if not result.is_finite:
            self.gradients.discard()
        return result

    def _forward_passes(
        self,
        micro_batches: Sequence[MicroBatch],
        summed_losses: Callable[[MicroBatch], Sums] | CoupledLoss,
        normalize: Callable[[int, Sums], list[Tensor]],
        tally: Tally,
    ) -> Iterator[list[Tensor]]:
        """Lazily, so that each micro-batch's graph is freed before the next is built."""
        if isinstance(summed_losses, CoupledLoss):
            return summed_losses.passes(
                micro_batches, tally.micro_batch_count, normalize, self.gradients
            )
        return (normalize(index, summed_losses(m)) for index, m in enumerate(micro_batches))

    def _result(self, tally: Tally, grad_norm: float) -> StepResult:
        term_losses = tally.term_losses()
        loss = sum(self.term_weights[term] * value for term, value in term_losses.items())
        return StepResult(loss, term_losses, tally.counts, grad_norm)
