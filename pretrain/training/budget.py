"""Fits the length of a run, and if need be the model's size, to a budget of wall time.

The speed depends on the size, and a recipe's batch and compiling depend on the length. So the
search times a guess, corrects it, and times it again until a correction no longer changes the work
of a step. Only the config that results depends on the clock.
"""

import logging
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from pretrain.config.loader import ConfigSource
from pretrain.data.sampler.order import MixComponent
from pretrain.data.summary import counted
from pretrain.errors import InputError
from pretrain.optim.schedules import DEFAULT_WARMUP_RATIO, warmup_length
from pretrain.training.costs import Costs
from pretrain.training.defaults import has_gpus, model_shape
from pretrain.training.plan import Plan, plan_run
from pretrain.training.timeline import LONGEST_RUN

log = logging.getLogger(__name__)

AIM = 0.95  # The share of the budget that the run should take.
EVALUATION_SHARE = 0.1  # Unless the user has set their interval, evaluations get no more than this.
TOKENS_PER_PARAMETER = 100  # Five times what suits a decoder. It has not been measured here.
SMALLEST_SIZE, LARGEST_FIRST_SIZE, LARGEST_SIZE = 1_000_000, 100_000_000, 1_000_000_000
NARROWEST_WIDTH = 128  # A chosen size has room for embeddings of about this width.
BYTES_PER_PARAMETER = 40  # Weights, gradients and moments take 16, and activations the rest.
# Repeated text is nearly as good as new text up to the first count, and worthless by the second.
HARMLESS_EPOCHS, MOST_EPOCHS = 4, 40
FEWEST_STEPS, MOST_TRIALS = 10, 5
TOLERANCE = 1.25  # A size or a batch within this factor of the timed one needs no new trial.
GPU_FLOPS, CPU_FLOPS = 1e14, 1e11  # These only give the first guess: for each GPU, or for a host.
Measure = Callable[[ConfigSource], Costs]


@dataclass(frozen=True)
class Draft:
    """The user's config with a size, unless it keeps its model, and a length."""

    source: ConfigSource
    plan: Plan
    size: int | None
    tokens: int

    @classmethod
    def of(cls, source: ConfigSource, size: int | None, tokens: float) -> "Draft":
        tokens = _rounded(max(1, tokens), digits=3)
        source = source.with_overrides([f"model.size={size}"] if size else [])
        source = source.with_overrides([f"train.tokens={tokens}"])
        return cls(source, plan_run(source.validate()), size, tokens)

    @property
    def tokens_per_step(self) -> float:
        steps = self.plan.step_count
        return float(self.plan.timeline.amount_after(steps, "tokens") / steps)

    @property
    def compiles(self) -> bool:
        return self.plan.config.execution.compile is True

    @property
    def row_lengths(self) -> list[int]:
        return [stage.config.data.max_length for stage, _ in self.plan.timeline.spans()]

    @property
    def corpus_tokens(self) -> int:
        return self.plan.train_examples.corpus.counts["tokens"]

    @property
    def vocabulary_size(self) -> int:
        return self.plan.inputs.tokenizer.vocabulary.size

    def best_size(self, for_budget: float, for_memory: float) -> tuple[int, str]:
        """The size and its reason, given the sizes that the budget and the memory allow."""
        aim = f"gets about {TOKENS_PER_PARAMETER} tokens a parameter"
        for_corpus = MOST_EPOCHS * self.corpus_tokens / TOKENS_PER_PARAMETER
        size, reason = min(
            (for_budget, f"{aim} from the budget"),
            (for_corpus, f"{aim} from {MOST_EPOCHS} passes over the corpus"),
            (for_memory, "safely fits in memory"),
            (LARGEST_SIZE, "the recipe covers"),
        )
        smallest = max(SMALLEST_SIZE, NARROWEST_WIDTH * self.vocabulary_size)
        if size < smallest:
            return _rounded(
                smallest, 2
            ), f"the smallest that plan chooses. Only a smaller one {reason}"
        return _rounded(size, 2), f"the largest that {reason}"

    def is_timed_by(self, tried: "Draft") -> bool:
        """Whether the two have steps of about the same work. A hopeless run needs no new trial."""
        return self.plan.step_count == 1 or (
            _is_near(self.tokens_per_step, tried.tokens_per_step)
            and self.compiles == tried.compiles
            and self.row_lengths == tried.row_lengths
        )

    def seconds(self, costs: Costs, steps: int) -> dict[str, float]:
        """The time of each part of the run, if it had this many steps."""
        execution = self.plan.config.execution
        evaluations = 1 + math.ceil(steps / (execution.eval_every or steps))
        intervals = [execution.checkpoint_every, execution.keep_checkpoints_every]
        if execution.keep_best and self.plan.eval_examples is not None:
            intervals.append(execution.eval_every)  # Each evaluation may find a best model.
        saves = (steps - 1) // min(filter(None, intervals), default=steps)
        saves += len(self.plan.timeline.spans()) - 1
        return {
            "the steps": steps * self.tokens_per_step * costs.per_token,
            "evaluations": evaluations * costs.per_evaluation,
            "checkpoints": saves * costs.per_checkpoint,
            "starting and exporting": costs.once + costs.warm_up,
        }

    def steps_in(self, seconds: float, costs: Costs) -> int:
        counts = range(1, LONGEST_RUN)
        return bisect_right(counts, seconds, key=lambda n: sum(self.seconds(costs, n).values()))

    def warnings(self) -> list[str]:
        """One for each corpus of a mix, or else for all of the text, if it repeats too often."""
        epochs: Counter[str] = Counter()
        for stage, steps in self.plan.timeline.spans():
            mix = stage.data.mix or [MixComponent("", len(stage.data.examples), 1.0)]
            rows = stage.rows_until(steps.stop) / sum(part.weight for part in mix)
            epochs.update({name: rows * weight / count for name, count, weight in mix})
        return [
            f"The corpus data.train{f'.{name}' * bool(name)} is too small for this budget. The run "
            f"repeats it {count:,.1f} times, and beyond about {HARMLESS_EPOCHS} times a model "
            f"gains less and begins to memorize. Add text until it is "
            f"{math.ceil(10 * count / HARMLESS_EPOCHS) / 10:,} times as large, "
            f"or {'lower its weight' if name else 'plan for fewer hours'}."
            for name, count in epochs.items()
            if count > HARMLESS_EPOCHS
        ]


