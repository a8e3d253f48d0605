"""Compares the recipe `encoder` with a tuned AdamW baseline that gets three times the tokens.

    python -m benchmarks.time_to_quality novels.txt held-out.txt --tasks DATA --time --plot out.png

At each size, the baseline's learning rate is tuned with the first seed, and both are then trained
with every seed. Every run is complete, with its learning rate fully decayed. The times are those of
further runs, one at a time, so --device and --jobs do not affect them.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from benchmarks.scored_runs import ROW_LENGTH, Run, Score, argument_parser, run_of
from pretrain.config import scaling

BASELINE = str(Path(__file__).with_name("time_to_quality_baseline.yaml"))
TOKENS_PER_PARAMETER = 1.5  # The baseline's.
LONGER_SHARES = (0.4, 0.5, 0.7, 1.0)  # Of those tokens, for a recipe that a third is too few for.
RATE_FACTOR = 1.5
MOST_RATES = 12
MOST_PARAMETERS = 1.05  # The recipe's parameters, as a multiple of the baseline's.


class Size(NamedTuple):
    parameters: int
    seed_count: int
    baseline_rows: int
    first_rate: float
    timed_share: float  # A whole baseline of 12M takes about two hours on one core.


SIZES = {
    "1M": Size(1_000_000, 3, 16, 3e-3, 1.0),
    "2M": Size(2_000_000, 1, 16, 2.5e-3, 1.0),
    "4M": Size(4_000_000, 3, 16, 2e-3, 0.2),
    "12M": Size(12_000_000, 1, 32, 1.5e-3, 0.05),
}


@dataclass
class Row:
    size: str
    name: str
    tokens: int
    runs: list[Run]  # One for each seed.
    losses: list[float] = field(default_factory=list)
    seconds: float | None = None
    scores: dict[str, list[float]] = field(default_factory=dict)


def _rate(first_rate: float, power: int) -> float:
    return float(f"{first_rate * RATE_FACTOR**power:.2g}")


def tune_rate(loss_at: Callable[[float], float], first_rate: float) -> dict[float, float]:
    """The loss at each rate that was tried. The best rate has a worse one on each side of it."""
    rate = partial(_rate, first_rate)
    losses: dict[int, float] = {}
    best = 0
    while untried := [power for power in (best, best + 1, best - 1) if power not in losses]:
        if len(losses) == MOST_RATES:
            raise SystemExit(
                f"The loss still falls at a rate of {rate(best)}. Start the tuning there."
            )
        loss = loss_at(rate(untried[0]))
        losses[untried[0]] = math.inf if math.isnan(loss) else loss
        best = min(sorted(losses), key=losses.__getitem__)  # If all diverge, go lower.
    return {rate(power): losses[power] for power in sorted(losses)}


def check_comparable(baseline: Score, recipe: Score) -> None:
    if recipe.masks_sha256 != baseline.masks_sha256:
        raise SystemExit("The recipe was scored on other masks. Give it the baseline's tokenizer.")
    if recipe.parameters > MOST_PARAMETERS * baseline.parameters:
        raise SystemExit(
            f"The recipe has {recipe.parameters:,} parameters, and the baseline only "
            f"{baseline.parameters:,}. Make the recipe's model smaller."
        )


def compare_at(name: str, arguments: argparse.Namespace, pool: ThreadPoolExecutor) -> list[Row]:
    size = SIZES[name]
    tokens, seeds = round(TOKENS_PER_PARAMETER * size.parameters), range(size.seed_count)

    def baseline(seed: int, rate: float, length: str = f"train.tokens={tokens}") -> Run:
        vocabulary = f"tokenizer.train.vocab_size={scaling.vocabulary_size(size.parameters)}"
        settings = [f"train.batch_size={size.baseline_rows}", f"optimizer.lr={rate}", vocabulary]
        return run_of(
            arguments, BASELINE, [f"model.size={name}", length, *settings, f"seed={seed}"]
        )

    def recipe(share: float, seeds: range) -> Row:
        settings = [f"model.size={name}", f"train.tokens={round(share * tokens)}"]
        runs = [run_of(arguments, "encoder", [*settings, f"seed={seed}"]) for seed in seeds]
        return Row(name, "`encoder`", round(share * tokens), runs)

    third = recipe(1 / 3, seeds)
    first = [baseline(0, _rate(size.first_rate, power)) for power in (0, 1, -1)]
    list(pool.map(Run.score, [*first, *third.runs]))
    losses = tune_rate(lambda rate: baseline(0, rate).score().loss, size.first_rate)
    tried = ", ".join(f"{loss:.3f} at {rate:g}" for rate, loss in losses.items())
    print(f"The baseline's loss at {name}, by learning rate: {tried}.", flush=True)
    best = min(losses, key=losses.__getitem__)
    rows = [
        Row(name, "untrained", 0, [baseline(0, 0, "train.steps=1")]),
        Row(name, "AdamW", tokens, [baseline(seed, best) for seed in seeds]),
        third,
    ]
    list(pool.map(Run.score, [run for row in rows for run in row.runs]))
    for row in rows:
        row.losses = [run.score().loss for run in row.runs]
        check_comparable(rows[1].runs[0].score(), row.runs[0].score())
    for share in LONGER_SHARES:
        if mean(rows[-1].losses) > mean(rows[1].losses):
            rows.append(longer := recipe(share, seeds[:1]))
            longer.losses = [longer.runs[0].score().loss]
    if arguments.tasks:
        tasks = arguments.tasks.resolve()
        found = [pool.map(lambda run: run.downstream(tasks), row.runs) for row in rows[:3]]
        for row, scores in zip(rows, map(list, found), strict=False):
            row.scores = {task: [each[task] for each in scores] for task in scores[0]}
    for row in rows[1:3] if arguments.time else ():
        rows_of_recipe = scaling.batch_size(row.tokens, ROW_LENGTH)
        shorter = [f"train.tokens={round(size.timed_share * row.tokens)}"]
        shorter += [f"train.batch_size={rows_of_recipe}"] * (row is third)
        row.seconds = row.runs[0].seconds(size.timed_share, *shorter)
    return rows


def print_table(rows: Sequence[Row]) -> None:
    tasks = list(rows[0].scores)
    columns = ["size", "run", "tokens", "seconds", "held-out loss", *tasks]
    print(f"\n| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|")
    for row in rows:
        cells = [row.size, row.name, f"{row.tokens / 1e6:g}M" * bool(row.tokens)]
        cells.append(f"{row.seconds:,.0f}" if row.seconds else "")
        for values in (row.losses, *(row.scores.get(task, []) for task in tasks)):
            half_range = f" ± {(max(values) - min(values)) / 2:.3f}" if len(values) > 1 else ""
            cells.append(f"{mean(values):.3f}{half_range}" if values else "")
        print(f"| {' | '.join(cells)} |")


def verdict(baseline: Row, recipes: Sequence[Row]) -> str:
    """Only a length that was really trained counts. Nothing is interpolated."""
    reached = [row for row in recipes if mean(row.losses) <= mean(baseline.losses)]
    if not reached:
        return f"At {baseline.size}, the recipe does not reach the baseline's loss."
    row = min(reached, key=lambda row: row.tokens)
    time = (
        f", in {row.seconds / baseline.seconds:.0%} of the time"
        if row.seconds and baseline.seconds
        else ""
    )
    share = row.tokens / baseline.tokens
    return (
        f"At {row.size}, the recipe reaches the baseline's loss on {share:.0%} of the tokens{time}."
    )


def plot(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, field_name, label in zip(
        panels, ("tokens", "seconds"), ("tokens", "seconds on one core"), strict=True
    ):
        for number, size in enumerate(dict.fromkeys(row.size for row in rows)):
            for name, marker in (("AdamW", "x"), ("`encoder`", "o")):
                shown = [r for r in rows if (r.size, r.name) == (size, name)]
                points = sorted((x, mean(r.losses)) for r in shown if (x := getattr(r, field_name)))
                title = f"{size}, {name.strip('`')}"
                axes.plot(*zip(*points, strict=True), f"C{number}{marker}-", label=title)
                if points and name == "AdamW":
                    axes.axhline(points[0][1], color=f"C{number}", linestyle=":", linewidth=1)
        axes.set(xscale="log", xlabel=label)
    panels[0].set_ylabel("held-out loss")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=110)


def main(words: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    add = parser.add_argument
    add("--sizes", nargs="+", choices=SIZES, default=["1M", "4M", "12M"])
    add("--tasks", type=Path, help="the folder of the downstream tasks")
    add("--time", action="store_true", help="also time a run of each kind on one core")
    add("--plot", type=Path, help="the file for a plot of the loss by tokens and by time")
    arguments = parser.parse_args(words)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        by_size = [compare_at(name, arguments, pool) for name in arguments.sizes]
    rows = [row for each in by_size for row in each]
    print_table(rows)
    print("", *(verdict(each[1], each[2:]) for each in by_size), sep="\n")
    if arguments.plot:
        plot(rows, arguments.plot)


if __name__ == "__main__":
    main()
