"""The listener that shows the model's predictions for a few held-out rows at each evaluation."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch

from pretrain.data.examples.base import with_mask_prob
from pretrain.data.examples.order import evaluation_draws
from pretrain.errors import printable
from pretrain.monitoring.listener import StepEvent
from pretrain.objectives.base import Batch, CoupledObjective, Objective
from pretrain.objectives.mlm.objective import guessed_ids
from pretrain.objectives.registry import is_built_in
from pretrain.training.coupling import encode_held_out
from pretrain.training.evaluation import evaluating, held_out_mask_prob
from pretrain.training.trainer import Trainer

MASKED_ROW_COUNT = 4
PAIR_COUNT = 6
MOST_TOKENS_SHOWN = 96


class SamplePredictions:
    """Only worker 0 has this listener.

    A user's own objective is left alone, since its forward pass may communicate or change its
    state. The rows go through the model one at a time, so they fit wherever a micro-batch fits.
    """

    def __init__(self, trainer: Trainer, write_text: Callable[[int, str, str], None]) -> None:
        self._trainer, self._write_text = trainer, write_text

    def on_step(self, event: StepEvent) -> None:
        if "eval/loss" in event.metrics and is_built_in(self._trainer.objective):
            self._write_text(event.state.step, "samples", "\n".join(self._lines()))

    def _lines(self) -> list[str]:
        trainer, objective, plan = self._trainer, self._trainer.objective, self._trainer.plan
        examples, tokenizer = plan.eval_examples, plan.inputs.tokenizer.stock
        assert examples is not None
        is_coupled = isinstance(objective, CoupledObjective)
        count = PAIR_COUNT if is_coupled else MASKED_ROW_COUNT
        draws = evaluation_draws(plan.config.seed, len(examples), count)
        rows = (examples.rows(draws[n : n + 1]) for n in range(len(draws)))
        batches = [
            objective.make_batch(with_mask_prob(row, held_out_mask_prob(objective))) for row in rows
        ]
        batches = [batch.to(trainer.hardware.device) for batch in batches]
        compiles = plan.config.execution.compile  # A few rows are not worth compiling for.
        with (
            torch.compiler.set_stance("force_eager") if compiles else nullcontext(),
            trainer.exported_weights(),
            evaluating(objective, trainer.hardware),
        ):
            if isinstance(objective, CoupledObjective):
                return list(_nearest_candidates(objective, batches, tokenizer, trainer))
            return list(_filled_in_rows(objective, batches, tokenizer))


def tokens_with_guesses(tokenizer: Any, batch: Batch, guesses: torch.Tensor) -> list[str]:
    """The tokens of a batch of one row, with each masked one as [guess|original]."""
    tokens = _tokens(tokenizer, batch.inputs["input_ids"][0])
    pairs = torch.stack([guesses.cpu(), batch.extras["masked_ids"].cpu()], dim=1)
    for position, pair in zip(batch.extras["masked_positions"].tolist(), pairs, strict=True):
        tokens[position] = f"[{'|'.join(_tokens(tokenizer, pair))}]"
    return tokens


def _filled_in_rows(objective: Objective, batches: list[Batch], tokenizer: Any) -> Iterator[str]:
    yield "A masked token shows as [guess|original]."
    for batch in batches:
        outputs = objective.forward(batch).outputs
        tokens = tokens_with_guesses(tokenizer, batch, guessed_ids(outputs))
        length = int(batch.inputs["attention_mask"][0].sum())
        yield ""
        if "logits" not in outputs:
            yield _line(tokens[:length])
            continue
        yield f"generator:     {_line(tokens[:length])}"
        # The discriminator reads the generator's samples, which need not be its best guesses.
        tokens = _tokens(tokenizer, outputs["corrupted_ids"][0])
        verdicts = zip(outputs["replaced"][0].tolist(), outputs["logits"][0].tolist(), strict=True)
        for position, (is_replaced, logit) in enumerate(verdicts):
            if is_replaced:
                tokens[position] = f"[{tokens[position]}: {'caught' if logit > 0 else 'missed'}]"
            elif logit > 0:
                tokens[position] = f"[{tokens[position]}: false alarm]"
        yield f"discriminator: {_line(tokens[:length])}"


def _nearest_candidates(
    objective: CoupledObjective, batches: list[Batch], tokenizer: Any, trainer: Trainer
) -> Iterator[str]:
    def texts(view: str, batch: Batch) -> list[str]:
        rows = zip(
            *(batch.inputs[f"{view}_{n}"] for n in ("input_ids", "attention_mask")), strict=True
        )
        return [_line(_tokens(tokenizer, ids[mask == 1])) for ids, mask in rows]

    def encode(view: str) -> torch.Tensor:
        hardware, seed = trainer.hardware, trainer.plan.config.seed
        parts = [
            encode_held_out(objective, b, view, hardware, seed, n) for n, b in enumerate(batches)
        ]
        return torch.cat(parts).float()

    anchors, candidates = encode("anchor"), encode("candidate")
    candidate_texts = [text for batch in batches for text in texts("candidate", batch)]
    yield f"Each anchor chooses among {len(candidates)} candidates. The numbers are cosines."
    positive = 0  # Each pair's positive comes first, and its hard negatives follow.
    for batch, cosines in zip(batches, anchors @ candidates.T, strict=True):
        nearest = int(cosines.argmax())
        yield ""
        yield f"anchor:           {texts('anchor', batch)[0]}"
        yield f"positive ({cosines[positive]:+.2f}): {candidate_texts[positive]}"
        chosen = "the positive" if nearest == positive else candidate_texts[nearest]
        yield f"nearest  ({cosines[nearest]:+.2f}): {chosen}"
        positive += len(batch.inputs["candidate_input_ids"])


def _tokens(tokenizer: Any, ids: torch.Tensor) -> list[str]:
    """A model may have more rows in its vocabulary than the tokenizer has tokens."""
    return [token or "?" for token in tokenizer.convert_ids_to_tokens(ids.tolist())]


def _line(tokens: list[str]) -> str:
    text = " ".join(tokens[:MOST_TOKENS_SHOWN]) + " ..." * (len(tokens) > MOST_TOKENS_SHOWN)
    return printable(text).replace("\n", "\\n")
