"""Warns of a run that is diverging, and ends one that has diverged."""

import logging
import math
from collections.abc import Mapping

from pydantic import BaseModel

from pretrain.callbacks.base import Callback
from pretrain.errors import DivergedError
from pretrain.training.trainer import StepReport

log = logging.getLogger(__name__)

MAX_SKIPPED_IN_A_ROW = 5
# A held-out loss is alarming if it passes its lowest value by both this factor and this amount.
ALARMING_FACTOR = 1.5
ALARMING_RISE = 1.0
_REMEDY = (
    "Earlier checkpoints are kept. Try execution.precision=fp32, or go back with pretrain rewind "
    "and add a phase with a lower optimizer.lr or with skip_batches."
)


class Divergence(Callback):
    class State(BaseModel):
        lowest: dict[str, tuple[float, int]] = {}  # Of each held-out loss, with its step.
        measured_on: str | None = None  # A digest of the held-out text.
        at_step_0: float | None = None  # The held-out loss of the model that the run began with.

    _skipped_in_a_row = 0  # A resume counts from zero, so that it can try another precision.

    def after_step(self, report: StepReport) -> None:
        self._skipped_in_a_row = count = 0 if report.is_finite else self._skipped_in_a_row + 1
        if not count:
            return
        terms = [f"loss/{t}" for t, loss in report.term_losses.items() if not math.isfinite(loss)]
        cause = f"step {self.step}: {' and '.join(terms) or 'the gradient'} is not finite"
        if count >= MAX_SKIPPED_IN_A_ROW:
            raise DivergedError(f"{cause}, for {count} steps in a row. {_REMEDY}")
        log.warning("%s, so the step is skipped.", cause)

    def after_eval(self, held_out: Mapping[str, float]) -> None:
        digest, changed_at = (
            self.plan.digests.get("data.eval"),
            self.config.held_out_changed_at(self.step),
        )
        is_outdated = any(step < changed_at for _, step in self.state.lowest.values())
        if is_outdated or digest != self.state.measured_on:
            self.state = self.State(measured_on=digest)
        if self.step == 0:
            self.state.at_step_0 = held_out.get("eval/loss")
        risen = []
        for name in (name for name in held_out if name.endswith("/loss")):
            loss = held_out[name]
            lowest, step = self.state.lowest.setdefault(name, (loss, self.step))
            if loss < lowest or math.isnan(lowest):
                self.state.lowest[name] = loss, self.step
            elif not loss <= max(ALARMING_FACTOR * lowest, lowest + ALARMING_RISE):
                risen.append(f"{name} has risen from {lowest:.3g} at step {step} to {loss:.3g}")
        if risen:
            log.warning(
                "step %d: %s. The run may be diverging or overfitting. Consider a lower "
                "optimizer.lr, a longer warm-up, or an earlier checkpoint.",
                *(self.step, ", and ".join(risen)),
            )

    def on_end(self) -> None:
        first, last = self.state.at_step_0, self.run.held_out.get("eval/loss")
        if self.run.is_finished and first is not None and last is not None and last > 1.001 * first:
            log.warning(
                "The run has ended worse than it began: eval/loss was %.4f at step 0, and is %.4f "
                "now. Try a lower optimizer.lr, a longer warm-up or more text.",
                *(first, last),
            )

    def before_save(self) -> None:
        """One skipped step may be a bad batch. Two, or the held-out loss, show bad weights."""
        is_finite = self._skipped_in_a_row < 2 and math.isfinite(
            self.run.held_out.get("eval/loss", 0)
        )
        if self.run.is_finished and not is_finite:
            raise DivergedError(f"the run has diverged by its last step, {self.step}. {_REMEDY}")
