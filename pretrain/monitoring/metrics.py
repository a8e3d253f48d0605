"""The lines of metrics.jsonl, and what the name of a metric says about it."""

import codecs
import json
import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TypeVar

from pydantic_core import from_json

from pretrain.checkpoint.migrate import with_times
from pretrain.config.probes import BASELINES, METRIC_PREFIX, OF_TEACHER
from pretrain.config.schema import Mode

log = logging.getLogger(__name__)

Row = dict[str, float]
T = TypeVar("T")
MOST_POINTS = 2000  # A curve with more points would look the same.
_STEP = re.compile(rb'"step": *(\d{1,18})')
_NUMBERS = (int, float)
IS_AVERAGE = "eval/is_average"  # It is among the held-out metrics of averaged weights.
# These metrics depend on the clock, so they differ between runs that learn the same.
TIMED_METRICS = ("tokens_per_second", "flop_utilization", "data_wait_share", "seconds")
# These are the last words of a metric's name, as in `eval/masked_accuracy`.
_HIGHER_IS_BETTER = ("accuracy", "precision", "recall", "auc", "f1", "spearman", "pearson")
_LOWER_IS_BETTER = ("loss", "perplexity", "error", "byte")


def as_json(metrics: Mapping[str, float]) -> str:
    """JSON has no NaN or infinity, so those are written as null."""
    return json.dumps({name: v if math.isfinite(v) else None for name, v in metrics.items()})


def parse_row(line: bytes) -> Row | None:
    """A null becomes NaN. A line that is cut short, or that no run wrote, gives None."""
    try:
        fields = from_json(line.removeprefix(codecs.BOM_UTF8))
    except ValueError:
        return None
    if not (isinstance(fields, dict) and isinstance(fields.get("step"), int)):
        return None
    return {
        name: math.nan if value is None else value
        for name, value in fields.items()
        if isinstance(value, _NUMBERS) or value is None
    }


def step_of(line: bytes) -> int:
    """This is much faster than parsing the line. A line without a step gives -1."""
    return int(match[1]) if (match := _STEP.search(line)) else -1


def stream_rows(path: Path) -> Iterator[Row]:
    """A run may be writing the file. Every row gets `tokens` and `seconds`."""

    def parsed() -> Iterator[Row]:
        first_unread = unread_count = 0
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if row := parse_row(line):
                    yield row
                elif line.strip() and line.endswith(b"\n"):
                    first_unread, unread_count = first_unread or number, unread_count + 1
        if unread_count:
            log.warning(
                "%s, line %d: this is not a JSON object with a whole number as its step. It is "
                "left out, like all such lines (%d in all).",
                *(path, first_unread, unread_count),
            )

    return with_times(parsed())


def sample_rows(path: Path, last_step: int) -> list[Row]:
    """Enough rows to draw the log up to `last_step`. The other lines are not even parsed."""
    with path.open("rb") as file:
        lines = (line for line in file if 0 <= step_of(line) <= last_step)
        kept = thinned(lines, kind_of=lambda line: line.count(b":"))
    return list(with_times(filter(None, map(parse_row, kept))))


def thinned(items: Iterable[T], kind_of: Callable[[T], Hashable]) -> list[T]:
    """Keep the first, the last and up to `MOST_POINTS` evenly spaced items of each kind.

    So the rare lines of evaluations are not lost among those of the training steps.
    """
    kept: dict[Hashable, list[tuple[int, T]]] = defaultdict(list)
    strides: dict[Hashable, int] = defaultdict(lambda: 1)
    counts: Counter[Hashable] = Counter()
    last = {}
    for numbered in enumerate(items):
        kind = kind_of(numbered[1])
        if counts[kind] % strides[kind] == 0:
            kept[kind].append(numbered)
            if len(kept[kind]) > MOST_POINTS:
                kept[kind], strides[kind] = kept[kind][::2], 2 * strides[kind]
        counts[kind], last[kind] = counts[kind] + 1, numbered
    by_number = dict(chain(*kept.values(), last.values()))
    return [by_number[number] for number in sorted(by_number)]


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
    names = [name for name in names if not name.endswith(OF_TEACHER)]
    chosen = [name for name in names if name == "loss"]
    for name in names:
        parent = name.rpartition("/")[0]
        is_only_term = parent in names and sum(n.startswith(f"{parent}/") for n in names) == 1
        if name.startswith(("eval/", METRIC_PREFIX)) and known_mode(name) and not is_only_term:
            chosen.append(name)
    # The most telling ones come first, for a picture that has no room for all.
    return sorted(chosen, key=lambda n: n.startswith("eval/") and n != "eval/loss")


def as_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def is_baseline(name: str) -> bool:
    return name.startswith(tuple(BASELINES.values()))


def format_baselines(metrics: Mapping[str, float], name: str) -> str:
    """Such as " (step 0: 0.7000, chance: 0.0130)". It is empty unless `name` is a probe's."""
    score = name.removeprefix(METRIC_PREFIX)
    parts = [
        f"{label}: {metrics[prefix + score]:.4f}"
        for label, prefix in BASELINES.items()
        if prefix + score in metrics
    ]
    return f" ({', '.join(parts)})" if parts else ""


def format_scores(metrics: Mapping[str, float]) -> list[str]:
    return [
        f"{name} {value:.4f}{format_baselines(metrics, name)}"
        for name, value in metrics.items()
        if name.startswith(METRIC_PREFIX)
    ]
