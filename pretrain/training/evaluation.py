"""Held-out metrics. Each example counts once, with the same masks, on any number of workers."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pretrain.config.schema import Config
from pretrain.config.values import final_value
from pretrain.data.examples.base import Draws, ExampleSet
from pretrain.data.sampler.order import evaluation_draws
from pretrain.distributed.group import Group
from pretrain.objectives.base import Batch, CoupledObjective, Objective, Outcome, ratio
from pretrain.randomness import torch_seed
from pretrain.training.batches import Prefetched, prefetch_process_count
from pretrain.training.hardware import Hardware
from pretrain.training.prefetch import Prefetcher
from pretrain.update.gathering import gather_views

ROUNDS_BETWEEN_CALLS = 4  # The micro-batches that a worker evaluates between two checks for a stop.


@contextmanager
def evaluating(objective: Objective, hardware: Hardware) -> Iterator[None]:
    """An evaluation is too short to repay compiling graphs for it."""
    stance = torch.compiler.set_stance("force_eager") if hardware.compiles else nullcontext()
    was_training = objective.training
    objective.eval()
    try:
        with stance, torch.no_grad(), hardware.autocast():
            yield
    finally:
        objective.train(was_training)


def gather_extras(
    objective: CoupledObjective, batches: Mapping[int, Batch], group: Group, device: torch.device
) -> tuple[dict[str, Tensor], dict[str, dict[int, slice]]]:
    """Join the `gathered_extras` of all workers' numbered batches, as `gather_views` does."""
    if not objective.gathered_extras:
        return {}, {}
    local = {
        name: {number: batch.extras[name] for number, batch in batches.items()}
        for name in objective.gathered_extras
    }
    return gather_views(local, group, "extras", torch.empty(0, dtype=torch.int64, device=device))


