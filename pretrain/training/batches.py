"""A worker's share of a step, as a function of the step's number."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pretrain.config.schema import Config
from pretrain.data.examples import ExampleSet
from pretrain.data.micro_batches import cut, deal
from pretrain.data.order import Draws, training_draws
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


class StepBatches:
    def __init__(
        self, config: Config, examples: ExampleSet, objective: Objective, group: Group
    ) -> None:
        self.config = config
        self.examples = examples
        self.objective = objective
        self.group = group

    def draws(self, step: int) -> Draws:
        return training_draws(
            self.config.seed, step, self.config.train.batch_size, len(self.examples)
        )

    def own_share(self, step: int) -> tuple[list[MicroBatch], int]:
        """This worker's micro-batches, and the real tokens in the whole global batch."""
        draws = self.draws(step)
        lengths = self.examples.lengths(draws)
        # Under `local`, which rows share a micro-batch is part of the loss.
        by_length = self.config.train.loss_normalization == "global"
        parts = cut(lengths, self.config.execution.micro_batch_size, by_length)
        padded_sizes = [len(rows) * int(lengths[rows].max()) for rows in parts]
        micro_batches = [
            MicroBatch(
                self.objective.make_batch(self.examples.rows(draws[parts[index]])),
                self.dropout_seed(step, index),
                index,
                parts[index],
            )
            for index in deal(padded_sizes, self.group.size)[self.group.rank]
        ]
        return micro_batches, int(lengths.sum())

    def dropout_seed(self, step: int, index: int) -> int:
        return torch_seed(self.config.seed, "dropout", step, index)
