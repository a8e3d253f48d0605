"""Losses that couple the whole batch, in the memory of one micro-batch (the GradCache method).

The loss depends on the encoder only through the embeddings. So their gradient is computed first,
without the encoder's graph, and is then backpropagated through the encoder for one view of one
micro-batch at a time.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from pretrain.update.gathering import gather_views
from pretrain.update.gradients import GradientSum

Sums = Mapping[str, Tensor]
Normalize = Callable[[int, Sums], list[Tensor]]


@dataclass(frozen=True)
class CoupledLoss:
    """Each micro-batch must also have an `index`, which is its position in the global batch."""

    views: Sequence[str]
    # Returns a micro-batch's embeddings for one view. A second call must draw the same dropout.
    encode: Callable[[Any, str], Tensor]
    # Returns a micro-batch's summed losses, given all embeddings and its rows, both by view.
    summed_losses: Callable[[Any, Mapping[str, Tensor], Mapping[str, slice]], Sums]
    # Whether a worker keeps the graph of one call of `encode`, instead of repeating that call. It
    # may change rounding, since torch can choose other kernels when it records a graph.
    keeps_one_graph: bool = False

    def passes(
        self,
        micro_batches: Sequence[Any],
        micro_batch_count: int,
        normalize: Normalize,
        gradients: GradientSum,
        scale: float = 1.0,
    ) -> Iterator[list[Tensor]]:
        """For each micro-batch, yield terms whose gradient completes its part of the full gradient.

        The gradient of every view but the first has already been added, times the loss `scale`.
        """
        local = self._first_pass(micro_batches)
        embeddings, slices = gather_views(local, gradients.group, "embeddings", gradients.flat)
        with_rows = [(m, {v: slices[v][m.index] for v in self.views}) for m in micro_batches]

        # Every worker's anchors use every worker's candidates, so these gradients are summed too,
        # by the same kind of reducer. Like the loss, the sum is k times that of one device.
        leaves = {view: Parameter(tensor) for view, tensor in embeddings.items()}
        cache = gradients.nested(leaves.values(), name="embeddings ")
        cache.begin(micro_batch_count)
        for index, (micro_batch, local_rows) in enumerate(with_rows):
            sums = self.summed_losses(micro_batch, leaves, local_rows)
            cache.add(normalize(index, sums), 1.0, only_these_parameters=True)
        cache.reduce(1.0)
        cached = dict(zip(self.views, cache.views, strict=True))

        # The losses now give gradients only to their parameters, such as a learned temperature.
        # The encoder gets its gradient from the dot product of embeddings and cached gradients.
        def surrogate(micro_batch: Any, view: str) -> Tensor:
            rows = local[view].pop(micro_batch.index)
            if not rows.requires_grad:
                rows = self.encode(micro_batch, view)
            return torch.sum(rows * cached[view][slices[view][micro_batch.index]])

        first_view, *later_views = self.views
        for index, (micro_batch, local_rows) in enumerate(with_rows):
            for view in reversed(later_views):  # Each graph is freed before the next is built.
                gradients.add_part([surrogate(micro_batch, view)], scale)
            sums = self.summed_losses(micro_batch, embeddings, local_rows)
            yield [surrogate(micro_batch, first_view), *normalize(index, sums)]

    def _first_pass(self, micro_batches: Sequence[Any]) -> dict[str, dict[int, Tensor]]:
        """This worker's embeddings, by view and by the micro-batch's index."""
        local: dict[str, dict[int, Tensor]] = {view: {} for view in self.views}
        calls = [(view, m) for view in self.views for m in reversed(micro_batches)]
        for number, (view, micro_batch) in enumerate(calls, 1):
            # The second pass begins with the last of these calls, so it frees that graph at once.
            is_kept = self.keeps_one_graph and number == len(calls)
            with torch.set_grad_enabled(is_kept):
                rows = self.encode(micro_batch, view)
            local[view][micro_batch.index] = rows if is_kept else rows.detach()
        return local
