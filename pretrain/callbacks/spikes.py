"""Warns of a spike in the loss or the gradient norm, and says what to type.

A value is a spike if it is far above the median of the recent steps, both in proportion to that
median and compared with their noise. Every worker has the same values, and so the same state.
"""

import logging
import math
import shlex
import statistics
from collections.abc import Sequence
from itertools import pairwise

from pydantic import BaseModel, FiniteFloat

from pretrain.callbacks.base import Callback
from pretrain.checkpoint.output_folder import resolved_config_file
from pretrain.training.trainer import StepReport

log = logging.getLogger(__name__)

STEPS_COMPARED = 50
MIN_STEPS_COMPARED = 10
# A loss must pass the median by both this share of it and this amount.
MIN_LOSS_RISE_SHARE = 0.1
MIN_LOSS_RISE = 0.25
MIN_GRAD_NORM_FACTOR = 3
STEPS_BETWEEN_SPIKES = 5  # High steps that are at most this far apart are one spike.
SPIKES_REMEMBERED = 100


class SpikeWarning(Callback):
    class State(BaseModel):
        losses: list[FiniteFloat] = []  # The recent values that a step is compared with.
        log_grad_norms: list[FiniteFloat] = []
        last_high_step: int | None = None
        first_steps: list[int] = []  # The steps in which the latest spikes began.

    def on_start(self) -> None:
        # In each of these steps, the config changes what loss or norm is usual.
        self._fresh_starts = self.plan.timeline.task_changes()

    def after_step(self, report: StepReport) -> None:
        if (threshold := self.config.execution.spike_threshold) is None:
            return
        if self.step in self._fresh_starts:
            self.state = self.State(first_steps=self.state.first_steps)
        history, step = self.state, self.step
        if findings := self._compare(report, threshold):
            if (
                history.last_high_step is None
                or step - history.last_high_step > STEPS_BETWEEN_SPIKES
            ):
                log.warning("spike at step %d: %s.\n%s", step, findings, self._advice(step))
                history.first_steps = [*history.first_steps, step][-SPIKES_REMEMBERED:]
            history.last_high_step = step

    def kept_checkpoints(self, steps: list[int]) -> list[int]:
        """The latest that a warning has named, so that its command still works the next morning."""
        named = {_checkpoint_before(spike, steps) for spike in self.state.first_steps}
        return sorted(filter(None, named), reverse=True)[
            : self.config.execution.keep_spike_checkpoints
        ]

    def _compare(self, report: StepReport, threshold: float) -> str:
        """Add the step to the history, and say what is high in it, which is usually nothing."""
        history = self.state
        if not report.is_finite:
            return f"the loss is {report.loss:.3g}, the gradient norm {report.grad_norm:.3g}"
        if report.grad_norm == 0:  # The step had nothing to predict.
            return ""
        loss, log_norm, findings = report.loss, math.log(report.grad_norm), []
        if len(history.losses) >= MIN_STEPS_COMPARED:
            # A high value is remembered as the limit that it passed, so it hides no later spike.
            usual = statistics.median(history.losses)
            rise = max(MIN_LOSS_RISE, MIN_LOSS_RISE_SHARE * abs(usual))
            if loss > usual + rise and loss > (limit := usual + threshold * _noise(history.losses)):
                findings.append(f"the loss is {loss:.3g}, and was about {usual:.3g}")
                loss = max(limit, usual + rise)
            norms = history.log_grad_norms
            usual, rise = statistics.median(norms), math.log(MIN_GRAD_NORM_FACTOR)
            if log_norm > usual + rise and log_norm > (limit := usual + threshold * _noise(norms)):
                findings.append(
                    f"the gradient norm is {report.grad_norm:.3g}, "
                    f"and was about {math.exp(usual):.3g}"
                )
                log_norm = max(limit, usual + rise)
        history.losses = [*history.losses, loss][-STEPS_COMPARED:]
        history.log_grad_norms = [*history.log_grad_norms, log_norm][-STEPS_COMPARED:]
        return "; ".join(findings)

    def _advice(self, step: int) -> str:
        # The resolved config has the run's overrides, and is not affected by edits of the original.
        config = shlex.quote(str(resolved_config_file(self.output_dir)))
        inspect = f"  To see that step's examples:\n    pretrain inspect {config} --step {step}\n"
        self.run.saver.wait()  # A write in the background may add a checkpoint, and delete another.
        if (checkpoint := _checkpoint_before(step, self.run.saver.checkpoints.steps())) is None:
            return inspect + "  No checkpoint comes before it, so there is none to go back to."
        return (
            f"{inspect}  If the loss does not recover, stop the run and go back:\n"
            f"    pretrain rewind {config} --step {checkpoint}"
        )


def _checkpoint_before(spike: int, steps: list[int]) -> int | None:
    """A spike may come from the update before it, so that step is chosen only as a last resort."""
    earlier = [step for step in steps if step < spike]
    return max((step for step in earlier if step < spike - 1), default=max(earlier, default=None))


def _noise(values: Sequence[float]) -> float:
    """The standard deviation, estimated from successive differences so that a trend adds little."""
    return math.hypot(*(b - a for a, b in pairwise(values))) / math.sqrt(2 * (len(values) - 1))
