"""A picture of logged metrics, with one panel for each metric and one line for each run."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pretrain.files import atomic_file
from pretrain.monitoring.metrics import Row

AXES = {"steps": "step", "tokens": "tokens", "time": "seconds"}  # The logged name of each axis.
CREATOR = "horovod-pretrain curves"  # A PNG file has this in its metadata.
_COLUMN_COUNT = 3
_MOST_POINTS_MARKED = 40
_LINE_STYLES = ("-", "--", ":", "-.")  # There are ten colours, so more runs need these as well.


def draw_curves(
    runs: Mapping[str, Sequence[Row]], metrics: Sequence[str], against: str, path: Path
) -> None:
    """A single run gets no legend."""
    draw(lambda: curves_figure(runs, metrics, against), path)


def draw(make_figure: Callable[[], Any], path: Path) -> None:
    """The suffix of `path` chooses the format."""
    # Importing matplotlib takes about a second, and most commands draw nothing.
    from matplotlib import style

    # The user's own settings might need LaTeX, and a $ in a name would start a formula.
    with style.context(["default", {"text.parse_math": False}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure, file_format = make_figure(), path.suffix[1:].lower()
        with atomic_file(path) as partial:
            figure.savefig(partial, format=file_format, metadata={"Creator": CREATOR})


def curves_figure(runs: Mapping[str, Sequence[Row]], metrics: Sequence[str], against: str) -> Any:
    from matplotlib.figure import Figure

    x_name, x_unit, x_label = AXES[against], 1, against
    if against == "time":
        longest = max(rows[-1][x_name] for rows in runs.values())
        x_unit, x_label = (3600, "hours") if longest > 7200 else (1, "seconds")
    column_count = min(len(metrics), _COLUMN_COUNT)
    row_count = math.ceil(len(metrics) / column_count)
    legend_height = 0.25 * len(runs) if len(runs) > 1 else 0
    size = (4.2 * column_count, 3 * row_count + legend_height)
    figure = Figure(figsize=size, layout="constrained")
    for place, metric in enumerate(metrics, 1):
        panel = figure.add_subplot(row_count, column_count, place, xlabel=x_label)
        panel.set_title(metric, fontsize="medium")
        panel.grid(alpha=0.3)
        panel.locator_params("x", nbins=5, integer=against != "time")
        for number, rows in enumerate(runs.values()):
            points = [row for row in rows if metric in row]
            panel.plot(
                [row[x_name] / x_unit for row in points],
                [row[metric] for row in points],
                color=f"C{number % 10}",
                linestyle=_LINE_STYLES[number // 10 % len(_LINE_STYLES)],
                linewidth=1.2,
                marker="." if len(points) <= _MOST_POINTS_MARKED else "",
            )
    if len(runs) > 1:
        figure.legend(figure.axes[0].lines, list(runs), loc="outside lower left", frameon=False)
    return figure
