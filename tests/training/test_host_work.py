"""A worker builds its own share of a step, and the examples are those of release 0.2.0."""

import json
import os
import signal
import socket
from contextlib import closing
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from pretrain.data.examples.base import padded_length
from pretrain.data.sampler import order
from pretrain.data.sampler.order import MixComponent
from pretrain.data.store import arrays
from pretrain.distributed.group import SimulatedGroup
from pretrain.errors import PretrainError
from pretrain.objectives.mlm.objective import MaskedLanguageModel
from pretrain.training.batches import StepBatches
from pretrain.training.plan import plan_with
from pretrain.training.prefetch import Prefetcher
from support import recorded_batches as recorded
from support.launching import TESTS
from support.transformers_steps import trainer_for
from support.workspace import CONTRASTIVE, DROPOUT, ELECTRA, read_metrics

HASHES = json.loads((TESTS / "fixtures/batches-0.2.0.json").read_text())


@pytest.fixture(scope="module")
def corpora(shared_workspace):
    recorded.write_corpora(shared_workspace)
    return shared_workspace


@pytest.mark.parametrize("source", recorded.SOURCES)
@pytest.mark.parametrize("case", recorded.CASES)
def test_examples_and_masks_are_the_released_ones(corpora, case, source):
    plan = recorded.plan_for(corpora, case, source)
    assert recorded.hash_of_steps(plan, worker_count=5) == HASHES[f"{case}, {source}"]


def with_batch_size(plan, batch_size):
    config = plan.inputs.config.with_values({"train.batch_size": batch_size})
    return plan_with(replace(plan.inputs, config=config), None)


def batches_of(plan, batch_size, worker_count):
    timeline, group = with_batch_size(plan, batch_size).timeline, SimulatedGroup(worker_count)
    return StepBatches(timeline, plan.inputs.build_objective(), group)


@pytest.mark.parametrize("source", ["many files", "mix"])
@pytest.mark.parametrize(
    "case", ["blocks", "lines", "nsp", "contrastive spans", "contrastive records"]
)
def test_a_share_of_a_huge_batch_draws_one_window_and_opens_few_files(
    corpora, monkeypatch, case, source
):
    batches = batches_of(recorded.plan_for(corpora, case, source), 3 * 100_000, 100_000)
    drawn, draws_at = [], order.draws_at
    monkeypatch.setattr(order, "draws_at", lambda p, *a: drawn.append(len(p)) or draws_at(p, *a))
    arrays.open_file.cache_clear()
    assert [len(m.rows) for m in batches.for_step(9).micro_batches] == [3]
    assert drawn == [16 * 3]
    # A row reads at most four files of its own shard, and four of another document's.
    assert 0 < arrays.open_file.cache_info().misses <= 3 * 8


