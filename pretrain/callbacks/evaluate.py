"""Evaluates the held-out text, and shows the model's predictions for a few of its rows."""

import logging
import textwrap
from dataclasses import replace

from pretrain.callbacks.base import Callback
from pretrain.data.examples.base import with_scheduled
from pretrain.data.sampler.order import evaluation_draws
from pretrain.errors import printable
from pretrain.optim.schedules import warmup_length
from pretrain.randomness import torch_seed
from pretrain.training.evaluation import evaluate, evaluating, warning_about

log = logging.getLogger(__name__)

LONGEST_LOGGED_SAMPLE = 600  # These two limits are in characters.
LONGEST_PRINTED_SAMPLE = 160


class HeldOutText(Callback):
    def evaluate(self) -> dict[str, float]:
        trainer = self.trainer
        if (examples := self.plan.held_out_at(self.step)) is None:
            return {}
        # The pools of a coupled objective keep their size, so that its losses stay comparable.
        config = self.plan.step(self.step).stage.config.with_values({"train": self.config.train})
        held_out = evaluate(
            config,
            trainer.objective,
            examples,
            trainer.hardware,
            trainer.group,
            self.run.stop.interrupt_evaluation,
        )
        is_past_warm_up = self.step > warmup_length(self.config.schedule)
        if is_past_warm_up and (warning := warning_about(trainer.objective, held_out)):
            log.warning("step %d: %s", self.step, warning)
        return held_out


class Samples(Callback):
    """Every worker computes them, because an objective's forward pass may communicate.

    The rows go through the model one at a time, so they fit wherever a micro-batch fits.
    """

    def evaluate(self) -> dict[str, float]:
        objective, hardware = self.trainer.objective, self.trainer.hardware
        examples = self.plan.eval_examples
        if examples is None:
            return {}
        draws = evaluation_draws(self.config.seed, len(examples), objective.sample_count)
        scheduled = objective.options.held_out_values()
        rows = (
            with_scheduled(examples.rows(draws[n : n + 1]), scheduled) for n in range(len(draws))
        )
        batches = (
            replace(objective.make_batch(row), scheduled=scheduled).to(hardware.device)
            for row in rows
        )
        hardware.seed_dropout(torch_seed(self.config.seed, "samples"))
        with evaluating(objective, hardware):
            lines = list(objective.samples(batches, self.plan.inputs.tokenizer.transformers))
        if lines:
            shown = (printable(line).replace("\n", "\\n") for line in lines)
            self.run.texts["samples"] = "\n".join(
                _cut(line, LONGEST_LOGGED_SAMPLE) for line in shown
            )
        return {}

    def on_end(self) -> None:
        if self.run.is_finished and (text := self.run.texts.get("samples")):
            lines = (_cut(line, LONGEST_PRINTED_SAMPLE) for line in text.split("\n") if line)
            log.info("\nHeld-out samples:\n%s", textwrap.indent("\n".join(lines), "  "))


def _cut(line: str, length: int) -> str:
    return line if len(line) <= length else f"{line[:length].rsplit(' ', 1)[0]} ..."
