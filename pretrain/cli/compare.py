"""pretrain compare"""

import json
import os
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from pretrain.cli.console import show
from pretrain.errors import InputError, printable
from pretrain.files import check_writable
from pretrain.monitoring import comparison
from pretrain.monitoring.comparison import StoredRun, read_run
from pretrain.monitoring.curves import CREATOR, draw_curves

DEFAULT_PLOT = Path("compare.png")
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_NARROWEST_COLUMN = 24
_WIDTH_WITHOUT_TERMINAL = 240
_Rows = dict[str, list[str]]  # For each label in the first column, a cell for each run.


def run_compare(arguments: Namespace) -> int:
    plot = None if arguments.no_plot else _checked_plot_file(arguments.plot)
    runs = {name: read_run(folder) for name, folder in _named(arguments.folders).items()}
    metrics = comparison.choose_metrics(runs, arguments.metric)
    settings, contents = comparison.differing_settings(runs), comparison.differing_contents(runs)
    report: dict[str, Any] = {
        "differences": settings,
        "cautions": list(comparison.cautions(settings, contents)),
        "runs": {name: _results(stored, metrics) for name, stored in runs.items()},
    }
    if arguments.json:
        print(json.dumps(report, indent=1, default=str))
    else:
        _print_report(report, metrics)
    if plot:
        draw_curves(
            {n: stored.rows for n, stored in runs.items()}, metrics, arguments.against, plot
        )
        if not arguments.json:
            show(f"The curves against {arguments.against} are in {plot}")
    return 0


def _checked_plot_file(given: Path | None) -> Path:
    path = Path(os.path.expanduser(given or DEFAULT_PLOT))
    if path.suffix.lower() not in _PLOT_SUFFIXES or path.is_dir():
        raise InputError(f"--plot: cannot draw into {path}. Name a .png, .svg or .pdf file.")
    if not given and path.exists() and CREATOR.encode() not in path.read_bytes():
        raise InputError(
            f"{path} exists, and this command did not draw it. Name a file with --plot, or add "
            "--no-plot."
        )
    check_writable(path.absolute().parent, "--plot")
    return path


def _named(folders: Sequence[Path]) -> dict[str, Path]:
    """A run is named by its path, without the leading folders that all runs share."""
    by_path = {Path(os.path.abspath(folder.expanduser())): folder for folder in folders}
    shared = os.path.commonpath([path.parent for path in by_path])
    return {printable(str(p.relative_to(shared))): f.expanduser() for p, f in by_path.items()}


def _results(stored: StoredRun, metrics: Sequence[str]) -> dict[str, Any]:
    last = stored.rows[-1]
    summaries = {metric: comparison.summarize(stored, metric) for metric in metrics}
    return {
        "steps": last["step"],
        "tokens": last["tokens"],
        "seconds": last["seconds"],
        "metrics": {metric: summary for metric, summary in summaries.items() if summary},
    }


def _print_report(report: Mapping[str, Any], metrics: Sequence[str]) -> None:
    names, results = list(report["runs"]), list(report["runs"].values())
    if differences := report["differences"]:
        settings = {
            key: list(map(_setting, by_run.values())) for key, by_run in differences.items()
        }
        _print_table("config", names, settings)
    elif len(names) > 1:
        show("The configs are the same.\n")
    rows = {
        "steps": [f"{result['steps']:,}" for result in results],
        "tokens": [f"{result['tokens']:,.0f}" for result in results],
        "time": [_duration(result["seconds"]) for result in results],
    }
    for metric in metrics:
        rows |= dict(_metric_rows(metric, results))
    _print_table("result", names, rows)
    for caution in report["cautions"]:
        show(caution)


def _metric_rows(metric: str, results: Sequence[Any]) -> Iterator[tuple[str, list[str]]]:
    summaries = [result["metrics"].get(metric, {}) for result in results]
    for kind in ("final", "best"):
        cells = []
        for result, summary in zip(results, summaries, strict=True):
            cell, step = "-", summary.get(f"{kind}_step")
            if step is not None:
                is_last = kind == "final" and step == result["steps"]
                cell = _number(summary[kind]) + ("" if is_last else f" at step {step:,}")
            cells.append(cell)
        if set(cells) != {"-"}:
            yield f"{metric}, {kind}", cells


def _print_table(title: str, names: Sequence[str], rows: _Rows) -> None:
    """Runs that do not fit side by side go into further tables. No value is ever cut off."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _WIDTH_WITHOUT_TERMINAL
    console = Console(width=width, markup=False, emoji=False, highlight=False)
    count = max(1, (width - max(map(len, rows))) // _NARROWEST_COLUMN)
    for start in range(0, len(names), count):
        columns = (Column(name, overflow="fold") for name in [title, *names[start : start + count]])
        table = Table(*columns, box=None, pad_edge=False)
        for label, cells in rows.items():
            table.add_row(*map(printable, [label, *cells[start : start + count]]))
        console.print(table)
        console.print()


def _setting(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, list) and len(value) == 1:
        return _setting(value[0])
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _number(value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.5g}"


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} h" if seconds > 7200 else f"{seconds:,.1f} s"
