"""A sweep's results as JSON, as a table and as a picture, with the noise between its seeds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, groupby
from pathlib import Path
from statistics import fmean, variance
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from scipy.stats import t as student

from pretrain.finetune.entries import Entry
from pretrain.monitoring.curves import draw
from pretrain.monitoring.metrics import as_table


class Estimate(NamedTuple):
    mean: float
    margin: float  # Half of the 95% interval. It is NaN if there is only one seed.

    @classmethod
    def of(cls, values: Sequence[float], minus: Sequence[float] = ()) -> "Estimate":
        """Student's interval of a mean, or Welch's interval of the difference between two."""
        mean = fmean(values) - fmean(minus or [0])
        if len(values) < 2 or not math.isfinite(mean):
            return cls(mean, math.nan)
        errors = [variance(each) / len(each) for each in (values, minus) if each]
        if not sum(errors):
            return cls(mean, 0.0)
        freedom = (len(values) - 1) * sum(errors) ** 2 / sum(error**2 for error in errors)
        return cls(mean, float(student.ppf(0.975, freedom)) * math.sqrt(sum(errors)))

    @property
    def interval(self) -> list[float]:
        return [self.mean - self.margin, self.mean + self.margin]

    @property
    def exceeds_noise(self) -> bool | None:
        return None if math.isnan(self.margin) else abs(self.mean) > self.margin

    def __format__(self, sign: str) -> str:
        return f"{self.mean:{sign}.4f}" + f" ± {self.margin:.4f}" * math.isfinite(self.margin)


_VERDICTS = {True: "exceeds the noise", False: "within the noise", None: "the noise is unknown"}


class Result(NamedTuple):
    entry: Entry
    rate: float
    dev_by_rate: Mapping[float, float]
    tests: Sequence[Mapping[str, float]]  # The test scores of each seed, at that rate.
    kept_seed: int | None  # No model is kept if a trial has diverged at every rate.

    def values(self, metric: str = "") -> list[float]:
        return [scores[metric or self.entry.metric] for scores in self.tests]

    @property
    def is_at_edge(self) -> bool:
        return self.rate in (min(self.dev_by_rate), max(self.dev_by_rate))


def _by_task(results: Sequence[Result]) -> dict[str, list[Result]]:
    return {name: list(each) for name, each in groupby(results, lambda r: r.entry.task_name)}


def _differences(results: Sequence[Result]) -> Iterator[tuple[str, Estimate]]:
    for one, other in combinations(results, 2):
        name = f"{one.entry.model.name} minus {other.entry.model.name}"
        yield name, Estimate.of(one.values(), other.values())


def as_documents(results: Sequence[Result]) -> list[dict[str, Any]]:
    """One for each model."""
    documents: dict[str, dict[str, Any]] = {}
    for task, of_task in _by_task(results).items():
        for result in of_task:
            entry, fields = result.entry, dict[str, Any]()
            for metric in entry.inputs.objective_class.score_names:
                estimate = Estimate.of(values := result.values(metric))
                fields |= {metric: estimate.mean, f"{metric}_interval": estimate.interval}
                fields[f"{metric}_by_seed"] = values
            gaps = {
                other.entry.model.name: Estimate.of(result.values(), other.values())
                for other in of_task
                if other is not result
            }
            fields |= {
                "baseline": entry.probe.baseline[entry.metric],
                "rate": result.rate,
                "rate_is_at_edge": result.is_at_edge,
                "dev_by_rate": {f"{rate:g}": score for rate, score in result.dev_by_rate.items()},
                "differences": {
                    name: {"mean": g.mean, "interval": g.interval, "exceeds_noise": g.exceeds_noise}
                    for name, g in gaps.items()
                },
                "folder": None if result.kept_seed is None else str(entry.folder),
                "folder_seed": result.kept_seed,
            }
            document = documents.setdefault(entry.model.name, {"model": entry.model.name})
            document |= {f"finetune/{task}/{name}": value for name, value in fields.items()}
    return list(documents.values())


def as_text(results: Sequence[Result]) -> str:
    rows, lines = [["task", "model", "test score, 95% interval", "rate"]], []
    for task, of_task in _by_task(results).items():
        probe, metric = of_task[0].entry.probe, of_task[0].entry.metric
        for result in of_task:
            name, rates = result.entry.model.name, result.dev_by_rate
            estimate = Estimate.of(result.values())
            rows.append([f"{task} ({metric})", name, f"{estimate}", f"{result.rate:g}"])
            if result.is_at_edge:
                side = "highest" if result.rate == max(rates) else "lowest"
                lines.append(
                    f"{task}: the best rate of {name} is at the edge of the sweep, as the "
                    f"{side if len(rates) > 1 else 'only'} one tried. Add more to finetune.rates."
                )
        rows.append(["", f"no network: {probe.baseline_name}", f"{probe.baseline[metric]:.4f}", ""])
        lines += [
            f"{task}: {name} is {gap:+}: {_VERDICTS[gap.exceeds_noise]}."
            for name, gap in _differences(of_task)
        ]
    return "\n".join(["", as_table(rows), "", *lines])


def draw_scores(results: Sequence[Result], path: Path) -> None:
    draw(lambda: scores_figure(results), path)


def scores_figure(results: Sequence[Result]) -> Figure:
    """Each task has a panel of means, and under it one of the differences between the models."""
    panels: list[tuple[str, float, list[tuple[str, Estimate]]]] = []
    for task, of_task in _by_task(results).items():
        probe, metric = of_task[0].entry.probe, of_task[0].entry.metric
        means = [(result.entry.model.name, Estimate.of(result.values())) for result in of_task]
        title = f"{task}: {metric} with its 95% interval (dashed: {probe.baseline_name})"
        panels.append((title, probe.baseline[metric], means))
        if gaps := list(_differences(of_task)):
            named = [(f"{name}\n({_VERDICTS[gap.exceeds_noise]})", gap) for name, gap in gaps]
            panels.append((f"{task}: differences in {metric}", 0, named))
    heights = [0.8 + 0.4 * len(estimates) for *_, estimates in panels]
    longest = max(len(name.partition("\n")[0]) for *_, rows in panels for name, _ in rows)
    figure = Figure(figsize=(6 + 0.08 * longest, sum(heights)), layout="constrained")
    axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (title, reference, rows) in zip(axes, panels, strict=True):
        names, estimates = zip(*rows, strict=True)
        centres, margins = zip(*estimates, strict=True)
        panel.errorbar(centres, range(len(rows)), xerr=margins, fmt="o", capsize=4)
        panel.axvline(reference, color="grey", linestyle="--")
        panel.set(yticks=range(len(rows)), yticklabels=names, ylim=(len(rows) - 0.5, -0.5))
        panel.set_title(title, fontsize="medium")
    return figure
