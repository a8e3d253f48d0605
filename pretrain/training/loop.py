"""The training loop: step, evaluate, log, save, stop. Callbacks act at named moments of it."""

from collections.abc import Mapping
from contextlib import ExitStack

from pretrain.callbacks.base import Callback, Run
from pretrain.checkpoint.state import State
from pretrain.checkpoint.store import is_due
from pretrain.distributed.watchdog import set_activity
from pretrain.monitoring.metrics import IS_AVERAGE
from pretrain.training.saving import state_of
from pretrain.training.stop import EvaluationStoppedError
from pretrain.training.trainer import StepReport


class Loop:
    def __init__(self, run: Run, callbacks: Mapping[str, Callback], recipe: str | None) -> None:
        self._recipe = recipe
        self._run, self._trainer, self._named = run, run.trainer, callbacks
        self._callbacks = run.callbacks = list(callbacks.values())
        self._has_evaluated = False
        if checkpoint := run.trainer.plan.checkpoint:
            for name, callback in callbacks.items():
                callback.load_state_dict(checkpoint.state.callbacks.get(name, {}))

    def train(self) -> None:
        """Take steps until the last one, or until there is a reason to stop."""
        run = self._run
        with ExitStack() as stack:
            for callback in self._callbacks:
                stack.push(lambda _, error, __, close=callback.close: close(error))
                callback.on_start()
            stack.callback(run.saver.close)
            # The step that a launch starts from may still need its evaluation and its log line.
            self._evaluate()
            self._log()
            self._save(report=None)
            run.stop.has_progressed = True
            while not (run.is_last or run.stop_reason):
                report = self._take_step()
                self._evaluate()
                self._log()
                self._save(report)
            if run.is_finished and self._trainer.group.rank == 0:
                run.saver.export()
            for callback in self._callbacks:
                callback.on_end()

    def state(self, is_logged: bool = False) -> State:
        """Unless the step is known to be in the log, a resume logs it again."""
        return state_of(
            self._trainer,
            recipe=self._recipe,
            held_out=self._run.held_out,
            unlogged_metrics={} if is_logged else self._run.step_metrics,
            callbacks={n: state for n, each in self._named.items() if (state := each.state_dict())},
        )

    def _take_step(self) -> StepReport:
        run, trainer = self._run, self._trainer
        set_activity(f"in step {trainer.step + 1}")
        for callback in self._callbacks:
            callback.before_step()
        report = trainer.take_step()
        run.step_metrics, run.held_out, run.texts = {}, {}, {}
        run.is_last = trainer.step >= trainer.plan.step_count
        for callback in self._callbacks:
            callback.after_step(report)
        is_regular = trainer.step == 1 or is_due(
            trainer.step, trainer.plan.config.execution.log_every
        )
        if is_regular or run.is_last or self._is_evaluated():
            metrics = report.metrics() | {"tokens": trainer.token_count}
            for callback in self._callbacks:
                metrics |= callback.step_metrics(report)
            run.step_metrics = metrics
        run.saver.raise_any_failure()
        return report

    def _is_evaluated(self) -> bool:
        plan, step = self._trainer.plan, self._trainer.step
        is_time = step in (0, plan.step_count) or is_due(step, plan.config.execution.eval_every)
        is_time = is_time or any(callback.needs_evaluation() for callback in self._callbacks)
        return is_time and (plan.eval_examples is not None or bool(plan.probes))

    def _evaluate(self) -> None:
        run, trainer = self._run, self._trainer
        # A run that was shortened to end at a checkpoint still needs that step's metrics.
        is_open = trainer.step == 0 or run.step_metrics or (run.is_last and not run.held_out)
        if not (is_open and self._is_evaluated()):
            return
        set_activity(f"evaluating after step {trainer.step}")
        if trainer.step == 0:
            trainer.prepare_for(1)  # The first stage may change the model.
        try:
            with trainer.exported_weights():
                run.held_out = run.measure()
            if trainer.average.is_exported(trainer.step):
                run.held_out[IS_AVERAGE] = 1
            for callback in self._callbacks:
                callback.after_eval(run.held_out)
            self._has_evaluated = True
        except EvaluationStoppedError:
            run.held_out, run.is_interrupted = {}, True

    def _log(self) -> None:
        run = self._run
        has_line = run.step_metrics or (self._trainer.step == 0 and run.held_out)
        if has_line and not run.is_interrupted:
            for callback in self._callbacks:
                callback.on_log(run.step_metrics | run.held_out)

    def _save(self, report: StepReport | None) -> None:
        run, saver = self._run, self._run.saver
        is_ending = run.is_last or run.stop_reason is not None
        is_checkpoint = report is not None and saver.is_due(report.is_finite, is_ending)
        is_revision = report is None and run.is_finished and self._has_evaluated
        if is_checkpoint or is_revision:
            for callback in self._callbacks:
                callback.before_save()
        if is_checkpoint or saver.tasks:
            kept = self._kept_checkpoints if report and report.is_finite else None
            saver.save(self.state(not run.is_interrupted), is_checkpoint, is_ending, kept)
        if is_revision:
            saver.revise(self.state(is_logged=True))

    def _kept_checkpoints(self, steps: list[int]) -> set[int]:
        return {step for callback in self._callbacks for step in callback.kept_checkpoints(steps)}
