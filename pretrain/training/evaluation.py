"""Held-out metrics: each example once, with the same masks every time, on any worker count."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pretrain.config.schema import Config
from pretrain.data.examples import Examples
from pretrain.data.order import evaluation_draws
from pretrain.distributed.group import Group
from pretrain.objectives.base import Objective, share
from pretrain.training.hardware import Hardware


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
    config: Config, objective: Objective, examples: Examples, hardware: Hardware, group: Group
) -> dict[str, float]:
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
    size = config.execution.micro_batch_size
    with evaluating(objective, hardware):
        for start in range(group.rank * size, len(draws), group.size * size):
            part = draws[start : start + size]
            batch = objective.make_batch(examples.rows(part)).to(hardware.device)
            outcome = objective.forward(batch)
            totals["examples"] += len(part)
            for index, term in enumerate(terms):
                totals["losses"][index] += outcome.summed_losses[term].item()
                totals["counts"][index] += batch.counts[term]
            for name, value in objective.statistics(batch, outcome).items():
                totals[name] += value.cpu()
    group.sum_in_place({"evaluation": message})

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
    return {f"eval/{name}": value for name, value in metrics.items()}
