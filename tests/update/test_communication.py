"""What real workers send in a step, and what happens when a sum goes wrong."""

import pytest
import torch

from benchmarks.disturbing import Run
from pretrain.api import Update
from pretrain.checkpoint.store import Checkpoints
from pretrain.distributed.group import SingleWorker
from pretrain.verify.report import render_table
from support import communication
from support.launching import QUICK_PRETRAIN, TESTS, run_jobs
from support.reference import relative_error
from support.toy_updates import Tokens
from support.workspace import CONTRASTIVE, DROPOUT, ELECTRA, assert_refused

BASE = [*DROPOUT, "execution={precision: fp64, micro_batch_size: 2}"]
OVERLAP, BITWISE = "execution.overlap_allreduce=true", "execution.bitwise=true"
STEPS = {
    "plain": [ELECTRA],
    "overlap": [[*ELECTRA, OVERLAP]],
    "overlap with delays": [[*ELECTRA, OVERLAP], "delays"],
    "shared memory": [ELECTRA, "shared memory"],
    "unreachable memory": [ELECTRA, "unreachable memory"],
    "unknown neighbours": [ELECTRA, "unknown neighbours"],
    "bitwise": [[*ELECTRA, BITWISE]],
    "bitwise in shared memory": [[*ELECTRA, BITWISE], "shared memory"],
    "contrastive": [CONTRASTIVE],
    "contrastive with overlap": [[*CONTRASTIVE, OVERLAP]],
}
VERIFIED = {
    "overlap": [*ELECTRA, OVERLAP],
    "overlap with an idle worker": [OVERLAP, "train.batch_size=3"],
    "overlap in fp16": [OVERLAP, "execution.precision=fp16"],
    "several windows": [*ELECTRA, "train.batch_size=37", "execution.micro_batch_size=1"],
    "automatic precision": ["execution={precision: auto, prefetch_processes: 1}"],
}


def held_out_sets(workspace):
    lines = (workspace.root / "eval.txt").read_text().splitlines()
    files = [workspace.write(f"set{n}.txt", "\n".join(lines[n : n + 2])) for n in range(6)]
    sets = ", ".join(f"s{n}: {{files: {path}}}" for n, path in enumerate(files))
    return {
        "small sets": [f"data.eval={{{sets}}}"],
        "one pool": [*CONTRASTIVE, workspace.data("pairs.jsonl"), "train.batch_size=17"],
        "many pools": [*CONTRASTIVE, "objective.pairs=dropout", workspace.data("train.txt")],
    }


@pytest.fixture(scope="module")
def results(shared_workspace):
    config = shared_workspace.config_file
    jobs = {
        name: ["communication.two_steps", config, [*BASE, *settings], *disturbance]
        for name, (settings, *disturbance) in STEPS.items()
    }
    jobs |= {
        f"verify {n}": ["faults.verify_with", None, config, [*BASE, *s]]
        for n, s in VERIFIED.items()
    }
    for name, settings in held_out_sets(shared_workspace).items():
        jobs[name] = ["communication.evaluated_rows", config, [*BASE, *settings]]
    jobs["partly summed"] = ["communication.partly_summed", config, []]
    jobs["partly summed integers"] = ["communication.partly_summed", config, [BITWISE]]
    jobs["reentrant"] = ["communication.reentrant_backward"]
    jobs["broadcast"] = ["communication.broadcast_bytes"]
    return run_jobs(3, jobs, shared_workspace.root / "jobs")


def test_a_step_has_one_small_allreduce_before_the_gradient_and_one_after(results):
    assert results["plain"][0]["calls"] == ["counts", "end of backward", "gradient", "outcome"]
    assert results["bitwise"][0]["calls"] == ["counts", "end of backward", "fixed point", "outcome"]
    coupled = ["embeddings shapes", "embeddings", "embeddings gradient"]
    hashes = ["extras shapes", "extras"]  # They tell which texts are duplicates.
    assert results["contrastive"][0]["calls"][:-3] == [*hashes, "counts", *coupled]


def test_a_broadcast_gives_every_worker_the_bytes_of_worker_0(results):
    assert results["broadcast"] == [[0, 255, 7]] * 3


