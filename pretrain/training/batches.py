"""Building the micro-batches that one worker trains on in a step."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pretrain.config.schema import ExecutionConfig
from pretrain.data.examples.base import Draws, ExampleSet, PairRows, Rows, pad_rows, with_scheduled
from pretrain.data.sampler.order import Assignment
from pretrain.distributed.group import Group
from pretrain.objectives.base import Batch, Objective
from pretrain.training.prefetch import Prefetcher
from pretrain.training.timeline import Timeline


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    dropout_seed: int
    index: int  # Its number in the global batch, whichever worker has it.
    rows: NDArray[np.int64]  # Its examples' positions in the global batch.

    @property
    def counts(self) -> dict[str, int]:
        return self.batch.counts


class WorkerBatch(NamedTuple):
    """One worker's part of a step's global batch."""

    micro_batches: list[MicroBatch]
    token_count: int
    flops: float
    seconds_waited: float


class Prefetched(NamedTuple):
    """As much of a micro-batch as its objective allows to be built ahead."""

    rows_or_batch: Any
    lengths: NDArray[np.int64]  # The real tokens in each sequence that the encoder will get.
    scheduled: Mapping[str, Any]

    @classmethod
    def build(
        cls,
        objective: Objective,
        examples: ExampleSet,
        draws: Draws,
        max_length: int,
        scheduled: Mapping[str, Any],
    ) -> Prefetched:
        rows = with_scheduled(examples.rows(draws), scheduled, draws)
        rows = pad_rows(rows, max_length, objective.vocabulary.pad_id)
        views = [rows.anchors, rows.candidates] if isinstance(rows, PairRows) else [rows]
        if isinstance(views[0], Rows):
            lengths = np.concatenate([view.sequence_lengths() for view in views])
        else:
            lengths = examples.lengths(draws)
        return cls(
            objective.make_batch(rows) if objective.prefetches_batches else rows, lengths, scheduled
        )

    def finish(self, objective: Objective) -> Batch:
        is_done = objective.prefetches_batches
        batch = self.rows_or_batch if is_done else objective.make_batch(self.rows_or_batch)
        return replace(batch, scheduled=self.scheduled)


def prefetch_process_count(execution: ExecutionConfig, device: torch.device) -> int:
    count = execution.prefetch_processes
    return int(device.type == "cuda") if count is None else count


class StepBatches:
    def __init__(self, timeline: Timeline, objective: Objective, group: Group) -> None:
        self.timeline, self.objective, self.group = timeline, objective, group
        self._prefetcher: Prefetcher[list[tuple[Assignment, Prefetched]]] | None = None
        self.most_micro_batches: int | None = None  # A trial sets it to time a part of a step.

    def prefetch(self, process_count: int) -> None:
        """From now on, build the batches of the next steps while the current one is computed."""
        self._prefetcher = Prefetcher(self._build, process_count, end=math.inf)

    def close(self) -> None:
        if self._prefetcher:
            self._prefetcher.close()

    def for_step(self, step: int) -> WorkerBatch:
        started = time.perf_counter()
        plan = self.timeline.step(step)
        built = self._prefetcher.get(step) if self._prefetcher else self._build(step)
        built = built[: self.most_micro_batches]
        micro_batches = [
            MicroBatch(part.finish(self.objective), plan.dropout_seed(index), index, rows)
            for (index, rows, _), part in built
        ]
        token_count, flops = 0, 0.0
        if built:
            lengths = np.concatenate([part.lengths for _, part in built])
            token_count = int(lengths.sum())
            flops = self.objective.step_flops(lengths, plan.scheduled)
        return WorkerBatch(micro_batches, token_count, flops, time.perf_counter() - started)

    def _build(self, step: int) -> list[tuple[Assignment, Prefetched]]:
        """The part of the work that may run in another thread or process."""
        plan = self.timeline.step(step)
        settings = plan.max_length, plan.scheduled
        return [
            (each, Prefetched.build(self.objective, plan.examples, each.draws, *settings))
            for each in plan.sampler.assignments(self.group.rank, self.group.size)
        ]
