"""The commands as Python functions, which are public in `pretrain.api`."""

import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

from pretrain.checkpoint.output_folder import BEST_FOLDER, EXPORT_FOLDER, METRICS_FILE
from pretrain.checkpoint.state import read_state
from pretrain.checkpoint.store import Checkpoints
from pretrain.cli.common import resumed_source
from pretrain.cli.evaluate import read_request
from pretrain.cli.finetune import sweep_source
from pretrain.cli.launching import as_environment
from pretrain.config.loader import ConfigSource, config_from_mapping, read_config
from pretrain.config.schema import Config
from pretrain.config.yaml_reader import as_yaml_text
from pretrain.distributed.environment import other_launcher
from pretrain.errors import InputError
from pretrain.export.best import read_record
from pretrain.launcher.child_command import run_in_child
from pretrain.monitoring.metrics import stream_rows

Name = str | os.PathLike[str]  # A path, or else a name on the hub or of a shipped config.
ConfigArgument = Name | Mapping[str, Any]
Overrides = Iterable[str] | Mapping[str, Any]


@dataclass(frozen=True)
class TrainResult:
    """A finished run."""

    output_dir: Path
    export_dir: Path
    best_dir: Path | None  # It is None if the run keeps no best model.
    step: int  # The last step, which early stopping may have brought forward.
    metrics: dict[str, float]  # Those of the last step, by their names in metrics.jsonl.
    history: list[dict[str, float]] = field(repr=False)  # The lines of metrics.jsonl.


def train(
    config: ConfigArgument, overrides: Overrides = (), workers: int | None = None
) -> TrainResult:
    """Train or resume a run to its end, in other processes, and print its progress.

    `config` is a YAML file, the name of a shipped config, or a mapping with a file's keys.
    `overrides` is like `["optimizer.lr=1e-4"]` or `{"optimizer.lr": 1e-4}`. `workers` is the number
    of Horovod workers on this host. Without it, one process trains alone.

    Raises `InputError`, `DivergedError`, `StoppedError`, or their base class `PretrainError`.
    """
    flags = _worker_flags(workers)
    source = resumed_source(_read(config, _as_texts(overrides)))
    checked = source.validate()
    output_dir = Path(checked.output_dir).absolute()
    # The child takes the config from its environment, as a worker does, and reads no file.
    run_in_child(["train", "CONFIG", *flags], as_environment(source))
    return _result(checked, output_dir)


def plan(
    config: ConfigArgument,
    overrides: Overrides = (),
    workers: int | None = None,
    *,
    hours: float,
    out: Name,
) -> Path:
    """Write the new file `out`, whose run takes about `hours` on these workers, and return it."""
    source, path = _read(config, _as_texts(overrides)), Path(out).expanduser().absolute()
    flags = [f"--hours={hours}", f"--out={path}", *_worker_flags(workers)]
    run_in_child(["plan", "CONFIG", *flags], as_environment(source))
    return path


def finetune(
    config: ConfigArgument,
    overrides: Overrides = (),
    workers: int | None = None,
    models: Name | Sequence[Name] = (),
) -> list[dict[str, Any]]:
    """Run or continue `pretrain finetune`, and return what it prints for each model."""
    names = [os.fspath(n) for n in ([models] if isinstance(models, str | os.PathLike) else models)]
    source = sweep_source(_read(config, _as_texts(overrides)), names)
    return _printed("finetune", source, workers, [f"--model={name}" for name in names])


def evaluate(
    config: ConfigArgument,
    overrides: Overrides = (),
    workers: int | None = None,
    model: Name | None = None,
) -> dict[str, Any]:
    """The held-out metrics of the run's newest checkpoint, or of `model`."""
    return _measure("evaluate", config, overrides, workers, model)


def probe(
    config: ConfigArgument,
    overrides: Overrides = (),
    workers: int | None = None,
    model: Name | None = None,
) -> dict[str, Any]:
    """The probes' scores and baselines for the run's newest checkpoint, or for `model`."""
    return _measure("probe", config, overrides, workers, model)


def export(checkpoint: Name, folder: Name, average_last: int | None = None) -> Path:
    """Write a checkpoint, a run's newest one or its best model into a new `folder`."""
    flags = [] if average_last is None else [f"--average-last={average_last}"]
    paths = [Path(name).expanduser().absolute() for name in (checkpoint, folder)]
    run_in_child(["export", *map(str, paths), *flags], {})
    return paths[1]


def _measure(
    command: str, config: ConfigArgument, overrides: Overrides, workers: object, model: Name | None
) -> dict[str, Any]:
    given = os.fspath(config) if isinstance(config, str | os.PathLike) else _read(config, [])
    words = [*_as_texts(overrides), *([] if model is None else [os.fspath(model)])]
    source, is_named = read_request(command, given, words)
    return _printed(command, source, workers, [str(source.validate().model.init_from)] * is_named)[
        0
    ]


def _printed(
    command: str, source: ConfigSource, workers: object, words: Sequence[str]
) -> list[dict[str, Any]]:
    arguments, output = [command, "CONFIG", *words, *_worker_flags(workers)], io.StringIO()
    run_in_child(arguments, as_environment(source), output)
    # A custom objective may print other lines.
    return [json.loads(line) for line in output.getvalue().split("\n") if line.startswith('{"')]


def _worker_flags(workers: object) -> list[str]:
    if launcher := other_launcher():
        raise InputError(
            f"{launcher} has started this process as a worker, and this function starts workers "
            f"itself. Start it without {launcher} and pass workers=N, or run the command."
        )
    if workers is None:
        return []
    if isinstance(workers, bool) or not isinstance(workers, Integral) or int(workers) < 1:
        raise InputError(f"workers: expected None or a whole number from 1 up, got {workers!r}.")
    return ["-np", str(workers)]


def _as_texts(overrides: Overrides | None) -> list[str]:
    if isinstance(overrides, Mapping):
        return [f"{k}={as_yaml_text(value, f'override {k!r}')}" for k, value in overrides.items()]
    if overrides is None:
        return []
    is_list = isinstance(overrides, Iterable) and not isinstance(overrides, str)
    texts: list[Any] = list(overrides) if is_list else [overrides]
    for text in texts:
        if not isinstance(text, str):
            raise InputError(
                f"overrides: {text!r} is not an override. Give a list such as "
                "['train.steps=100'], or a mapping such as {'train.steps': 100}."
            )
    return texts


def _read(config: object, overrides: list[str]) -> ConfigSource:
    if isinstance(config, Mapping):
        return config_from_mapping(config, overrides)
    if isinstance(config, str | os.PathLike):
        return read_config(config, overrides)
    raise InputError(
        f"config: expected a path, the name of a shipped config or a mapping, got {config!r}."
    )


def _result(config: Config, output_dir: Path) -> TrainResult:
    checkpoints, best = Checkpoints(output_dir), output_dir / BEST_FOLDER
    state = read_state(checkpoints.path(checkpoints.steps()[-1]))
    history = list(stream_rows(output_dir / METRICS_FILE))
    metrics = next((dict(row) for row in reversed(history) if row["step"] == state.step), {})
    metrics |= state.held_out  # A run that was shortened has these only in its state.
    best_dir = best if config.execution.keep_best and read_record(best) else None
    return TrainResult(
        output_dir, output_dir / EXPORT_FOLDER, best_dir, state.step, metrics, history
    )
