"""`pretrain train` with its default settings, and a clock on its steps."""

from __future__ import annotations

import os
import sys
from functools import cache

from benchmarks.job import Job
from benchmarks.turns import Clock
from pretrain.cli.main import main
from pretrain.training.trainer import Trainer
from pretrain.update.step import StepResult

if __name__ == "__main__":
    folder, clock, take_step = Job.of_worker().folder, Clock(), Trainer.take_step
    waits = [0.0]

    def clocked_step(trainer: Trainer) -> StepResult:
        report = take_step(trainer)
        waits[0] += report.data_wait_seconds
        clock.step_done(waits[0])
        return report

    if os.environ.get("BENCHMARK_VARIANT") == "mkl":  # With the peers' matrix library.
        from pretrain.models import linear

        linear.onednn_is_faster = cache(lambda: False)
    Trainer.take_step = clocked_step  # type: ignore[method-assign, assignment]
    sys.exit(main(["train", f"{folder}/run.yaml", *sys.argv[2:]]))
