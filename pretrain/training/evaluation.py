"""Held-out metrics: each example once, with the same masks every time, on any worker count."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch

from pretrain.config.schema import Config
from pretrain.data.examples import ExampleSet
from pretrain.data.order import Draws, evaluation_draws
from pretrain.distributed.group import Group, SingleWorker
from pretrain.objectives.base import Batch, CoupledObjective, Objective, Outcome, share
from pretrain.training.hardware import Hardware
from pretrain.update.gathering import gather_parts

ROUNDS_BETWEEN_CALLS = 4


@contextmanager
def evaluating(objective: Objective, hardware: Hardware) -> Iterator[None]:
    was_training = objective.training
    objective.eval()
    try:
        with torch.no_grad(), hardware.autocast():
            yield
    finally:
        objective.train(was_training)


def evaluate(
    config: Config,
    objective: Objective,
    examples: ExampleSet | Mapping[str, ExampleSet],
    hardware: Hardware,
    group: Group,
    between_batches: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Named sets get figures of their own, besides those of all together.

    `between_batches` is called now and then, equally often on every worker.
    """
    sets = examples if isinstance(examples, Mapping) else {"": examples}
    totals = {
        name: _totals(config, objective, own, hardware, group, between_batches)
        for name, own in sets.items()
    }
    sums = list(totals.values())
    together = {key: torch.stack([own[key] for own in sums]).sum(dim=0) for key in sums[0]}
    metrics = _metrics(objective, together, "eval/")
    for name in filter(None, totals):
        metrics |= _metrics(objective, totals[name], f"eval/{name}/")
    return metrics


def _totals(
    config: Config,
    objective: Objective,
    examples: ExampleSet,
    hardware: Hardware,
    group: Group,
    between_batches: Callable[[], None],
) -> dict[str, torch.Tensor]:
    terms = list(objective.term_weights)
    sizes = {
        "examples": 1,
        "losses": len(terms),
        "counts": len(terms),
        **objective.statistic_sizes(),
    }
    message = torch.zeros(sum(sizes.values()), dtype=torch.float64)
    totals = dict(zip(sizes, message.split(list(sizes.values())), strict=True))

    draws = evaluation_draws(config.seed, len(examples), config.data.eval_max_examples)
    with evaluating(objective, hardware):
        pools = _pools(config, objective, draws)
        for number, first in enumerate(range(0, len(pools), group.size)):
            if number % ROUNDS_BETWEEN_CALLS == 0:
                between_batches()
            if first + group.rank >= len(pools):
                break
            pool = pools[first + group.rank]
            totals["examples"] += len(pool)
            size = config.execution.micro_batch_size
            batches = [
                objective.make_batch(examples.rows(pool[start : start + size])).to(hardware.device)
                for start in range(0, len(pool), size)
            ]
            for batch, outcome in zip(batches, _outcomes(objective, batches), strict=True):
                for index, term in enumerate(terms):
                    totals["losses"][index] += outcome.summed_losses[term].item()
                    totals["counts"][index] += batch.counts[term]
                for name, value in objective.statistics(batch, outcome).items():
                    totals[name] += value.cpu()
    group.sum_in_place({"evaluation": message})
    return totals


def _metrics(
    objective: Objective, totals: dict[str, torch.Tensor], prefix: str
) -> dict[str, float]:
    terms = list(objective.term_weights)
    counts = {term: int(totals["counts"][index]) for index, term in enumerate(terms)}
    losses = {
        term: share(totals["losses"][index], counts[term]) for index, term in enumerate(terms)
    }
    others = objective.metrics(totals, counts)
    if not all(map(math.isfinite, losses.values())):
        others = dict.fromkeys(others, math.nan)  # NaN logits would still give an accuracy.
    metrics = {
        "loss": sum(objective.term_weights[term] * losses[term] for term in terms),
        **{f"loss/{term}": losses[term] for term in terms},
        **others,
        "examples": int(totals["examples"]),
        **{f"count/{term}": counts[term] for term in terms},
    }
    return {prefix + name: value for name, value in metrics.items()}


def _pools(config: Config, objective: Objective, draws: Draws) -> list[Draws]:
    """The sets of examples that must be taken together."""
    if isinstance(objective, CoupledObjective):
        # As many negatives as in training, and interleaved so that neighbours do not compete.
        count = math.ceil(len(draws) / config.train.batch_size)
        return [draws[first::count] for first in range(count)]
    size = config.execution.micro_batch_size
    return [draws[start : start + size] for start in range(0, len(draws), size)]


def _outcomes(objective: Objective, batches: list[Batch]) -> Iterator[Outcome]:
    if not isinstance(objective, CoupledObjective):
        yield from map(objective.forward, batches)
        return
    like = next(objective.parameters())
    embeddings, places = {}, {}
    for view in objective.views:
        parts = {index: objective.encode(batch, view) for index, batch in enumerate(batches)}
        embeddings[view], places[view] = gather_parts(parts, SingleWorker(), view, like)
    for index, batch in enumerate(batches):
        yield objective.unrounded_loss(batch, embeddings, {v: places[v][index] for v in places})


def warning_about(objective: Objective, held_out: dict[str, float]) -> str | None:
    return objective.warning({name.removeprefix("eval/"): v for name, v in held_out.items()})
