"""Shows progress: a bar on a terminal, and whole lines through a pipe."""

import math
import sys
import time
from collections.abc import Mapping
from typing import NoReturn

from tqdm import tqdm

from pretrain.callbacks.base import Callback, Run
from pretrain.monitoring.metrics import IS_AVERAGE, format_scores
from pretrain.training.trainer import StepReport

MIN_SECONDS_BETWEEN_LINES = 5.0


class Progress(Callback):
    is_on_every_worker = False

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._first_step, self._started_at, self._last_line_at = self.step, 0.0, -math.inf
        self._bar: tqdm[NoReturn] | None = None

    def before_step(self) -> None:
        if self._bar is None:  # The evaluation before this says nothing about the speed.
            self._started_at = time.monotonic()
            self._bar = tqdm(
                total=self.plan.step_count,
                initial=self.step,
                file=sys.stdout,
                disable=not sys.stdout.isatty(),
                dynamic_ncols=True,
                leave=False,
                bar_format="step {n}/{total} |{bar}| ETA {remaining}",
            )

    def after_step(self, report: StepReport) -> None:
        assert self._bar is not None
        self._bar.update()

    def on_log(self, metrics: Mapping[str, float]) -> None:
        step, step_count = self.step, self.plan.step_count
        now = time.monotonic()
        held_out, scores = format_held_out(metrics), format_scores(metrics)
        is_time = now - self._last_line_at >= MIN_SECONDS_BETWEEN_LINES
        if "loss" in metrics and (is_time or held_out or scores or step == step_count):
            self._last_line_at = now
            seconds_per_step = (now - (self._started_at or now)) / max(1, step - self._first_step)
            eta = format_duration(seconds_per_step * (step_count - step))
            self._print(f"{_format_training(metrics)}  ETA {eta}")
        if held_out:
            weights = ", averaged weights" if IS_AVERAGE in metrics else ""
            self._print(f"held out{weights}: {held_out}")
        for score in scores:
            self._print(score)

    def _print(self, text: str) -> None:
        total = str(self.plan.step_count)
        tqdm.write(f"step {self.step:>{len(total)}}/{total}  {text}", sys.stdout)
        sys.stdout.flush()

    def close(self, error: BaseException | None) -> None:
        if self._bar is not None:
            self._bar.close()


def _format_training(metrics: Mapping[str, float]) -> str:
    terms = [f"{name[5:]} {value:.4f}" for name, value in metrics.items() if name[:5] == "loss/"]
    parts = f" ({', '.join(terms)})" if len(terms) > 1 else ""
    return (
        f"loss {metrics['loss']:.4f}{parts}  norm {metrics['grad_norm']:.3g}  "
        f"lr {metrics['lr']:.2e}  {metrics['tokens_per_second']:,.0f} tokens/s"
    )


def format_held_out(metrics: Mapping[str, float]) -> str:
    """The few held-out metrics that show whether the run is learning."""
    shown = ("/loss", "accuracy", "_auc", "/f1", "/spearman")
    return "  ".join(
        f"{n[5:]} {v:.4f}"
        for n, v in metrics.items()
        if n.endswith(shown) and n.startswith("eval/")
    )


def format_duration(seconds: float) -> str:
    days, rest = divmod(round(seconds), 86400)
    return (f"{days} d " if days else "") + str(tqdm.format_interval(rest))