def test_a_loop_that_asks_for_overlap_also_runs_in_a_single_process():
    weight = torch.nn.Parameter(torch.ones(2))
    update = Update([weight], SingleWorker(), {"term": 1.0}, max_norm=None, overlap=True)
    update.compute([Tokens(1)], lambda _: {"term": 3 * weight.sum()})
    assert weight.grad.tolist() == [3, 3]


def test_the_logged_tokens_are_those_of_the_whole_batch(shared_workspace, results):
    trainer = communication._trainer(SingleWorker(), shared_workspace.config_file, [])
    rows = [trainer.plan.train_examples.rows(trainer.plan.step(step).draws()) for step in (1, 2)]
    expected = sum(each.attention_mask.sum() for each in rows)
    assert [rank["tokens"] for rank in results["plain"]] == [expected] * 3


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("overlap", "plain"),
        ("shared memory", "plain"),
        ("unreachable memory", "plain"),
        ("unknown neighbours", "plain"),
        ("contrastive with overlap", "contrastive"),
    ],
)
def test_every_way_of_summing_gives_the_same_step_on_all_workers(results, name, plain):
    first, *others = (rank["weights"] for rank in results[name])
    assert relative_error(first, results[plain][0]["weights"]) < 1e-14
    assert [relative_error(weights, first) for weights in others] == [0, 0]


def test_overlap_sends_buckets_early_and_timing_changes_no_bit(results):
    calls = results["overlap"][0]["calls"]
    assert len(calls[1 : calls.index("end of backward")]) > 5
    assert calls[calls.index("end of backward") + 1 :] == ["outcome"]
    delayed, usual = (results[name][0]["weights"] for name in ("overlap with delays", "overlap"))
    assert all(torch.equal(delayed[name], usual[name]) for name in usual)


def test_shared_memory_replaces_the_allreduce_only_if_all_workers_can_open_it(results):
    assert "gradient" not in results["shared memory"][0]["calls"]
    assert all("gradient" in rank["calls"] for rank in results["unreachable memory"])
    shared, usual = (
        results[name][0]["weights"] for name in ("bitwise in shared memory", "bitwise")
    )
    assert relative_error(shared, usual) == 0


@pytest.mark.parametrize("name", VERIFIED)
def test_verify_passes(results, name):
    assert results[f"verify {name}"][0]["passed"], render_table(results[f"verify {name}"][0])


def test_overlap_is_refused_where_it_would_be_wrong(workspace, results):
    assert "execution.overlap_allreduce: this objective adds" in results["reentrant"][0]
    assert_refused(workspace.run("train", OVERLAP, BITWISE), "execution.overlap_allreduce")


@pytest.mark.parametrize("name", ["partly summed", "partly summed integers"])
def test_a_partly_summed_gradient_is_applied_on_no_worker(results, name):
    for message, step, is_unchanged in results[name]:
        assert "the workers hold different gradients" in message
        assert (step, is_unchanged) == (1, True)


@pytest.mark.parametrize("name", ["small sets", "one pool", "many pools"])
def test_evaluation_is_spread_over_all_workers(shared_workspace, results, name):
    settings = [*BASE, *held_out_sets(shared_workspace)[name]]
    expected, row_count = communication.evaluated_rows(
        SingleWorker(), shared_workspace.config_file, settings
    )
    metrics, row_counts = zip(*results[name], strict=True)
    assert list(metrics) == [pytest.approx(expected, rel=1e-12)] * 3
    assert sum(row_counts) == row_count
    assert max(row_counts) < 0.45 * row_count


def test_an_elastic_job_prints_a_persistent_error_and_ends(workspace):
    objective = "objective.name=support.communication:FailsToSum"
    settings = [objective, "train={steps: 50, batch_size: 4}", "execution.micro_batch_size=2"]
    flags = ["--min-np", 2, "-H", "localhost:1,127.0.0.2:1"]
    command = [*QUICK_PRETRAIN, *workspace.arguments("train", "out", *settings), *flags]
    with Run(command, workspace.root / "out", cwd=TESTS) as run:
        assert run.finish() == 1
        *earlier, last = (line for line in run.output.splitlines() if "none was lost" in line)
    assert len(earlier) == 2
    assert all("Mismatched ALLREDUCE tensor shapes" in line for line in (*earlier, last))
    assert last.startswith("error: ")
    assert Checkpoints(workspace.root / "out").steps() == [2]
