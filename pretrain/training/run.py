"""A whole run on one worker, from claiming the output folder to writing the export."""

import gc
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from pretrain.callbacks.base import Run
from pretrain.callbacks.registry import build_callbacks
from pretrain.checkpoint.output_folder import claim_output_folder, prepare_output_folder
from pretrain.checkpoint.resume import inherit
from pretrain.checkpoint.transfer import agree_on_checkpoint
from pretrain.config.loader import ConfigSource
from pretrain.distributed import watchdog
from pretrain.distributed.group import Group, WorkerLostError
from pretrain.distributed.reports import tell_launcher
from pretrain.errors import StoppedError
from pretrain.signals import StopRequest, recording_stop_signals
from pretrain.training import elastic
from pretrain.training.hardware import explaining_out_of_memory
from pretrain.training.loop import Loop
from pretrain.training.plan import plan_run
from pretrain.training.replicas import check_replicas
from pretrain.training.stop import HOSTS_CHANGED, StopControl
from pretrain.training.trainer import Trainer

EXTRA_SECONDS_FOR_STARTING = 120  # This is added to the time limit for hangs.


@dataclass
class _Launch:
    """What stays the same while the workers of an elastic run regroup."""

    started_at: float
    accepts_changed_data: bool
    request: StopRequest = field(default_factory=StopRequest)
    failures: elastic.FailureHistory = field(default_factory=elastic.FailureHistory)


def train(
    source: ConfigSource,
    group: Group,
    started_at: float | None = None,
    accepts_changed_data: bool = False,
) -> Trainer:
    """Train, or resume, to the end. Every worker of `group` calls this with the same config.

    Raises `StoppedError` if it stopped early and saved. The time limit counts from `started_at`.
    """
    launch, join_count = _Launch(started_at or time.time(), accepts_changed_data), 0
    while True:
        try:
            if group.is_elastic:
                launch.failures.check_after_joining(group)
                source = elastic.source_of_longest_member(source, join_count, group)
                join_count += 1
            return _train_with_these_workers(source, group, launch)
        except (elastic.HostsChangedError, WorkerLostError) as error:
            if not group.is_elastic:
                raise
            launch.failures.note(error)
        gc.collect()  # This frees the old trainer before a new one is built.
        group.rejoin()


def _train_with_these_workers(source: ConfigSource, group: Group, launch: _Launch) -> Trainer:
    config = source.validate()
    with ExitStack() as stack:
        claim = stack.enter_context(ExitStack())
        if group.rank == 0:
            claim.enter_context(claim_output_folder(config.output_dir))
        if group.is_elastic:
            elastic.check_shared_folder(config, group)
        # Only worker 0 is sure to have seen this checkpoint when it read the config.
        checkpoint = agree_on_checkpoint(config.output_dir, group)
        source = inherit(source, checkpoint)
        config = source.validate()
        config.require_length()
        plan = plan_run(config, checkpoint, launch.accepts_changed_data)
        stack.enter_context(explaining_out_of_memory(plan.config.execution))
        group.gather_values("data ready", None)  # Preparing data is the only part without a limit.
        stop = StopControl(config, group, launch.request, launch.started_at)
        timeout = config.execution.hang_timeout_seconds
        watchdog.set_activity("building the model")
        with watchdog.watching(group.rank, timeout and timeout + EXTRA_SECONDS_FOR_STARTING):
            trainer = stack.enter_context(closing(Trainer(plan, group, stop.stop_flags)))
            check_replicas(trainer)
        stack.enter_context(recording_stop_signals(launch.request))
        run, first_step = Run(trainer, stop), trainer.step
        loop = Loop(run, build_callbacks(run), source.settings.recipe)
        try:
            with watchdog.watching(group.rank, timeout):
                if group.rank == 0:
                    prepare_output_folder(plan.config, trainer.step, run.first_unlogged_step)
                loop.train()
                if group.rank == 0 and run.stop_reason != HOSTS_CHANGED:
                    stop.stop_file.unlink(missing_ok=True)
                # A worker that exits ends the whole group, so all of them wait for worker 0.
                group.gather_values("finished", None)
        except WorkerLostError:
            claim.close()
            if group.is_elastic:
                elastic.rescue(trainer, loop.state())
            raise
        finally:
            if trainer.step > first_step:
                launch.failures.count = 0
    if run.stop_reason == HOSTS_CHANGED:
        raise elastic.HostsChangedError
    if run.stop_reason:
        raise StoppedError(f"stopped after step {trainer.step}.")
    tell_launcher(is_done=True)
    return trainer
