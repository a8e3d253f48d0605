"""What monitoring costs between evaluations, as a share of the step.

    python benchmarks/monitoring_cost.py [CONFIG] [KEY=VALUE ...] [--steps 100]

This trains CONFIG on one worker, and counts all that the loop does between two steps as monitoring.
Steps and monitoring alternate within one run, so a drift in the machine's speed touches both alike.
The figure by CPU time leaves out other processes, and so holds on a busy machine too. It counts
only the training thread. The figure by the wall clock also includes any waiting for the disk.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import tempfile
import time
from collections.abc import Sequence
from unittest.mock import patch

import numpy as np

from pretrain.callbacks.spikes import STEPS_COMPARED
from pretrain.config.loader import read_config
from pretrain.distributed.group import SingleWorker
from pretrain.training.run import train
from pretrain.training.trainer import StepReport, Trainer

# The first steps are not measured, because the spike warning has less to do in them.
WARM_UP_STEPS = STEPS_COMPARED
CASES = {
    "a line every 10 steps (default)": ["execution.log_every=10"],
    "a line in every step": ["execution.log_every=1"],
    "every 10 steps, norms by layer": ["execution={log_every: 10, log_norms_by_layer: true}"],
}


def measure(
    config: str, overrides: Sequence[str], step_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The mean CPU and wall seconds of a step, and those of the monitoring after it."""
    starts, ends, take_step = [], [], Trainer.take_step

    def timed_step(trainer: Trainer) -> StepReport:
        starts.append((time.thread_time(), time.perf_counter()))
        report = take_step(trainer)
        ends.append((time.thread_time(), time.perf_counter()))
        return report

    with tempfile.TemporaryDirectory() as folder:
        settings = [
            f"output_dir={folder}/run",
            f"train.steps={WARM_UP_STEPS + step_count + 1}",  # The last step saves and exports.
            "data.eval=null",
            "execution={threads: 1, device: cpu, eval_every: null, checkpoint_every: null}",
        ]
        with (
            patch.object(Trainer, "take_step", timed_step),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            train(read_config(config, [*settings, *overrides]), SingleWorker())
    began, ended = np.array(starts[WARM_UP_STEPS:]), np.array(ends[WARM_UP_STEPS:-1])
    return (ended - began[:-1]).mean(axis=0), (began[1:] - ended).mean(axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default="quickstart-mlm")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--steps", type=int, default=100, help="the steps to measure in each case")
    arguments = parser.parse_intermixed_args()
    print(f"{'':32}  step (CPU)  monitoring (CPU)  share by CPU time  by the wall clock")
    for name, overrides in CASES.items():
        step, monitoring = measure(
            arguments.config, [*overrides, *arguments.overrides], arguments.steps
        )
        by_cpu, by_clock = monitoring / step
        print(
            f"{name:32}  {step[0] * 1e3:7.1f} ms  {monitoring[0] * 1e3:13.3f} ms  "
            f"{by_cpu:17.2%}  {by_clock:17.2%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
