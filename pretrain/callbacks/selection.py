"""Judges the model by one metric, to keep the best one or to end a run that no longer improves."""

import logging
from collections.abc import Mapping

from pydantic import BaseModel, FiniteFloat, NonNegativeInt

from pretrain.callbacks.base import Callback, Run
from pretrain.checkpoint.output_folder import BEST_FOLDER
from pretrain.checkpoint.snapshot import Snapshot
from pretrain.checkpoint.state import Criterion, measured_key, measured_on
from pretrain.checkpoint.store import Checkpoint, is_due
from pretrain.config.probes import probe_metric_names
from pretrain.config.schema import Mode
from pretrain.errors import SettingError, did_you_mean
from pretrain.export.best import (
    check_replaceable,
    export_best,
    pin_exports,
    read_record,
    restore_best,
)
from pretrain.files import remove_folder, value_digest
from pretrain.monitoring.metrics import known_mode
from pretrain.training.evaluation import metric_names
from pretrain.training.saving import state_of
from pretrain.training.trainer import Trainer

log = logging.getLogger(__name__)


class BestModel(Callback):
    """Pins each evaluated step that beats all earlier ones, and exports it to OUTPUT_DIR/best.

    It has no state, because the pinned checkpoints say what was best up to any step.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._criterion, self._store = best_criterion(self.trainer), run.saver.checkpoints
        self._is_writer = self.trainer.group.rank == 0
        self._step = 0  # The step and the value of the best model, which only worker 0 knows.
        self._value: float | None = None
        self._unmeasured: Checkpoint | None = None  # It was the best on other text.
        if self._is_writer and not self.plan.checkpoint:
            self._check_nothing_to_lose()
        if self._is_writer and self._criterion:
            check_replaceable(self.output_dir)

    def _check_nothing_to_lose(self) -> None:
        """A new run may take over a trained best/ only from its own start that was killed."""
        folder, free = self.output_dir / BEST_FOLDER, {"execution", "output_dir"}
        earlier = (each.config.model_dump(exclude=free) for each in self._store.pinned())
        record = read_record(folder)
        if record and record.step and self.config.model_dump(exclude=free) not in earlier:
            raise SettingError(
                "output_dir",
                f"{folder} has the best model of another run, which has no checkpoint to resume. "
                "Move that folder away, or choose another output_dir.",
            )

    def on_start(self) -> None:
        step = self.step or -1  # A new run evaluates its first model again, which may be another.
        record = read_record(self.output_dir / BEST_FOLDER)
        if not (self._is_writer and (self._criterion or (record and record.step > step))):
            return
        pin_exports(self.output_dir, state_of(self.trainer))
        for pinned in self._store.pinned():
            if pinned.step > step:  # Its step is about to be taken again, perhaps differently.
                self._store.drop(pinned)
        if (best := restore_best(self.output_dir, step, self._criterion)) and self._criterion:
            self._step, self._value = best.step, self._criterion.value_in(best.state)
            self._unmeasured = best if self._value is None else None

    def after_eval(self, held_out: Mapping[str, float]) -> None:
        if not (criterion := self._criterion):
            return
        if self._step < criterion.comparable_from(self.config, self.step):
            self._value = self._unmeasured = None
        self._measure_former_best(criterion)
        if self._is_writer and criterion.is_better(held_out.get(criterion.metric), self._value):
            self._step, self._value = self.step, held_out[criterion.metric]
            self.run.saver.tasks.append(self._pin)

    def _measure_former_best(self, criterion: Criterion) -> None:
        """After the held-out text or the probe has changed, that model competes on the new one."""
        former, self._unmeasured = self._unmeasured, None
        if former and not self.plan.has_same_model(former.step, self.step):
            former = None
        if not self.trainer.group.gather_values("former best", former is not None)[0]:
            return
        texts = dict(self.run.texts)
        with self.trainer.stored_weights(former.exported if former else None):
            held_out, self.run.texts = self.run.measure(), texts
        if former and criterion.is_better(held_out.get(criterion.metric), None):
            self._value = held_out[criterion.metric]
            changes = {"held_out": held_out, "digests": self.plan.digests, "best_by": criterion}
            self.run.saver.wait()  # It may be pruning the pinned checkpoints.
            pinned = self._store.write(
                former.state.model_copy(update=changes), former.copy_exported
            )
            export_best(pinned, self.output_dir)

    def _pin(self, snapshot: Snapshot) -> None:
        criterion = self._criterion
        assert criterion
        pinned = snapshot.pin(self._store, criterion)
        export_best(pinned, self.output_dir)
        value = criterion.value_in(pinned.state)
        for dropped in self._store.dropped():  # Each stays until the run has matched it.
            is_better = criterion.is_better(criterion.value_in(dropped.state), value)
            if dropped.contest == pinned.contest and not is_better:
                remove_folder(dropped.folder)

    def on_end(self) -> None:
        folder = self.output_dir / BEST_FOLDER
        if not (self._is_writer and self._criterion and self.run.is_finished):
            return
        if best := read_record(folder):
            when = f"of step {best.step}" if best.step else "from before step 1"
            log.info(
                "The best model is the one %s, with %s %.4f:\n  %s",
                *(when, best.metric, best.value, folder),
            )
        for dropped in self._store.dropped():
            log.info("The best model of steps that were taken again is in %s.", dropped.folder)


class EarlyStopping(Callback):
    """It counts only multiples of its own interval, so no key of `execution` can move the end."""

    class State(BaseModel):
        rule: str | None = None  # A digest of the settings that the count depends on.
        measured_on: str | None = None  # A digest of the text that the metric is measured on.
        checked_step: int | None = None  # The step of the latest check.
        best_step: int | None = None  # The step of the latest improvement.
        best_value: FiniteFloat | None = None
        failed_checks: NonNegativeInt = 0  # The checks since then.

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._options = self.config.train.early_stopping
        self._criterion = stopping_criterion(self.trainer)
        if (options := self._options) and (criterion := self._criterion):
            # The patience is left out, because the count is the same under any patience.
            rule = [criterion.metric, criterion.mode, options.every, options.min_improvement]
            self.state = self.State(rule=value_digest(rule), measured_on=criterion.measured_on)

    def load_state_dict(self, stored: Mapping[str, object]) -> None:
        if not (self._criterion and stored.get("rule")):
            return
        if stored["rule"] != self.state.rule:
            log.info("train.early_stopping has changed, so its count starts again.")
        elif stored.get("measured_on") == self.state.measured_on:
            super().load_state_dict(stored)
        else:
            raise SettingError(
                measured_key(metric := self._criterion.metric),
                f"cannot resume from step {self.step}: early stopping compares {metric} with its "
                "earlier values, and this config measures it on other text or in another way. Undo "
                "that change, or set train.early_stopping=null.",
            )

    def on_start(self) -> None:
        options, step_count = self._options, self.plan.step_count
        if options and options.every * options.patience >= step_count:
            log.warning(
                "Early stopping cannot end this run, because %d check(s) every %d steps take at "
                "least its %d steps. Lower train.early_stopping.every.",
                *(options.patience, options.every, step_count),
            )
        self._end_run_if_due()

    def needs_evaluation(self) -> bool:
        return self._options is not None and is_due(self.step, self._options.every)

    def after_eval(self, held_out: Mapping[str, float]) -> None:
        options, criterion, count = self._options, self._criterion, self.state
        # A resume may evaluate its first step again, and that step must not count twice.
        if (
            not (options and criterion and self.needs_evaluation())
            or self.step == count.checked_step
            # The run must not end before it has reached the objective that it is meant to export.
            or self.step < self.config.changed_at("objective.name", self.plan.step_count)
        ):
            return
        # All workers decide by worker 0's value, so that they cannot disagree.
        value = self.trainer.group.gather_values("early stopping", held_out[criterion.metric])[0]
        if (count.checked_step or 0) < criterion.comparable_from(self.config, self.step):
            count.best_value, count.best_step, count.failed_checks = None, None, 0
        if criterion.is_better(value, count.best_value, options.min_improvement):
            count.best_value, count.best_step, count.failed_checks = value, self.step, 0
        elif self.step:
            count.failed_checks += 1
        count.checked_step = self.step
        self._end_run_if_due()

    def _end_run_if_due(self) -> None:
        is_checked = self.step == self.state.checked_step
        if self._options and is_checked and self.state.failed_checks >= self._options.patience:
            self.run.is_last = True

    def on_end(self) -> None:
        if not (self._criterion and self.run.is_finished and self.step < self.plan.step_count):
            return
        count, cause = self.state, "had no finite value"
        if count.best_value is not None:
            cause = f"not improved on the {count.best_value:.4f} of step {count.best_step}"
        log.info(
            "Early stopping has ended the run after step %d: %s has %s in %d check(s). To train "
            "on, raise train.early_stopping.patience.",
            *(self.step, self._criterion.metric, cause, count.failed_checks),
        )


def best_criterion(trainer: Trainer) -> Criterion | None:
    config = trainer.plan.config
    metric, mode = config.execution.keep_best, config.execution.keep_best_mode
    if metric == "auto" and config.train.early_stopping:
        return stopping_criterion(trainer)
    if metric == "auto":
        metric = "eval/loss" if config.data.eval else None
    keys = "execution.keep_best", "execution.keep_best_mode"
    return _criterion(trainer, metric, mode, *keys) if metric else None


def stopping_criterion(trainer: Trainer) -> Criterion | None:
    options = trainer.plan.config.train.early_stopping
    if options is None:
        return None
    keys = "train.early_stopping.metric", "train.early_stopping.mode"
    return _criterion(trainer, options.metric, options.mode, *keys)


def _criterion(
    trainer: Trainer, metric: str, mode: Mode | None, metric_key: str, mode_key: str
) -> Criterion:
    plan = trainer.plan
    has_held_out = plan.eval_examples is not None
    trainer.objective.switch_to(plan.objective_at(plan.step_count))  # It has the final metrics.
    names = metric_names(trainer.objective, list(plan.eval_parts)) if has_held_out else []
    trainer.objective.switch_to(plan.objective_at(trainer.step))
    names += probe_metric_names(plan.config.probes, trainer.objective.embedding_sizes)
    if not names:
        raise SettingError(
            metric_key,
            f"this run evaluates nothing, so it has no metric '{metric}'. Set data.eval, such as "
            "data.eval=0.01, or add a probe.",
        )
    if metric not in names:
        hint = did_you_mean(metric, names)
        if metric.startswith("eval/") and not has_held_out:
            hint = " The eval/ metrics need data.eval."
        raise SettingError(
            metric_key,
            f"this run's evaluation has no metric '{metric}'.{hint} Choose one of "
            f"{', '.join(names)}.",
        )
    if not (mode := mode or known_mode(metric)):
        raise SettingError(
            metric_key,
            f"it is not known whether a lower or a higher {metric} is better. Set {mode_key} to "
            "min or max.",
        )
    return Criterion(metric=metric, mode=mode, measured_on=measured_on(metric, plan.digests))