@dataclass(frozen=True)
class Budget:
    hours: float
    worker_count: int

    @property
    def seconds(self) -> float:
        """The time that the run should take."""
        return AIM * 3600 * self.hours

    def fit(self, source: ConfigSource, measure: Measure) -> tuple[Draft, list[str]]:
        """Returns the run, and the reasons for it. `source` must have no length."""
        tried, was_compiled = self._first_guess(source), False
        reason = "the config's"
        for trials_left in reversed(range(MOST_TRIALS)):
            size = f" and {tried.size:,} parameters" if tried.size else ""
            log.info("Timing a run of %s tokens%s.", f"{tried.tokens:,}", size)
            costs = measure(tried.source)
            fitted, changes = self._with_length(source, tried, costs)
            if tried.size:
                # A token takes time in proportion to the size.
                for_budget = math.sqrt(tried.size * fitted.tokens / TOKENS_PER_PARAMETER)
                for_memory = tried.size + costs.spare_bytes / BYTES_PER_PARAMETER
                better, reason = tried.best_size(for_budget, for_memory)
                if trials_left > 1 and not _is_near(better, tried.size):
                    tried = Draft.of(source, better, fitted.tokens * tried.size / better)
                    continue
            # torch caches what it compiles, so the run will start sooner than this trial did.
            is_cold = tried.compiles and not was_compiled and costs.warm_up > self.seconds / 20
            was_compiled |= tried.compiles
            if not trials_left or (fitted.is_timed_by(tried) and not is_cold):
                break
            tried = tried if is_cold else fitted
        if fitted.plan.step_count < FEWEST_STEPS:
            raise InputError(
                f"--hours: {self.hours:g} hours are {_duration(3600 * self.hours)}, and a run of "
                f"only {FEWEST_STEPS} steps needs {_listed(tried.seconds(costs, FEWEST_STEPS))}. "
                "Give more hours, or lower train.batch_size, data.eval_max_examples or the size."
            )
        # At the threshold for compiling, the last correction may have crossed it.
        source = fitted.source.with_overrides([f"execution.compile={tried.compiles}"])
        notes = [*self._explain(fitted, costs, reason), *changes]
        return Draft.of(source, fitted.size, fitted.tokens), notes

    def _with_length(
        self, source: ConfigSource, draft: Draft, costs: Costs
    ) -> tuple[Draft, list[str]]:
        """The longest run that fits at these costs, and what had to change with its length."""
        notes, every = [], draft.plan.config.execution.eval_every
        spacing = costs.per_evaluation / EVALUATION_SHARE / costs.per_token / draft.tokens_per_step
        if every and every < spacing and "execution.eval_every" not in source.settings.user_keys:
            every = _rounded(spacing, digits=2)
            source = source.with_overrides([f"execution.eval_every={every}"])
            notes.append(f"execution.eval_every is {every:,}, so that evaluations take less time.")
        for _ in range(4):  # Another length may have another batch, and so other steps.
            steps = draft.steps_in(self.seconds, costs)
            draft = Draft.of(source, draft.size, steps * draft.tokens_per_step)
        given, warmup = draft.plan.inputs.config.schedule, warmup_length(draft.plan.config.schedule)
        if (given.warmup_steps or given.warmup_tokens) and warmup > draft.plan.step_count / 4:
            source = source.with_overrides([f"schedule.warmup_ratio={DEFAULT_WARMUP_RATIO}"])
            notes.append(f"A warm-up of {warmup:,} steps is too long, so it is a tenth of the run.")
        return Draft.of(source, draft.size, draft.tokens), notes

    def _first_guess(self, source: ConfigSource) -> Draft:
        """A poor guess costs a trial, and may tokenize the corpus with another vocabulary."""
        config = source.validate()
        flops = GPU_FLOPS * self.worker_count if has_gpus(config.execution) else CPU_FLOPS
        work = self.seconds * flops / 6  # This is the parameters times the tokens.
        if config.scaling_rules and not config.model.size:
            guess = min(math.sqrt(work / TOKENS_PER_PARAMETER), LARGEST_FIRST_SIZE)
            # A vocabulary that does not follow the size may be too large for a small model.
            trained = config.tokenizer.train
            follows = trained and "vocab_size" not in trained.model_fields_set
            size = _rounded(max(guess, SMALLEST_SIZE), 2) if follows else LARGEST_FIRST_SIZE
            size, _ = Draft.of(source, size, work / size).best_size(guess, math.inf)
            return Draft.of(source, size, work / size)
        draft = Draft.of(source, None, work / (config.model.size or SMALLEST_SIZE))
        layers, width = model_shape(draft.plan.inputs.source.config)
        return Draft.of(source, None, work / width / (12 * layers * width + draft.vocabulary_size))

    def _explain(self, draft: Draft, costs: Costs, reason: str) -> list[str]:
        plan, parts = draft.plan, draft.seconds(costs, draft.plan.step_count)
        total = sum(parts.values())
        return [
            f"This run is planned for {self.hours:g} hours on "
            f"{counted(self.worker_count, 'workers')} ({costs.hardware}), at a measured "
            f"{1 / costs.per_token:,.0f} tokens a second.",
            f"The model has {costs.parameters:,} parameters. That size is {reason}.",
            f"train.tokens is {draft.tokens:,}, which is what fits: {plan.step_count:,} steps, and "
            f"{draft.tokens / costs.parameters:,.2f} tokens a parameter.",
            f"The corpus has {draft.corpus_tokens:,} tokens, and the run makes "
            f"{plan.epochs_after(plan.step_count):,.2f} passes over it.",
            f"The run should take {total / 3600 / self.hours:.0%} of the budget: {_listed(parts)}.",
        ]


def _rounded(number: float, digits: int) -> int:
    """Rounds down, so that a limit still holds."""
    unit: int = 10 ** max(0, len(str(int(number))) - digits)
    return int(number) // unit * unit


def _is_near(one: float, other: float) -> bool:
    return max(one, other) <= TOLERANCE * min(one, other)


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} h" if seconds >= 3600 else f"{seconds:,.0f} s"


def _listed(parts: dict[str, float]) -> str:
    return ", ".join(f"{_duration(time)} for {name}" for name, time in parts.items() if time >= 0.5)
