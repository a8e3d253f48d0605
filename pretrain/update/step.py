"""Computes the clipped gradient of the global batch's mean loss, on any number of workers."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from pretrain.distributed.group import Group, WorkerLostError
from pretrain.update.coupled import CoupledLoss, Sums
from pretrain.update.fixed_point import FixedPointSum
from pretrain.update.gradients import GradientSum, chunk_size
from pretrain.update.loss_scale import LossScale
from pretrain.update.totals import StepTotals


class Counted(Protocol):
    @property
    def counts(self) -> Mapping[str, int]:
        """For each loss term, how many tokens of this micro-batch it sums over."""


MicroBatch = TypeVar("MicroBatch", bound=Counted)

# If the workers' gradient norms deviate by more than this fraction, their gradients differ.
MAX_NORM_DEVIATION = 1e-5


@dataclass(frozen=True)
class StepResult:
    """Statistics of the whole global batch. They are the same on every worker."""

    loss: float
    term_losses: dict[str, float]  # The term weights are not applied to these.
    counts: dict[str, int]
    grad_norm: float  # The norm of the mean gradient, before clipping.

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
        overlap: bool = False,
        also_reduce: Callable[[], Mapping[str, Tensor]] = dict,
    ) -> None:
        """`also_reduce` returns small tensors to sum in place together with each step's losses,
        which saves them a separate allreduce."""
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
        if overlap:
            self.gradients.overlap_with_backward()
        self.also_reduce = also_reduce
        self.after_backward: Callable[[], None] | None = None  # Runs before any device sync.
        self.after_reduce: Callable[[], None] | None = None  # Runs before `.grad` is clipped.

    def compute(
        self,
        micro_batches: Sequence[MicroBatch],
        summed_losses: Callable[[MicroBatch], Sums] | CoupledLoss,
    ) -> StepResult:
        """Leave the update in each parameter's `.grad`, ready for `optimizer.step()`.

        `micro_batches` is this worker's part of the step, and may be empty. If the result is not
        finite, every `.grad` is None.
        """
        if isinstance(summed_losses, CoupledLoss) and self.normalization == "local":
            raise ValueError("A coupled loss needs global normalization.")
        # Whether fp16 overflows depends on the worker count, so skipping would drop different
        # batches on different clusters. The step is repeated with a lower scale instead.
        for scale in self.loss_scale.halvings() if self.loss_scale else [1.0]:
            for _ in self.gradients.tries():
                result = self._attempt(micro_batches, summed_losses, scale)
            if result.is_finite or not math.isfinite(result.loss):  # No scale fixes a NaN loss.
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
        totals = StepTotals(self.term_weights, [m.counts for m in micro_batches], self.group)

        # 2. Divide each summed loss by the tokens per worker, N / k.
        # k is the worker count. In bitwise mode, each micro-batch is a virtual worker.
        k = self.gradients.begin(totals.micro_batch_count, len(micro_batches))

        def normalize(index: int, sums: Sums) -> list[Tensor]:
            divisors = totals.divisors(index, self.normalization)  # Omits terms without tokens.
            totals.record(index, sums, divisors)
            return [self.term_weights[t] * sums[t] / (n / k) for t, n in divisors.items()]

        for terms in self._forward_passes(micro_batches, summed_losses, normalize, totals, scale):
            self.gradients.add(terms, scale)
        if self.after_backward:
            self.after_backward()

        # 3. Sum over the workers with one allreduce. The result is k times the mean gradient.
        totals.start_host_copy()
        summed_gradient = self.gradients.reduce(scale)
        if self.after_reduce:
            self.after_reduce()

        # 4. Clip, and divide by k. The sum is k times the mean, so the limit is too.
        summed_norm = gradient_norm(summed_gradient)  # This is the step's only device sync.
        limit = None if self.max_norm is None else k * self.max_norm
        summed_gradient *= clip_factor(summed_norm, limit) / k

        return self._confirm(totals, summed_norm / k)

    def _forward_passes(
        self,
        micro_batches: Sequence[MicroBatch],
        summed_losses: Callable[[MicroBatch], Sums] | CoupledLoss,
        normalize: Callable[[int, Sums], list[Tensor]],
        totals: StepTotals,
        scale: float,
    ) -> Iterator[list[Tensor]]:
        """The passes run lazily, so each micro-batch's graph is freed before the next is built."""
        if isinstance(summed_losses, CoupledLoss):
            return summed_losses.passes(
                micro_batches, totals.micro_batch_count, normalize, self.gradients, scale
            )
        return (normalize(index, summed_losses(m)) for index, m in enumerate(micro_batches))

    def _confirm(self, totals: StepTotals, grad_norm: float) -> StepResult:
        """Allreduce the losses and norms. The step is valid only if this succeeds everywhere."""
        norms = torch.tensor([grad_norm, grad_norm * grad_norm], dtype=torch.float64)
        statistics = {"losses": totals.losses(), "norms": norms, **self.also_reduce()}
        is_valid = self.gradients.confirm(statistics)
        mean, mean_square = (norms / self.group.size).tolist()
        if mean_square - mean * mean > MAX_NORM_DEVIATION**2 * mean_square:
            self.gradients.discard()
            raise WorkerLostError(
                f"the workers hold different gradients after summing them: their mean norm is "
                f"{mean:.9g}, and worker {self.group.rank} has {grad_norm:.9g}. The step was not "
                "applied. Look for an NCCL or network error above."
            )
        term_losses = totals.term_losses()
        loss = sum(self.term_weights[term] * value for term, value in term_losses.items())
        if not (is_valid and math.isfinite(mean)):
            grad_norm = mean if is_valid else math.nan
        result = StepResult(loss, term_losses, totals.counts, grad_norm)
        if not result.is_finite:
            self.gradients.discard()
        return result


def gradient_norm(flat: Tensor) -> float:
    """The squares are summed in float64, so that they neither overflow nor lose small terms."""
    squares = [(wide := chunk.double()).dot(wide) for chunk in flat.split(chunk_size(flat))]
    return math.sqrt(torch.stack(squares).sum().item())


def clip_factor(norm: float, limit: float | None) -> float:
    """Clipping is clip(x, c) = x * c / max(|x|, c), with one norm over all parameters."""
    # torch's clip_grad_norm_ adds 1e-6 to the norm, which would not scale with the worker count.
    return 1.0 if limit is None else limit / max(norm, limit)
