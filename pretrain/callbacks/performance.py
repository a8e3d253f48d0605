"""Measures how fast a run is, and says where its time goes."""

import logging
import time
from typing import Annotated

from pydantic import BaseModel, Field
from torch.profiler import ProfilerAction, profile

from pretrain.callbacks.base import Callback, Run
from pretrain.files import atomic_file
from pretrain.training.hardware import GpuTiming, idle_warning, peak_flops
from pretrain.training.trainer import StepReport

log = logging.getLogger(__name__)

TRACED_STEPS = 3
WARM_UP_STEPS = 5  # These steps allocate memory and compile.
WATCHED_STEPS = 20


class Throughput(Callback):
    class State(BaseModel):
        # The training time so far, over all launches, without their start-up.
        seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        peak = peak_flops(self.config.execution, self.trainer.hardware)
        self._peak_flops = peak and peak * self.trainer.group.size
        self._reports: list[StepReport] = []  # Of the steps since the last one that was logged.
        self._last_logged_at: float | None = None
        self._last_step_at: float | None = None

    def after_step(self, report: StepReport) -> None:
        since, self._last_step_at = self._last_step_at or report.started_at, time.perf_counter()
        self.state.seconds += self._last_step_at - since
        self._reports.append(report)

    def step_metrics(self, report: StepReport) -> dict[str, float]:
        reports, now = self._reports, time.perf_counter()
        seconds = now - (self._last_logged_at or reports[0].started_at)
        self._reports, self._last_logged_at = [], now
        speed = {
            "tokens_per_second": sum(report.token_count for report in reports) / seconds,
            "data_wait_share": sum(report.data_wait_seconds for report in reports) / seconds,
        }
        if self._peak_flops:
            speed["flop_utilization"] = sum(r.flops for r in reports) / seconds / self._peak_flops
        return speed | {"seconds": self.state.seconds}


class IdleGpuWarning(Callback):
    """Warns, once in each launch, if the GPU is being kept waiting."""

    is_on_every_worker = False

    def on_start(self) -> None:
        self._timings: list[GpuTiming] = []

    def after_step(self, report: StepReport) -> None:
        if report.gpu_timing and len(self._timings) < WARM_UP_STEPS + WATCHED_STEPS:
            self._timings.append(report.gpu_timing)
            watched = self._timings[WARM_UP_STEPS:]
            if len(watched) == WATCHED_STEPS and (
                text := idle_warning(watched, self.config.execution)
            ):
                log.warning(text)


class Profiler(Callback):
    """Traces a few early steps with torch's profiler."""

    is_on_every_worker = False
    _profile: profile | None = None

    def before_step(self) -> None:
        if self._profile:
            self._profile.step()
        elif self.config.execution.profile:
            warm_up = min(2, self.plan.step_count - self.step - 1)
            actions = [ProfilerAction.WARMUP] * warm_up + [ProfilerAction.RECORD] * (
                TRACED_STEPS - 1
            )
            actions.append(ProfilerAction.RECORD_AND_SAVE)
            self._profile = profile(
                schedule=lambda step: actions[step] if step < len(actions) else ProfilerAction.NONE,
                on_trace_ready=self._write,
                record_shapes=True,
            )
            self._profile.start()

    def close(self, error: BaseException | None) -> None:
        if self._profile:
            self._profile.stop()

    def _write(self, finished: profile) -> None:
        with atomic_file(path := self.output_dir / "trace.json") as partial:
            finished.export_chrome_trace(str(partial))
        log.info("Wrote %s. Open it with Perfetto or chrome://tracing.", path)
