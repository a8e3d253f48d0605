"""Times the parts of a run on its real workers: steps, an evaluation, a checkpoint and the end.

The steps are a sample from the whole run, so ramps and phases count as they will in the run.
"""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from pretrain.callbacks.base import Run
from pretrain.callbacks.registry import build_callbacks
from pretrain.config.schema import Config
from pretrain.distributed.group import Group
from pretrain.files import scratch_folder
from pretrain.signals import StopRequest
from pretrain.training.evaluation import evaluate
from pretrain.training.hardware import explaining_out_of_memory
from pretrain.training.loop import Loop
from pretrain.training.micro_batch_size import spare_bytes
from pretrain.training.plan import plan_run
from pretrain.training.saving import state_of
from pretrain.training.stop import StopControl
from pretrain.training.trainer import Trainer

SAMPLES_OF_A_RAMP = 3
LONGEST_WHOLE_STEP = 10.0  # A step of more seconds is estimated from a few of its micro-batches.
# The rest of the held-out text is timed apart, and a tracker must not get a record of a trial.
_IN_A_TRIAL = {"data.eval_max_examples": 2, "execution.trackers": [], "execution.profile": False}


@dataclass(frozen=True)
class Costs:
    """What a trial has found. The first five fields are in seconds."""

    once: float  # The start, the last checkpoint and the export.
    warm_up: float  # How much longer the first steps take, mostly to compile.
    per_token: float
    per_evaluation: float
    per_checkpoint: float
    parameters: int
    spare_bytes: float  # The memory that a worker has left for a larger model.
    hardware: str


class _Part(NamedTuple):
    """A step in which each worker has computed only its first few micro-batches."""

    seconds: float
    tokens: int


def measure_costs(config: Config, group: Group, seconds: float, has_launcher: bool) -> Costs:
    """Take steps for about `seconds`, and end the run in a folder that is then removed.

    The caller must add the time that this process took from start to exit to `once`, which so far
    only corrects that time.
    """
    with scratch_folder(Path(config.output_dir)) as folder:
        plan = plan_run(config.with_values(_IN_A_TRIAL))
        # A run's launcher makes the same imports and checks before it starts the workers.
        checking = has_launcher * (time.time() - psutil.Process().create_time())
        plan = replace(plan, config=plan.config.with_values({"output_dir": str(folder)}))
        stop = StopControl(plan.config, group, StopRequest(), started_at=math.inf)
        with (
            explaining_out_of_memory(plan.config.execution),
            closing(Trainer(plan, group, stop.stop_flags)) as trainer,
        ):
            costs = _measure(Run(trainer, stop), seconds, config.data.eval_max_examples)
    return replace(costs, once=costs.once + checking)