@pytest.mark.parametrize("batch_size", [1, 47, 48, 49, 200])
def test_micro_batches_do_not_depend_on_the_worker_count(corpora, batch_size):
    sampler = with_batch_size(recorded.plan_for(corpora, "nsp", "mix"), batch_size).step(3).sampler

    def micro_batches(worker_count):
        shares = [sampler.assignments(rank, worker_count) for rank in range(worker_count)]
        return sorted((each.number, each.rows.tolist()) for share in shares for each in share)

    on_one = micro_batches(1)
    assert [number for number, _ in on_one] == list(range(-(-batch_size // 3)))
    assert sorted(row for _, rows in on_one for row in rows) == list(range(batch_size))
    assert all(micro_batches(count) == on_one for count in (2, 3, 7, 64, 100))


def test_workers_get_equal_counts_and_similar_loads_from_a_large_batch(corpora):
    plan = recorded.plan_for(corpora, "lines", "one file")
    sampler = with_batch_size(plan, 3 * 64).step(1).sampler
    shares = [sampler.assignments(rank, 8) for rank in range(8)]
    loads = [sum(plan.train_examples.lengths(m.draws).max() for m in share) for share in shares]
    assert list(map(len, shares)) == [8] * 8
    assert max(loads) < 1.3 * np.mean(loads)


def test_part_of_a_mixed_batch_is_that_part_of_the_whole():
    mix = [MixComponent(f"c{n}", 1 + 37 * n, 0.001 + n % 7) for n in range(200)]
    data_order = order.DataOrder(1, order.streams_of(0, mix))
    whole, part = data_order.draws(10**10, 999), data_order.draws(10**10 + 500, 64)
    assert np.array_equal(part.indices, whole.indices[500:564])
    assert np.array_equal(part.keys, whole.keys[500:564])


def test_a_folder_that_cannot_take_a_joined_index_gives_the_same_examples(workspace, monkeypatch):
    recorded.write_corpora(workspace)
    access = os.access
    monkeypatch.setattr(os, "access", lambda p, mode: "shards" not in str(p) and access(p, mode))
    plan = recorded.plan_for(workspace, "nsp", "many files")
    assert recorded.hash_of_steps(plan, 1) == HASHES["nsp, many files"]
    assert not list(workspace.root.rglob("joined-*"))


@pytest.mark.parametrize(("max_length", "most"), [(5, 1), (128, 8), (500, 12), (8192, 20)])
def test_lengths_are_padded_to_a_few_sizes(max_length, most):
    padded = {length: padded_length(length, max_length) for length in range(1, max_length + 1)}
    assert len(set(padded.values())) <= most
    assert all(n <= size <= min(max_length, max(n + 15, 1.5 * n)) for n, size in padded.items())


@pytest.mark.parametrize("objective", [ELECTRA, CONTRASTIVE], ids=["rtd", "contrastive"])
def test_processes_build_what_a_thread_builds_and_end_with_the_run(workspace, objective):
    settings = [*objective, *DROPOUT, workspace.with_eval, "train.steps=5"]
    before = set(psutil.Process().children())
    by_thread, by_processes = (
        read_metrics(workspace.train(f"out{n}", *settings, f"execution.prefetch_processes={n}"))
        for n in (0, 2)
    )
    assert by_processes == by_thread
    assert set(psutil.Process().children()) <= before


def test_a_building_process_outlives_stop_signals_and_its_death_is_explained(workspace):
    before = set(psutil.Process().children())
    trainer = trainer_for(workspace, "execution.prefetch_processes=2")
    with socket.create_server(("127.0.0.1", 0)):
        trainer.take_step()
    trainer.take_step()
    children = set(psutil.Process().children()) - before
    assert [child.net_connections("inet") for child in children] == [[], []]
    for child, number in product(children, (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)):
        child.send_signal(number)
    assert all(trainer.take_step().is_finite for _ in range(5))
    children.pop().kill()
    with pytest.raises(PretrainError, match=r"execution\.prefetch_processes"):
        [trainer.batches.for_step(step) for step in (100, 101)]
    trainer.close()
    assert set(psutil.Process().children()) <= before


def test_an_error_in_a_building_process_reaches_the_worker():
    with closing(Prefetcher(lambda number: 1 / number, 1, end=2)) as prefetcher:
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            prefetcher.get(0)
        assert prefetcher.get(1) == 1


class Stateful(MaskedLanguageModel):
    def make_batch(self, rows):
        batch = super().make_batch(rows)
        batch.extras["seen"] = torch.tensor([os.getpid(), next(self.parameters()).norm().item()])
        return batch


class Pure(Stateful):
    prefetches_batches = True


class ChildOfPure(Pure):
    pass


@pytest.mark.parametrize(
    ("name", "is_ahead"), [("Stateful", False), ("Pure", True), ("ChildOfPure", False)]
)
def test_an_own_make_batch_runs_ahead_only_if_it_says_so(workspace, name, is_ahead):
    objective = f"objective.name={Path(__file__).stem}:{name}"
    trainer = trainer_for(workspace, objective, "execution.prefetch_processes=1")
    trainer.take_step()
    process, weights = trainer.batches.for_step(2).micro_batches[0].batch.extras["seen"]
    is_current = weights == next(trainer.objective.parameters()).norm()
    assert (process != os.getpid(), not is_current) == (is_ahead, is_ahead)
    trainer.close()
