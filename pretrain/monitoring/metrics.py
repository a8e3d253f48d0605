"""The lines of metrics.jsonl, and what the name of a metric says about it."""

import codecs
import json
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from pretrain.checkpoint.migrate import add_missing_times
from pretrain.config.probes import CHANCE_PREFIX, METRIC_PREFIX, STEP_0_PREFIX
from pretrain.config.schema import Mode

log = logging.getLogger(__name__)

Row = dict[str, float]
IS_AVERAGE = "eval/is_average"  # It is among the held-out metrics of averaged weights.
# These metrics depend on the clock, so they differ between runs that learn the same.
TIMED_METRICS = ("tokens_per_second", "flop_utilization", "data_wait_share", "seconds")
# These are the last words of a metric's name, as in `eval/masked_accuracy`.
_HIGHER_IS_BETTER = ("accuracy", "precision", "recall", "auc", "f1")
_LOWER_IS_BETTER = ("loss", "perplexity", "error")
_BASELINES = {"step 0": STEP_0_PREFIX, "chance": CHANCE_PREFIX}


def as_json(metrics: Mapping[str, float]) -> str:
    """JSON has no NaN or infinity, so those are written as null."""
    return json.dumps({name: v if math.isfinite(v) else None for name, v in metrics.items()})


def parse_row(line: bytes) -> Row | None:
    """A null becomes NaN. A line that is cut short, or that no run wrote, gives None."""
    try:
        fields = json.loads(line.removeprefix(codecs.BOM_UTF8))
    except (ValueError, RecursionError):
        return None
    if not (isinstance(fields, dict) and isinstance(fields.get("step"), int)):
        return None
    return {
        name: math.nan if value is None else value
        for name, value in fields.items()
        if isinstance(value, int | float | None)
    }


def read_rows(path: Path, last_step: float = math.inf) -> list[Row]:
    """A run may be writing the file. Every row gets `tokens` and `seconds`."""
    rows, unread = [], []
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True), 1):
        if (row := parse_row(line)) and row["step"] <= last_step:
            rows.append(row)
        elif not row and line.strip() and line.endswith((b"\n", b"\r")):
            unread.append(number)
    if unread:
        log.warning(
            "%s, line %d: this is not a JSON object with a whole number as its step. It is left "
            "out, like all such lines (%d in all).",
            *(path, unread[0], len(unread)),
        )
    add_missing_times(rows)
    return rows


def metric_names(rows: Sequence[Row]) -> list[str]:
    """In the order in which they first appear."""
    return list(dict.fromkeys(name for row in rows for name in row))


def known_mode(metric: str) -> Mode | None:
    *_, parent, name = ["", *metric.split("/")]
    last_word = name.rpartition("_")[2]
    if metric.startswith(METRIC_PREFIX) or last_word in _HIGHER_IS_BETTER:
        return "max"
    return "min" if parent == "loss" or last_word in _LOWER_IS_BETTER else None


def headline_metrics(names: Iterable[str]) -> list[str]:
    """The training loss, and the held-out metrics and probe scores that can be better or worse."""
    names = list(names)
    chosen = [name for name in names if name == "loss"]
    for name in names:
        parent = name.rpartition("/")[0]
        is_only_term = parent in names and sum(n.startswith(f"{parent}/") for n in names) == 1
        if name.startswith(("eval/", METRIC_PREFIX)) and known_mode(name) and not is_only_term:
            chosen.append(name)
    # The most telling ones come first, for a picture that has no room for all.
    return sorted(chosen, key=lambda n: n.startswith("eval/") and n != "eval/loss")


def is_baseline(name: str) -> bool:
    return name.startswith(tuple(_BASELINES.values()))


def format_baselines(metrics: Mapping[str, float], name: str) -> str:
    """Such as " (step 0: 0.7000, chance: 0.0130)". It is empty unless `name` is a probe's."""
    score = name.removeprefix(METRIC_PREFIX)
    parts = [
        f"{label}: {metrics[prefix + score]:.4f}"
        for label, prefix in _BASELINES.items()
        if prefix + score in metrics
    ]
    return f" ({', '.join(parts)})" if parts else ""


def format_scores(metrics: Mapping[str, float]) -> list[str]:
    return [
        f"{name} {value:.4f}{format_baselines(metrics, name)}"
        for name, value in metrics.items()
        if name.startswith(METRIC_PREFIX)
    ]
