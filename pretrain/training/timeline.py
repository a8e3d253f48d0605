"""Turns a config's phases and ramps into stages, and its tokens, epochs and shares into steps."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from fractions import Fraction
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any

from pretrain.config.phases import START_KEYS, Phase
from pretrain.config.schema import Config, ScheduleConfig
from pretrain.config.values import Ramp
from pretrain.data.sampler.order import Sampler, SingleCorpusOrder
from pretrain.errors import SettingError
from pretrain.objectives.options import ObjectiveOptions
from pretrain.optim.schedules import DEFAULT_DECAY_RATIO
from pretrain.training.inputs import RunInputs, TrainingData
from pretrain.training.stage import MOST_STEPS, BatchSizes, Stage, StepPlan, Unit, fresh_period

LONGEST_RUN = 10**12  # With the largest batch, the count of examples still fits in 64 bits.


def _too_long(key: str) -> SettingError:
    return SettingError(key, f"this lasts more than {LONGEST_RUN:,} steps. Shorten it.")


class Timeline:
    """Anything that changes in the course of a run is decided here, except the learning rate.

    `config` has every ramp and phase in steps, except for an option's ramp that follows the tokens.
    """

    def __init__(
        self, inputs: RunInputs, earlier_total: int | None = None, restarts: Collection[int] = ()
    ) -> None:
        """`earlier_total` is the `schedule.total_steps` of the run that this one resumes.

        In each of the steps `restarts`, the data begins afresh.
        """
        config, train = inputs.config, inputs.config.train
        self._options: ObjectiveOptions = inputs.options
        self._load_data: Callable[[Config], TrainingData] = inputs.training_data
        self._unit: Unit = "tokens" if train.tokens else "epochs" if train.epochs else "steps"
        length = Fraction(str(train.tokens or train.epochs or train.steps or 1))
        # A run that stops before the end of its schedule keeps the shares of the whole schedule.
        in_schedule = config.schedule.total_steps or max(train.steps or 1, earlier_total or 0)
        self._whole = Fraction(in_schedule) if self._unit == "steps" else length
        self.stages: list[Stage] = []
        # For each unit that was asked for, how far the run has come when each stage begins.
        self._before_stages: dict[Unit, list[Fraction]] = {}
        self.config = self._with_option_ramps(self._add_stages(config, set(restarts)))
        self.step_count = self._steps_for(length, self._unit)
        if self.step_count > LONGEST_RUN:
            raise _too_long(f"train.{self._unit}")
        ends = [*(stage.first_step - 1 for stage in self.stages[1:]), MOST_STEPS]
        values = [self.step(n).settings for n in (*(s.first_step for s in self.stages), *ends)]
        # These settings take more than one value in the run, and are logged with its metrics.
        self.varying = [key for key in values[0] if len({each.get(key) for each in values}) > 1]

    def stage_at(self, step: int) -> Stage:
        return self.stages[self._index_at(step)]

    def spans(self) -> list[tuple[Stage, range]]:
        """The stages that the run reaches, each with its steps."""
        end = self.step_count + 1
        starts = [stage.first_step for stage in self.stages if stage.first_step < end]
        return [
            (self.stage_at(first), range(first, stop)) for first, stop in pairwise([*starts, end])
        ]

    def step(self, number: int) -> StepPlan:
        stage = self.stage_at(number)
        sampler = Sampler(
            stage.period.order,
            stage.first_row + stage.rows_until(number),
            stage.batch_sizes.count(number),
            stage.config.micro_batch_size,
            # Under `local` normalization, the loss depends on which rows share a micro-batch.
            sorts_by_length=stage.config.train.loss_normalization == "global",
            examples=stage.period.examples,
        )
        scheduled = {key: self._value_at(number, *each) for key, each in stage.scheduled.items()}
        return StepPlan(number, scheduled, sampler, stage)

    def amount_after(self, step: int, unit: Unit) -> Fraction:
        """How far the run has come once `step` is done."""
        if unit == "steps":
            return Fraction(step)
        index, before = self._index_at(step + 1), self._before_stages.setdefault(unit, [Fraction()])
        for stage, following in pairwise(self.stages[len(before) - 1 : index + 1]):
            before.append(before[-1] + stage.rows_until(following.first_step) * stage.per_row(unit))
        stage = self.stages[index]
        return before[index] + stage.rows_until(step + 1) * stage.per_row(unit)

    def task_changes(self) -> set[int]:
        """The steps in which the config changes the batches, the model or which weights train."""

        def task_of(config: Config) -> list[object]:
            return [config.model, config.data, config.objective, config.train]

        pairs = pairwise(self.stages)
        steps = {new.first_step for old, new in pairs if task_of(old.config) != task_of(new.config)}
        return steps | {self.config.train.embeddings_only_steps + 1}

    def with_micro_batch_sizes(self) -> Config:
        """`config`, with the size that `auto` gives at the start and in the phases."""
        phases, key = list(self.config.phases), "execution.micro_batch_size"
        for number, phase in enumerate(phases):
            config = self.stage_at(self._start_of(phase)).config
            if config.value_of(key) == "auto" and (phase.changes("data") or phase.changes("train")):
                phases[number] = phase.with_values({key: config.micro_batch_size})
        return self.config.with_values({key: self.config.micro_batch_size, "phases": phases})

    def schedule_in_steps(self, total_steps: int) -> ScheduleConfig:
        schedule, changes = self.config.schedule, dict[str, int | None](total_steps=total_steps)
        warmup: Fraction | int | None = schedule.warmup_tokens
        decay: Fraction | int | None = schedule.decay_tokens
        end = (
            self.amount_after(total_steps, "tokens")
            if decay or self._unit == "tokens"
            else Fraction()
        )
        if self._unit == "tokens":
            end = self._whole if total_steps == self.step_count else end
            if schedule.warmup_ratio is not None:
                warmup = Fraction(str(schedule.warmup_ratio)) * end
            if schedule.name == "wsd" and not (decay or schedule.decay_steps):
                decay = Fraction(str(schedule.decay_ratio or DEFAULT_DECAY_RATIO)) * end
        if warmup is not None:
            steps = self._steps_for(Fraction(warmup), "tokens")
            changes |= {"warmup_tokens": None, "warmup_ratio": None, "warmup_steps": steps}
        if decay is not None:
            steps = max(1, total_steps - self._steps_for(end - decay, "tokens"))
            changes |= {"decay_tokens": None, "decay_ratio": None, "decay_steps": steps}
        return schedule.with_values(changes)

    def _index_at(self, step: int) -> int:
        return bisect_right(self.stages, max(1, step), key=lambda stage: stage.first_step) - 1

    def _value_at(self, step: int, setting: Any, first_step: int) -> Any:
        """A ramp in tokens follows the tokens, so a later phase cannot change its past values."""
        if not isinstance(setting, Ramp):
            return setting
        unit: Unit = "tokens" if setting.tokens else "steps"
        done = self.amount_after(max(step, first_step) - 1, unit) - self.amount_after(
            first_step - 1, unit
        )
        share = done / (setting.tokens or setting.steps or 1)
        return (
            setting.to
            if share >= 1
            else setting.start + (setting.to - setting.start) * float(share)
        )

    def _steps_for(self, amount: Fraction, unit: Unit) -> int:
        """The fewest steps after which the run has come this far."""
        return bisect_left(
            range(MOST_STEPS), amount, key=lambda step: self.amount_after(step, unit)
        )

    def _amount(self, ratio: float | None, tokens: int | None) -> tuple[Fraction, Unit]:
        if ratio is None:
            return Fraction(tokens or 0), "tokens"
        return Fraction(str(ratio)) * self._whole, self._unit

    def _start_of(self, phase: Phase) -> int:
        if phase.start_step:
            return phase.start_step
        return 1 + self._steps_for(*self._amount(phase.start_ratio, phase.start_tokens))

    def _add_stages(self, config: Config, restarts: set[int]) -> Config:
        """Where a phase starts can depend on the batches before it, so they are settled in turn."""
        data = self._load_data(config)
        scheduled = {key: (setting, 1) for key, setting in self._options.scheduled().items()}
        stage = Stage(
            1, config, data, fresh_period(config, data, 0), 0, BatchSizes(1, 1), scheduled
        )
        batch_size = self._batch_size_in_steps(config.train.batch_size, stage)
        self._add(replace(stage, batch_sizes=BatchSizes.of(batch_size, 1)).with_fresh_order())
        phases = list(config.phases)
        # Among phases whose starts have the same unit, the order is known already.
        queues = [
            sorted((at, n) for n, p in enumerate(phases) if (at := getattr(p, key)) is not None)
            for key in START_KEYS
        ]
        while any(queues) or restarts:
            starts: list[tuple[int, int]] = []
            for queue in filter(None, queues):
                upcoming = ((self._start_of(phases[number]), number) for _, number in queue)
                starts += next(groupby(upcoming, key=itemgetter(0)))[1]
            start, number = min(starts + [(step, -1) for step in restarts])
            stage = self.stages[-1].continued_at(start)
            if number < 0:
                restarts.remove(start)
                self._add(stage.with_fresh_order())
            else:
                queues = [[each for each in queue if each[1] != number] for queue in queues]
                with phases[number].naming_errors(number):
                    phases[number] = self._add_phase(stage, phases[number].starting_at(start))
        return config.with_values({"train.batch_size": batch_size, "phases": phases})

    def _add_phase(self, earlier: Stage, phase: Phase) -> Phase:
        """`earlier` has the settings before the phase. Returns the phase with its ramp in steps."""
        step, stage = earlier.first_step, replace(earlier, config=earlier.config.with_phase(phase))
        if stage.config.data != earlier.config.data:
            data = self._load_data(stage.config)
            period = earlier.period.followed_by(data.examples, data.mix, stage.first_row)
            stage = replace(stage, data=data, period=period)
        if setting := phase.changes("train").get("batch_size"):
            batch_size = self._batch_size_in_steps(setting, stage)
            phase = phase.with_values({"train.batch_size": batch_size})
            stage = replace(stage, batch_sizes=BatchSizes.of(batch_size, step))
        changes = self._options.checked(phase.changes("objective"))
        stage = replace(
            stage, scheduled={**stage.scheduled, **{k: (v, step) for k, v in changes.items()}}
        )
        skipped = phase.skip_batches or 0
        if isinstance(order := earlier.period.order, SingleCorpusOrder):
            stage = stage.with_single_corpora(order.batch_at(stage.first_row), skipped)
        self._add(replace(stage, first_row=stage.first_row + stage.rows_until(step + skipped)))
        return phase

    def _add(self, stage: Stage) -> None:
        """Phases that start in the same step become one stage."""
        if self.stages and self.stages[-1].first_step == stage.first_step:
            self.stages.pop()
        self.stages.append(stage)

    def _batch_size_in_steps(self, setting: int | Ramp, stage: Stage) -> int | Ramp:
        if not isinstance(setting, Ramp):
            return setting
        amount, unit = self._amount(setting.ratio, setting.tokens)
        if unit != "steps":
            amount /= Fraction(setting.start + setting.to) / 2 * stage.per_row(unit)
        if (steps := setting.steps or math.ceil(amount)) > LONGEST_RUN:
            raise _too_long("train.batch_size")
        return setting.lasting(steps)

    def _with_option_ramps(self, config: Config) -> Config:
        """Turn the shares in the ramps of the objective's options into steps or tokens."""

        def settled(setting: Any, first_step: int) -> Any:
            if not isinstance(setting, Ramp) or setting.ratio is None:
                return setting
            amount, unit = self._amount(setting.ratio, None)
            if unit == "steps":
                return setting.lasting(math.ceil(amount))
            stage = self.stage_at(first_step)
            tokens = math.ceil(amount / stage.per_row(unit) * stage.data.mean_length)
            return setting.with_values({"ratio": None, "tokens": tokens})

        def ramps(settings: Mapping[str, Any], first_step: int) -> dict[str, Any]:
            found = {key: setting for key, setting in settings.items() if isinstance(setting, Ramp)}
            return {f"objective.{key}": settled(ramp, first_step) for key, ramp in found.items()}

        self.stages = [
            replace(
                stage, scheduled={k: (settled(v, n), n) for k, (v, n) in stage.scheduled.items()}
            )
            for stage in self.stages
        ]
        phases = [
            p.with_values(ramps(self._options.checked(p.changes("objective")), self._start_of(p)))
            for p in config.phases
        ]
        return config.with_values({"phases": phases, **ramps(self._options.scheduled(), 1)})
