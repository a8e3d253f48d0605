"""The interface of a callback, and what the loop tells its callbacks about the run."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from pretrain.checkpoint.state import first_problem
from pretrain.errors import InputError
from pretrain.training.saving import Saver
from pretrain.training.stop import StopControl
from pretrain.training.trainer import StepReport, Trainer


class Run:
    """Where a launch stands. The loop keeps it up to date, and callbacks read it."""

    def __init__(self, trainer: Trainer, stop: StopControl) -> None:
        self.trainer, self.stop, self.saver = trainer, stop, Saver(trainer)
        stored = trainer.plan.checkpoint and trainer.plan.checkpoint.state
        # The training metrics of the current step, if it is logged, and its held-out metrics.
        self.step_metrics: dict[str, float] = stored.unlogged_metrics if stored else {}
        is_current = stored and _measured_texts(stored.digests) == _measured_texts(
            trainer.plan.digests
        )
        self.held_out: dict[str, float] = stored.held_out if stored and is_current else {}
        self.callbacks: list[Callback] = []
        self.texts: dict[str, str] = {}  # An evaluation may add texts by name, for a local file.
        # A callback may set this to end the run early.
        self.is_last = trainer.step >= trainer.plan.step_count
        self.is_interrupted = False  # A stop has cut the evaluation short. A resume repeats it.
        is_unlogged = trainer.step == 0 or self.step_metrics
        self.first_unlogged_step = trainer.step if is_unlogged else trainer.step + 1

    def measure(self) -> dict[str, float]:
        """The held-out metrics of the weights that the objective has now."""
        return {name: v for each in self.callbacks for name, v in each.evaluate().items()}

    @property
    def stop_reason(self) -> str | None:
        """Why the launch ends without finishing the run, if it does. All workers agree on it."""
        return None if self.is_finished else self.stop.reason

    @property
    def is_finished(self) -> bool:
        return self.is_last and not self.is_interrupted


def _measured_texts(digests: Mapping[str, str]) -> dict[str, str]:
    return {key: v for key, v in digests.items() if key == "data.eval" or key.startswith("probes.")}


class Callback:
    """A feature that acts at some moments of the loop. They are defined here in their order.

    No callback may depend on whether another one comes before or after it at the same moment.
    """

    class State(BaseModel):
        """What must survive a resume. Give every field a default, and change `self.state`."""

    # A callback that has a state or communicates must be on every worker, since any of them may
    # have to save. One that only reports can be left to worker 0.
    is_on_every_worker = True

    def __init__(self, run: Run) -> None:
        """Check the settings here, but write nothing, because the run may still be refused."""
        self.run, self.trainer, self.plan = run, run.trainer, run.trainer.plan
        self.config, self.output_dir = self.plan.config, Path(self.plan.config.output_dir)
        self.state: Any = self.State()

    @property
    def step(self) -> int:
        """The last step that was taken."""
        return self.trainer.step

    def state_dict(self) -> dict[str, Any]:
        return dict(to_jsonable_python(self.state.model_dump(), inf_nan_mode="constants"))

    def load_state_dict(self, stored: Mapping[str, Any]) -> None:
        """At a resume, this comes before `on_start`."""
        try:
            self.state = self.State.model_validate(stored)
        except ValidationError as error:
            raise InputError(
                f"{self.run.saver.checkpoints.path(self.step)} has an invalid state of "
                f"{type(self).__name__} ({first_problem(error)}). Restore it, or move it away."
            ) from error

    def on_start(self) -> None:
        """A launch begins, and the output folder is ready."""

    def before_step(self) -> None:
        """The next step is about to be taken."""

    def after_step(self, report: StepReport) -> None:
        """A step has been taken. `.grad` still holds its clipped gradient."""

    def needs_evaluation(self) -> bool:
        """Whether this step must be evaluated, whatever `execution.eval_every` says."""
        return False

    def step_metrics(self, report: StepReport) -> dict[str, float]:
        """Metrics to add to the step's line. This is called once, and only for a logged step."""
        return {}

    def evaluate(self) -> dict[str, float]:
        """Held-out metrics. The objective has the weights that an export of this step would."""
        return {}

    def after_eval(self, held_out: Mapping[str, float]) -> None:
        """`held_out` has the metrics of all callbacks. A resume may repeat its first evaluation."""

    def on_log(self, metrics: Mapping[str, float]) -> None:
        """`metrics` is the whole line of this step."""

    def before_save(self) -> None:
        """A checkpoint is about to be written, with each callback's `state_dict`."""

    def kept_checkpoints(self, steps: list[int]) -> Collection[int]:
        """Those of the checkpoints on disk that must not be pruned. Another thread may ask."""
        return ()

    def on_end(self) -> None:
        """The run has finished and is exported, or it has stopped and is saved."""

    def close(self, error: BaseException | None) -> None:
        """This follows `on_start` however the launch ends."""
