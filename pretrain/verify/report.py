"""The results of `verify` for one worker count, as data and as a table."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

COMPARISONS = {
    "reference": "dropout off, against the reference",
    "one_worker": "as configured, against 1 worker",
}
_LABELS = {
    "gradient": "pre-clip gradient",
    "update": "clipped update",
    "lr": "learning rate",
    "average": "averaged weights",
}


@dataclass(frozen=True)
class Check:
    quantity: str
    step: int
    error: float | None  # None if it is not finite.
    tolerance: float
    detail: str | None = None
    worst_tensor: str | None = None

    @property
    def passed(self) -> bool:
        return self.error is not None and self.error <= self.tolerance

    @property
    def severity(self) -> float:
        if self.error is None or not self.tolerance:
            return 0.0 if self.passed else math.inf
        return self.error / self.tolerance

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"passed": self.passed}


def summarize(checks: Iterable[Check], replicas_identical: bool) -> dict[str, Any]:
    """For each quantity, the step that came nearest to its tolerance or went furthest past it."""
    worst: dict[str, Check] = {}
    for check in checks:
        worst[check.quantity] = max(
            worst.get(check.quantity, check), check, key=lambda c: c.severity
        )
    return {
        "passed": replicas_identical and all(check.passed for check in worst.values()),
        "replicas_identical": replicas_identical,
        "checks": [check.as_json() for check in worst.values()],
    }


def join_summaries(summaries: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One summary for the steps of all stages."""
    stored = (check for summary in summaries for check in summary["checks"])
    checks = (Check(**{k: v for k, v in check.items() if k != "passed"}) for check in stored)
    return summarize(checks, all(summary["replicas_identical"] for summary in summaries)) | {
        "rounding": max(summary["rounding"] for summary in summaries),
        "has_gradient": any(summary["has_gradient"] for summary in summaries),
        "unequal_buffers": sorted({name for s in summaries for name in s["unequal_buffers"]}),
    }


def render_table(result: dict[str, Any]) -> str:
    comparisons = [result[name] for name in COMPARISONS]
    rows = [
        ("", list(COMPARISONS.values())),
        ("", [f"{'error':<10}{'tolerance':<11}"] * len(comparisons)),
    ]
    columns = [{_label(check): check for check in _checks(result, name)} for name in COMPARISONS]
    for label in columns[0] | columns[1]:
        rows.append(
            (label, [_cell(column[label]) if label in column else "" for column in columns])
        )
    verdicts = ["yes" if c["replicas_identical"] else "NO" for c in comparisons]
    rows.append(("replicas identical", verdicts))
    lines = [f"  {label:<20}{''.join(f'{c:<38}' for c in cells)}".rstrip() for label, cells in rows]
    workers = f"{result['workers']} worker{'s' * (result['workers'] != 1)}"
    title = f"{workers}: {'ok' if result['passed'] else 'MISMATCH'}"
    notes = [f"  {note}" for note in [*_mismatches(result), *result["notes"]]]
    return "\n".join([title, *lines, *notes])


def _checks(result: dict[str, Any], comparison: str) -> list[dict[str, Any]]:
    has_schedule = comparison == "reference" and "schedule" in result
    return [*result[comparison]["checks"], *([result["schedule"]] if has_schedule else [])]


def _label(check: dict[str, Any]) -> str:
    return str(_LABELS.get(check["quantity"], check["quantity"]))


def _cell(check: dict[str, Any]) -> str:
    error = "nan" if check["error"] is None else _number(check["error"])
    return f"{error:<10}{_number(check['tolerance']):<11}{'ok' if check['passed'] else 'FAIL'}"


def _number(value: float) -> str:
    return f"{value:.1e}" if value else "0"


def _mismatches(result: dict[str, Any]) -> Iterator[str]:
    for name, title in COMPARISONS.items():
        for check in _checks(result, name):
            if not check["passed"]:
                against = title.partition(", ")[2]
                yield f"{_label(check)} {against}, step {check['step']}: {check['detail']}."
    buffers = {b for name in COMPARISONS for b in result[name].get("unequal_buffers", ())}
    if buffers:
        yield (
            f"The workers differ in the buffers {', '.join(sorted(buffers))}, so the exported "
            "model depends on the worker count."
        )


def render_verdict(results: Sequence[dict[str, Any]]) -> str:
    def counts(passed: bool) -> str:
        return " and ".join(str(r["workers"]) for r in results if r["passed"] == passed)

    if counts(passed=False):
        return f"FAILED on {counts(passed=False)} workers. See docs/update.md for what to do."
    return f"Verified: {counts(passed=True)} workers take the single-device step."
