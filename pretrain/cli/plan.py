"""pretrain plan"""

from __future__ import annotations

import io
import json
import logging
import os
import shlex
import textwrap
import time
from argparse import Namespace
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from pretrain.checkpoint.output_folder import claim_output_folder
from pretrain.checkpoint.store import Checkpoints
from pretrain.cli.common import checking_config, config_source, hiding_warnings
from pretrain.cli.console import show
from pretrain.cli.launching import as_environment, requested_placement
from pretrain.config.loader import ConfigSource
from pretrain.config.schema import Config
from pretrain.distributed.environment import join_group, other_launcher
from pretrain.errors import STOPPED, InputError, PretrainError, SettingError, printable
from pretrain.files import is_writable, remove_abandoned_folders, write_atomically
from pretrain.launcher.child_command import run_in_child
from pretrain.launcher.launch import launch, run_module
from pretrain.launcher.placement import Placement

if TYPE_CHECKING:
    from pretrain.training.budget import Draft
    from pretrain.training.costs import Costs

log = logging.getLogger(__name__)

TIMED_SHARE, MOST_TIMED_SECONDS = 0.08, 10.0  # A trial takes steps for this part of the budget.
# Each of these would end the run or its decay at another time than the budget does.
_REPLACED_KEYS = (
    *("train.steps", "train.epochs", "train.tokens", "train.early_stopping"),
    *("schedule.total_steps", "execution.time_limit_minutes"),
)


def run_plan(arguments: Namespace) -> int:
    if arguments.trial:
        return _time_as_worker(arguments)
    if launcher := other_launcher():
        raise InputError(f"plan starts workers itself. Start it without {launcher}, and add -np N.")
    source, changes = _with_open_length(config_source(arguments))
    out = arguments.out.expanduser().absolute()
    with checking_config(source) as config:
        _check_plannable(config, out)
        measure = partial(_run_trial, arguments, requested_placement(arguments))

        from pretrain.training.budget import Budget

        with hiding_warnings():  # The run itself gives those that apply to its final length.
            draft, notes = Budget(arguments.hours, arguments.np or 1).fit(source, measure)
    _write(out, draft, [*notes, *changes], arguments)
    return 0


def _with_open_length(source: ConfigSource) -> tuple[ConfigSource, list[str]]:
    """Remove whatever would keep the run from ending decayed at the budget, and say so."""
    config = source.validate()
    keys = [key for key in _REPLACED_KEYS if config.value_of(key)]
    overrides = [f"{key}=null" for key in keys]
    notes = [f"The budget replaces the config's {key}." for key in keys]
    if config.schedule.name == "constant":
        overrides.append("schedule.name=wsd")
        notes.append("The schedule is wsd in place of constant, so that the run ends decayed.")
    return source.with_overrides(overrides), notes


def _check_plannable(config: Config, out: Path) -> None:
    if os.path.lexists(out):
        raise InputError(f"--out: {out} exists. Name a new file, or delete that one.")
    if not is_writable(out.parent):
        raise InputError(f"--out: cannot write a file into {out.parent}. Name another folder.")
    if out.resolve() == Path(config.output_dir, "config.yaml").resolve():
        raise InputError(f"--out: the run writes its own {out}. Choose another name.")
    for number, phase in enumerate(config.phases):
        if phase.start_tokens or (phase.start_step or 1) > 1:
            raise SettingError(
                f"phases.{number}.{'start_step' if phase.start_step else 'start_tokens'}",
                "this start cannot move with the run's length. Give it as a share of the run, "
                f"such as phases.{number}.start_ratio=0.8.",
            )
    with claim_output_folder(config.output_dir):
        if Checkpoints(config.output_dir).steps():
            raise SettingError(
                "output_dir",
                f"{config.output_dir} has a run, which the planned one would try to resume. "
                "Choose another folder.",
            )


def _run_trial(arguments: Namespace, placement: Placement | None, source: ConfigSource) -> Costs:
    """Each trial has new workers, so that it also times their start and their exit."""
    from pretrain.training.costs import Costs

    words = ["plan", "CONFIG", f"--hours={arguments.hours}", f"--out={arguments.out}", "--trial"]
    environment, output, started = as_environment(source), io.StringIO(), time.perf_counter()
    command = [*run_module("pretrain"), *words, "launched"]
    try:
        if placement is None:
            run_in_child([*words, "alone"], environment, output)
        elif launch(placement, command, output, environment=environment) == STOPPED:
            raise KeyboardInterrupt
    finally:  # A worker that is killed leaves its folder behind.
        remove_abandoned_folders(Path(source.validate().output_dir).parent)
    for line in output.getvalue().splitlines():
        if line.startswith('{"once"'):
            costs = Costs(**json.loads(line))
            return replace(costs, once=costs.once + time.perf_counter() - started)
    raise PretrainError("the workers stopped before they had timed the run. Their error is above.")


def _time_as_worker(arguments: Namespace) -> int:
    with checking_config(config_source(arguments)) as config, hiding_warnings():
        group = join_group()

        from pretrain.training.costs import measure_costs

        seconds = min(TIMED_SHARE * 3600 * arguments.hours, MOST_TIMED_SECONDS)
        costs = measure_costs(config, group, seconds, has_launcher=arguments.trial == "launched")
    if group.rank == 0:
        print(json.dumps(asdict(costs)), flush=True)
    group.gather_values("reported", None)  # A worker that exits ends the whole group.
    return 0


def _write(out: Path, draft: Draft, notes: list[str], arguments: Namespace) -> None:
    """The file has every key that was set or derived, so it needs no recipe and no rules."""
    warnings = draft.warnings()
    paragraphs = [*notes, *(f"Warning: {warning}" for warning in warnings)]
    lines = (line for text in paragraphs for line in textwrap.wrap(printable(text), 98))
    values = draft.plan.inputs.config.model_dump(mode="json", exclude_unset=True)
    values.pop("scaling_rules", None)
    keys = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
    write_atomically(out, "".join(f"# {line}\n" for line in lines) + keys)
    show("\n" + "\n".join(notes))
    for warning in warnings:
        log.warning(warning)
    workers = f" -np {arguments.np}" if arguments.np else ""
    show(f"Wrote {out}. Next: pretrain train {shlex.quote(str(arguments.out))}{workers}")