def _measure(run: Run, seconds: float, eval_max_examples: int | None) -> Costs:
    trainer, plan, hardware = run.trainer, run.trainer.plan, run.trainer.hardware
    timed, loop = partial(_timed, trainer.group), Loop(run, build_callbacks(run), None)
    started, spans = time.perf_counter(), plan.timeline.spans()
    warm_up = training = held_out = 0.0
    seconds /= len(spans)
    for stage, steps in spans:
        middle = steps[len(steps) // 2]
        first, again = (_time_part(trainer, middle, micro_batches=1) for _ in range(2))
        warm_up += max(0.0, first.seconds - again.seconds)
        per_row = _seconds_per_row(trainer, steps, again, seconds)
        training += stage.rows_until(steps.stop) * per_row
        # Evaluating is about three times as fast as training, so this takes a sixth of `seconds`.
        evaluation = _held_out_seconds(trainer, math.ceil(seconds / 2 / per_row), eval_max_examples)
        held_out += evaluation * len(steps) / plan.step_count
    copying = timed(lambda: run.saver.save(state_of(trainer), True, False, None))
    writing = timed(run.saver.wait)  # It runs in the background, which only a CPU's steps feel.
    last_step = _time_steps(trainer, [plan.step_count], micro_batches=1)
    measuring = time.perf_counter() - started

    trainer.step = plan.step_count - 1
    loop.train()
    probes = timed(run.measure)  # The loop's evaluation has paid for the imports.
    return Costs(
        once=-(measuring + last_step + 2 * probes),
        warm_up=warm_up,
        per_token=training / float(plan.timeline.amount_after(plan.step_count, "tokens")),
        per_evaluation=held_out + probes,
        per_checkpoint=copying + writing * (hardware.device.type == "cpu"),
        parameters=sum(p.numel() for p in trainer.objective.parameters()),
        spare_bytes=min(trainer.group.gather_values("spare memory", spare_bytes(trainer))),
        hardware=f"{hardware.device.type}, {hardware.precision}" + ", compiled" * hardware.compiles,
    )


def _seconds_since(started: float, group: Group) -> float:
    """Every worker gets the slowest one's time, so all of them decide alike what to do next."""
    return float(max(group.gather_values("seconds", time.perf_counter() - started)))


def _timed(group: Group, work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return _seconds_since(started, group)


def _time_steps(trainer: Trainer, steps: Sequence[int], micro_batches: int | None = None) -> float:
    """The mean time of a step. With `micro_batches`, each worker computes only that many."""
    trainer.batches.most_micro_batches, started = micro_batches, time.perf_counter()
    for step in steps:
        trainer.step = step - 1
        report = trainer.begin_step()
        trainer.apply_update(learning_rate=0.0)  # Without its warm-up, the model might diverge.
        if micro_batches:  # The other micro-batches were built too, which must not count.
            started += report.data_wait_seconds
    if trainer.hardware.device.type == "cuda":
        torch.cuda.synchronize()
    return _seconds_since(started, trainer.group) / len(steps)


def _time_part(trainer: Trainer, step: int, micro_batches: int) -> _Part:
    trainer.token_count = 0
    return _Part(_time_steps(trainer, [step], micro_batches), trainer.token_count)


def _seconds_per_row(trainer: Trainer, steps: range, one: _Part, seconds: float) -> float:
    """`one` is the middle one of the `steps`, with one micro-batch on each worker."""
    plan = trainer.plan
    middle = plan.step(steps[len(steps) // 2])
    rounds = math.ceil(middle.micro_batch_count / trainer.group.size)
    if rounds > 3 and one.seconds * rounds > LONGEST_WHOLE_STEP:
        three = _time_part(trainer, middle.number, micro_batches=3)
        per_token = (three.seconds - one.seconds) / (three.tokens - one.tokens)
        rest = middle.batch_size * float(middle.stage.data.mean_length) - three.tokens
        return (three.seconds + max(0.0, per_token * rest)) / middle.batch_size
    is_constant = plan.step(steps[0]).settings == plan.step(steps[-1]).settings
    count, total, rows = 1 if is_constant else SAMPLES_OF_A_RAMP, 0.0, 0.0
    for part in range(count):
        center = int((part + 0.5) / count * len(steps))
        # The first step also builds the kernels for its shapes, so it only sizes the sample.
        half = int(seconds / count / _time_steps(trainer, [steps[center]]) / 2)
        sample = steps[max(0, center - half) : center + half + 1]
        total += _time_steps(trainer, sample)
        rows += statistics.mean(plan.step(number).batch_size for number in sample)
    return total / rows


def _held_out_seconds(trainer: Trainer, sample_size: int, limit: int | None) -> float:
    """The time for `limit` examples of each held-out set, from at most `sample_size` of each."""
    if (examples := trainer.plan.held_out_at(trainer.step)) is None:
        return 0.0
    sizes = map(len, examples.values() if isinstance(examples, Mapping) else [examples])
    wanted = [min(size, limit or size) for size in sizes]
    sample_size = min(sample_size, max(wanted))
    config = trainer.plan.step(trainer.step).stage.config
    config = config.with_values({"data.eval_max_examples": sample_size})
    work = partial(evaluate, config, trainer.objective, examples, trainer.hardware, trainer.group)
    seconds = min(_timed(trainer.group, work) for _ in range(2))
    return seconds * sum(wanted) / sum(min(size, sample_size) for size in wanted)
