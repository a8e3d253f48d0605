"""A worker's share of a step, as a function of the step's number."""

from __future__ import annotations

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from pretrain.config.schema import Config
from pretrain.data.examples import ExampleSet
from pretrain.data.micro_batches import cut, deal
from pretrain.data.mixing import Ingredient, mixed_draws
from pretrain.data.order import Draws
from pretrain.distributed.group import Group
from pretrain.objectives.base import Batch, Objective
from pretrain.randomness import torch_seed


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    dropout_seed: int
    index: int  # Its place in the global batch, whichever worker has it.
    rows: NDArray[np.int64]  # Its examples' places in the global batch.

    @property
    def counts(self) -> dict[str, int]:
        return self.batch.counts


_Share = tuple[list[MicroBatch], int, float]


class StepBatches:
    def __init__(
        self,
        config: Config,
        examples: ExampleSet,
        objective: Objective,
        group: Group,
        mix: Sequence[Ingredient] = (),
    ) -> None:
        self.config = config
        self.examples = examples
        self.objective = objective
        self.group = group
        self.mix = mix
        self.seconds_waited = 0.0
        self.flops = 0.0  # Of all workers, in the steps handed out so far.
        self._pins = False
        self._thread: ThreadPoolExecutor | None = None
        self._ahead: dict[int, Future[_Share]] = {}

    def prefetch_for(self, device: torch.device) -> None:
        """From now on, build each next step's share while this one is computed."""
        self._pins = device.type == "cuda"
        self._thread = ThreadPoolExecutor(1, "prefetch")
        if self._pins:  # A new thread would start on GPU 0.
            self._thread.submit(torch.cuda.set_device, device)

    def draws(self, step: int) -> Draws:
        return mixed_draws(
            self.config.seed, step, self.config.train.batch_size, len(self.examples), self.mix
        )

    def own_share(self, step: int) -> tuple[list[MicroBatch], int]:
        """This worker's micro-batches, and the real tokens in the whole global batch."""
        started = time.perf_counter()
        ahead = self._ahead.get(step)
        micro_batches, token_count, flops = ahead.result() if ahead else self._build(step)
        self.seconds_waited += time.perf_counter() - started
        self.flops += flops
        if self._thread:
            self._ahead = {step + 1: self._thread.submit(self._build, step + 1)}
        return micro_batches, token_count

    def _build(self, step: int) -> _Share:
        draws = self.draws(step)
        lengths = self.examples.lengths(draws)
        # Under `local`, which rows share a micro-batch is part of the loss.
        by_length = self.config.train.loss_normalization == "global"
        parts = cut(lengths, self.config.execution.micro_batch_size, by_length)
        padded_sizes = [len(rows) * int(lengths[rows].max()) for rows in parts]
        micro_batches = [
            MicroBatch(
                self._batch(draws[parts[index]]),
                self.dropout_seed(step, index),
                index,
                parts[index],
            )
            for index in deal(padded_sizes, self.group.size)[self.group.rank]
        ]
        return micro_batches, int(lengths.sum()), self.objective.count_training_flops(lengths)

    def _batch(self, draws: Draws) -> Batch:
        batch = self.objective.make_batch(self.examples.rows(draws))
        return batch.map(torch.Tensor.pin_memory) if self._pins else batch

    def dropout_seed(self, step: int, index: int) -> int:
        return torch_seed(self.config.seed, "dropout", step, index)