def evaluate(
    config: Config,
    objective: Objective,
    examples: ExampleSet | Mapping[str, ExampleSet],
    hardware: Hardware,
    group: Group,
    between_batches: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Each named set gets its metrics, in addition to those of all sets together.

    `between_batches` is called now and then, equally often on every worker.
    """
    sets = examples if isinstance(examples, Mapping) else {"": examples}
    rounds = partial(_rounds, config, objective, sets, group.size)
    local_count = sum(len(tasks[group.rank :: group.size]) for tasks in rounds())
    local_tasks = enumerate(task for tasks in rounds() for task in tasks[group.rank :: group.size])
    scheduled = objective.options.held_out_values()

    def build(number: int) -> Prefetched:
        # Each builder is asked for rising numbers, and a process has its own copy of the iterator.
        task = next(task for index, task in local_tasks if index == number)
        max_length = config.data.max_length
        return Prefetched.build(objective, sets[task.set_name], task.draws, max_length, scheduled)

    process_count = prefetch_process_count(config.execution, hardware.device)
    sums = _Sums(objective, list(sets), hardware.device)
    with (
        closing(Prefetcher(build, process_count, end=local_count)) as prefetcher,
        evaluating(objective, hardware),
    ):
        batches = (
            prefetcher.get(number).finish(objective).to(hardware.device)
            for number in range(local_count)
        )
        for tasks in rounds():
            between_batches()
            local = zip(tasks[group.rank :: group.size], batches, strict=False)
            for task, batch, outcome in _outcomes(objective, local, hardware, group, config.seed):
                sums.add(task, batch, outcome)
    totals = sums.over_workers(group)
    if objective.token_term in (terms := list(objective.held_out_weights)):
        for name, part in totals.items():
            token_count = part["counts"][terms.index(objective.token_term)]
            part["bytes"] = token_count * _bytes_per_token(sets[name])
    predictions = sums.predictions_over_workers(group)
    parts = list(totals.values())
    together = {key: torch.stack([part[key] for part in parts]).sum(dim=0) for key in parts[0]}
    metrics = _metrics(objective, together, "eval/", list(chain(*predictions.values())))
    for name in filter(None, totals):
        metrics |= _metrics(objective, totals[name], f"eval/{name}/", predictions[name])
    return metrics


def _bytes_per_token(examples: ExampleSet) -> float:
    """It is NaN for a folder that an earlier release has prepared, which counts no bytes."""
    counts = examples.corpus.counts
    return ratio(counts["bytes"], counts["tokens_of_bytes"]) or math.nan


def metric_names(objective: Objective, set_names: list[str]) -> list[str]:
    """The names of the metrics that `evaluate` returns, without running the model."""
    totals = _Sums(objective, [""], torch.device("cpu")).totals[""]
    ones = {name: torch.ones_like(total) for name, total in totals.items()}
    prefixes = ["eval/", *(f"eval/{name}/" for name in set_names if name)]
    return [name for prefix in prefixes for name in _metrics(objective, ones, prefix)]


class _Task(NamedTuple):
    """One micro-batch of held-out examples."""

    number: int
    set_name: str
    draws: Draws
    pool: range  # The numbers of the tasks whose examples compete with this one's.


def _rounds(
    config: Config, objective: Objective, sets: Mapping[str, ExampleSet], worker_count: int
) -> Iterator[list[_Task]]:
    """The micro-batches of all sets, in rounds. A round has whole pools, and a few per worker."""
    size, count = config.micro_batch_size, 0
    tasks: list[_Task] = []
    for name, examples in sets.items():
        draws = evaluation_draws(config.seed, len(examples), config.data.eval_max_examples)
        for pool in _pools(config, objective, draws):
            if len(tasks) >= ROUNDS_BETWEEN_CALLS * worker_count:
                yield tasks
                tasks = []
            numbers = range(count, count + math.ceil(len(pool) / size))
            tasks += [
                _Task(number, name, pool[index * size : (index + 1) * size], numbers)
                for index, number in enumerate(numbers)
            ]
            count = numbers.stop
    yield tasks


class _Sums:
    """The sums of each set. Those that the device computes stay there until the end."""

    def __init__(self, objective: Objective, set_names: list[str], device: torch.device) -> None:
        self.objective, self.device = objective, device
        term_count = len(objective.held_out_weights)
        sizes = {"examples": 1, "losses": term_count, "counts": term_count}
        sizes |= objective.statistic_sizes()
        self.message = torch.zeros(len(set_names), sum(sizes.values()), dtype=torch.float64)
        self.totals = {
            name: dict(zip(sizes, row.split(list(sizes.values())), strict=True))
            for name, row in zip(set_names, self.message, strict=True)
        }
        self.on_device: dict[tuple[str, str], torch.Tensor] = {}
        self.predictions: list[tuple[int, str, list[Any]]] = []  # With each task's number and set.

    def add(self, task: _Task, batch: Batch, outcome: Outcome) -> None:
        totals, terms = self.totals[task.set_name], self.objective.held_out_weights
        totals["examples"] += len(task.draws)
        totals["counts"] += torch.tensor([batch.counts[term] for term in terms])
        losses = [outcome.summed_losses[term].to(self.device).double().sum() for term in terms]
        values = {"losses": torch.stack(losses), **self.objective.statistics(batch, outcome)}
        for name, value in values.items():
            key = (task.set_name, name)
            self.on_device[key] = self.on_device.get(key, 0) + value.to(self.device).double()
        if self.objective.score_names:
            found = self.objective.predictions(batch, outcome)
            self.predictions.append((task.number, task.set_name, found))

    def over_workers(self, group: Group) -> dict[str, dict[str, torch.Tensor]]:
        for (set_name, name), value in self.on_device.items():
            self.totals[set_name][name] += value.cpu()
        group.sum_in_place({"evaluation": self.message})
        return self.totals

    def predictions_over_workers(self, group: Group) -> dict[str, list[Any]]:
        by_set: dict[str, list[Any]] = {name: [] for name in self.totals}
        if self.objective.score_names:
            for _, name, found in sorted(chain(*group.gather_values("labels", self.predictions))):
                by_set[name] += found
        return by_set


def _metrics(
    objective: Objective,
    totals: dict[str, torch.Tensor],
    prefix: str,
    predictions: Sequence[Any] = (),
) -> dict[str, float]:
    terms = list(objective.held_out_weights)
    counts = {term: int(totals["counts"][index]) for index, term in enumerate(terms)}
    losses = {
        term: ratio(totals["losses"][index], counts[term]) for index, term in enumerate(terms)
    }
    others = objective.metrics(totals, counts) | dict.fromkeys(objective.score_names, math.nan)
    if predictions:
        others |= objective.scores(*zip(*predictions, strict=True))
    if (term := objective.token_term) and totals.get("bytes", 0) > 0:
        others["loss_per_byte"] = losses[term] * counts[term] / float(totals["bytes"])
    if not all(map(math.isfinite, losses.values())):
        others = dict.fromkeys(others, math.nan)  # NaN logits would still give an accuracy.
    metrics = {
        "loss": sum(objective.held_out_weights[term] * losses[term] for term in terms),
        **{f"loss/{term}": losses[term] for term in terms},
        **others,
        "examples": int(totals["examples"]),
        **{f"count/{term}": counts[term] for term in terms},
    }
    return {prefix + name: value for name, value in metrics.items()}


def _pools(config: Config, objective: Objective, draws: Draws) -> Iterator[Draws]:
    """The groups of examples that must be evaluated together."""
    if isinstance(objective, CoupledObjective):
        # A pool has as many negatives as a training batch. Neighbours go into different pools.
        count = math.ceil(len(draws) / final_value(config.train.batch_size))
        return (draws[first::count] for first in range(count))
    size = config.micro_batch_size
    return (draws[start : start + size] for start in range(0, len(draws), size))


def _outcomes(
    objective: Objective,
    local: Iterable[tuple[_Task, Batch]],
    hardware: Hardware,
    group: Group,
    seed: int,
) -> Iterator[tuple[_Task, Batch, Outcome]]:
    """The model's outcome for each of this worker's tasks in one round."""
    if not isinstance(objective, CoupledObjective):
        yield from ((task, batch, objective.forward(batch)) for task, batch in local)
        return
    local = list(local)
    batches = {task.number: batch for task, batch in local}

    def encode(view: str, number: int) -> Tensor:
        # Every evaluation of a run draws the same dropout masks, whichever worker has the batch.
        hardware.seed_dropout(torch_seed(seed, f"held-out dropout of {view}", number))
        return objective.encode_held_out(batches[number], view)

    parts = {view: {number: encode(view, number) for number in batches} for view in objective.views}
    embeddings, slices = gather_views(parts, group, "held out", next(objective.parameters()))
    extras, extra_slices = gather_extras(objective, batches, group, hardware.device)
    gathered, slices = embeddings | extras, slices | extra_slices
    for task, batch in local:
        of_pool, task_rows = {}, {}
        for name, rows in slices.items():
            start, mine = rows[task.pool[0]].start, rows[task.number]
            of_pool[name] = gathered[name][start : rows[task.pool[-1]].stop]
            task_rows[name] = slice(mine.start - start, mine.stop - start)
        yield task, batch, objective.unrounded_loss(batch, of_pool, task_rows)


def warning_about(objective: Objective, held_out: dict[str, float]) -> str | None:
    return objective.warning({name.removeprefix("eval/"): v for name, v in held_out.items()})
