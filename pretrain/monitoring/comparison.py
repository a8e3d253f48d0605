"""What differs between the configs of runs, and how their metrics ended. They may be going on."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from pretrain.checkpoint.migrate import upgrade_config
from pretrain.checkpoint.output_folder import METRICS_FILE, resolved_config_file
from pretrain.checkpoint.store import Checkpoints
from pretrain.config.keys import flatten
from pretrain.errors import InputError, did_you_mean
from pretrain.monitoring.metrics import (
    Row,
    headline_metrics,
    known_mode,
    metric_names,
    stream_rows,
    thinned,
)

# If the runs differ in one of these settings, their held-out losses measure different things.
_LOSS_SETTINGS = ("objective.name", "objective.eval_mask_prob", "data.max_length")


@dataclass(frozen=True)
class StoredRun:
    settings: dict[str, Any]  # By their dotted keys.
    digests: dict[str, str]  # Of the tokenizer and the texts. Only a checkpoint has them.
    rows: list[Row]  # Enough for the curves. They include the last row of each metric.
    best_rows: dict[str, Row]  # For each metric that is known to be better when lower or higher.


def read_run(folder: Path) -> StoredRun:
    if not (folder / METRICS_FILE).is_file():
        raise InputError(_why_no_run(folder))
    newest = Checkpoints(folder).newest_readable()
    config = _resolved_config(folder) or (newest and newest.state.config)
    if not config:
        raise InputError(
            f"{folder} has neither a readable config.yaml nor a checkpoint. Restore one of them, "
            "or leave this folder out."
        )
    with suppress(LookupError, TypeError, AttributeError):  # The file may have been edited.
        config = upgrade_config(config)
    if isinstance(config.get("phases"), list):
        config["phases"] = dict(enumerate(config["phases"]))
    settings = {"output_dir": None} | flatten(config)
    rows, best_rows = _read_log(folder / METRICS_FILE, settings)
    if not rows:
        raise InputError(
            f"{folder / METRICS_FILE} has no line of metrics. If the run has just started, wait "
            "for its first step. Otherwise restore that file, or leave this folder out."
        )
    return StoredRun(settings, newest.state.digests if newest else {}, rows, best_rows)


def _read_log(path: Path, settings: Mapping[str, Any]) -> tuple[list[Row], dict[str, Row]]:
    chosen_modes = {settings.get("execution.keep_best"): settings.get("execution.keep_best_mode")}
    best_rows: dict[str, Row] = {}

    @cache
    def signs(names: tuple[str, ...]) -> list[tuple[str, int]]:
        modes = {name: chosen_modes.get(name) or known_mode(name) for name in names}
        return [(name, 1 if mode == "max" else -1) for name, mode in modes.items() if mode]

    def noting_the_best() -> Iterator[Row]:
        for row in stream_rows(path):
            for name, sign in signs(tuple(row)):
                best = sign * best_rows[name][name] if name in best_rows else -math.inf
                if best < sign * row[name] < math.inf:
                    best_rows[name] = row
            yield row

    return thinned(noting_the_best(), kind_of=tuple), best_rows


def _why_no_run(folder: Path) -> str:
    problem = f"{folder} has no {METRICS_FILE}" if folder.is_dir() else f"{folder} is not a folder"
    above = [path for path in folder.parents[:2] if (path / METRICS_FILE).is_file()]
    if nearby := above or sorted(log.parent for log in folder.glob(f"*/{METRICS_FILE}")):
        return f"{problem}. Name the output_dir of each run, such as {nearby[0]}."
    return f"{problem}. Name the output_dir of each run."


def _resolved_config(folder: Path) -> dict[str, Any] | None:
    for path in (resolved_config_file(folder), folder / "config.yaml"):
        with suppress(OSError, ValueError, yaml.YAMLError):
            if isinstance(config := yaml.safe_load(path.read_bytes()), dict):
                return config
    return None


def differing_settings(runs: Mapping[str, StoredRun]) -> dict[str, dict[str, Any]]:
    """For each key that differs, its value in each run. A run that lacks the key has None."""
    keys = dict.fromkeys(key for run in runs.values() for key in run.settings)
    del keys["output_dir"]
    values = {key: {name: run.settings.get(key) for name, run in runs.items()} for key in keys}
    return {key: by_run for key, by_run in values.items() if _differ(list(by_run.values()))}


def differing_contents(runs: Mapping[str, StoredRun]) -> list[str]:
    """The inputs whose tokens differ. A file may have changed under the same name."""
    keys = dict.fromkeys(key for run in runs.values() for key in run.digests)
    return [k for k in keys if _differ([r.digests[k] for r in runs.values() if k in r.digests])]


def _differ(values: Sequence[object]) -> bool:
    return any(value != values[0] for value in values)


def cautions(settings: Mapping[str, object], contents: Sequence[str]) -> Iterator[str]:
    """The arguments say which settings and which contents differ."""
    if "data.train" in contents and "tokenizer" not in contents:
        yield "The runs were trained on different tokens."
    causes = [key for key in ("tokenizer", "data.eval") if key in contents]
    if causes := causes + [key for key in _LOSS_SETTINGS if key in settings]:
        yield (
            f"The runs differ in {' and '.join(causes)}, so their held-out metrics do not measure "
            "the same thing. A probe can compare such runs"
            + (", and on the same text so can eval/loss_per_byte." * ("tokenizer" in causes) or ".")
        )
    for key in contents:
        if key.startswith("probes."):
            yield f"The runs differ in {key}, so its scores do not measure the same thing."


def choose_metrics(runs: Mapping[str, StoredRun], patterns: Sequence[str]) -> list[str]:
    names = metric_names([row for run in runs.values() for row in run.rows])
    chosen = [] if patterns else headline_metrics(names)
    for pattern in patterns:
        if not (matches := [n for n in names if n == pattern or fnmatchcase(n, pattern)]):
            raise InputError(
                f"--metric: no run has logged '{pattern}'.{did_you_mean(pattern, names)} They have "
                f"{', '.join(names)}."
            )
        chosen += matches
    if not chosen:
        raise InputError("no run has logged a loss. Name the metrics to compare with --metric.")
    return list(dict.fromkeys(chosen))


def summarize(run: StoredRun, metric: str) -> dict[str, float | None] | None:
    """`final` is None if it was not finite. There is no `best` if no direction is better."""
    if not (rows := [row for row in run.rows if metric in row]):
        return None
    final = rows[-1][metric]
    summary = {"final": final if math.isfinite(final) else None, "final_step": rows[-1]["step"]}
    if best := run.best_rows.get(metric):
        summary |= {"best": best[metric], "best_step": best["step"]}
    return summary
