"""Compares real Horovod workers with one device. It uses SGD, because Adam hides a wrong scale."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from support.launching import run_jobs
from support.reference import relative_error, single_device_step, stock_networks
from support.workspace import OBJECTIVES

TOLERANCES = {"fp64": 1e-10, "fp32": 1e-5}
NEVER_REACHED = 1e6


@dataclass(frozen=True)
class Situation:
    batch_size: int = 11
    micro_batch_size: int = 2
    max_norm: float = 0.05
    corpus: str = "train.txt"
    normalization: str = "global"

    @property
    def learning_rate(self):
        """It is large enough that float32 rounding of the weights does not hide the change."""
        return 0.1 if self.max_norm == NEVER_REACHED else 10.0


SITUATIONS = {
    "clip fires": Situation(),
    "clip does not fire": Situation(max_norm=NEVER_REACHED),
    "5 micro-batches, the last short": Situation(batch_size=13, micro_batch_size=3),
    "idle workers": Situation(batch_size=4, micro_batch_size=4),
    "2 examples": Situation(batch_size=2, micro_batch_size=1),
    "some micro-batches have no masked token": Situation(corpus="half-unknown.txt"),
    "no masked token": Situation(corpus="unknown.txt"),
    "local": Situation(batch_size=13, micro_batch_size=3, normalization="local"),
    "local without clip": Situation(max_norm=NEVER_REACHED, normalization="local"),
    "local with empty means": Situation(11, 1, corpus="half-unknown.txt", normalization="local"),
}
CASES = list(itertools.product(OBJECTIVES, TOLERANCES, SITUATIONS))
TOYS = {
    "global mean": ["toy_updates.uneven_counts", "global"],
    "local mean": ["toy_updates.uneven_counts", "local"],
    "norms": ["toy_updates.norms_three_and_four"],
    "partly used": ["toy_updates.partly_used_parameters"],
    "overflow": ["toy_updates.overflow_on_one_worker"],
    "gather": ["toy_updates.gathered_rows"],
    "local gather": ["toy_updates.gather_with_an_empty_worker_under_local"],
    "nan": ["toy_updates.nan_on_one_worker"],
}


def overrides(workspace, objective, precision, situation):
    situation = SITUATIONS[situation]
    return [
        *OBJECTIVES[objective],
        f"execution.precision={precision}",
        f"execution.micro_batch_size={situation.micro_batch_size}",
        f"data.train={workspace.root / situation.corpus}",
        f"optimizer.lr={situation.learning_rate}",
        f"train.batch_size={situation.batch_size}",
        f"train.max_grad_norm={situation.max_norm}",
        f"train.loss_normalization={situation.normalization}",
    ]


@pytest.fixture(scope="module")
def observed(shared_workspace):
    unknown = "".join("zzz " * length + "\n" for length in range(1, 31))
    known = (shared_workspace.root / "train.txt").read_text()
    # A corpus without any known token is refused, so it has one, which the steps do not draw.
    shared_workspace.write("unknown.txt", unknown * 30 + "ba\n")
    shared_workspace.write("half-unknown.txt", unknown + known)
    jobs = {
        str(case): [
            "jobs.observed_steps",
            shared_workspace.config_file,
            overrides(shared_workspace, *case),
        ]
        for case in CASES
    }
    return {
        2: run_jobs(2, jobs, shared_workspace.root / "two"),
        3: run_jobs(3, jobs | TOYS, shared_workspace.root / "three"),
    }


def global_batch(workspace, case, step, steps_by_rank):
    """The batch that `inspect` saves, which the workers must have covered exactly once."""
    path = workspace.root / "batch.npz"
    result = workspace.run("inspect", *overrides(workspace, *case), "--step", step, "--save", path)
    assert result.status == 0, result.stderr
    batch = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    seen = [row for local in steps_by_rank for row in local["rows"]]
    batch["corrupted_ids"] = batch["input_ids"].clone()
    for row, length in enumerate(batch["attention_mask"].sum(dim=1)):
        wanted = [batch[name][row, :length].tolist() for name in ("input_ids", "labels")]
        *_, corrupted = seen.pop([other[:2] for other in seen].index(wanted))
        batch["corrupted_ids"][row, :length] = torch.tensor(corrupted)
    assert not seen
    return batch


@pytest.mark.parametrize("worker_count", [2, 3])
@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_workers_take_the_single_device_step(shared_workspace, observed, case, worker_count):
    objective, precision, name = case
    situation, tolerance = SITUATIONS[name], TOLERANCES[precision]
    ranks = observed[worker_count][str(case)]
    assert len(ranks[0]["steps"]) == 2
    for index, step in enumerate(ranks[0]["steps"]):
        steps_by_rank = [rank["steps"][index] for rank in ranks]
        expected = single_device_step(
            stock_networks(ranks[0]["configs"], step["before"]),
            global_batch(shared_workspace, case, index + 1, steps_by_rank),
            situation.learning_rate,
            situation.max_norm,
            situation.micro_batch_size if situation.normalization == "local" else None,
        )
        result = step["result"]
        assert result.loss == pytest.approx(expected["loss"], rel=tolerance, abs=0)
        assert result.term_losses == pytest.approx(expected["terms"], rel=tolerance, abs=0)
        assert result.grad_norm == pytest.approx(expected["norm"], rel=tolerance, abs=0)

        gradient = {n: summed / worker_count for n, summed in step["summed_gradient"].items()}
        change = {n: step["after"][n].double() - step["before"][n].double() for n in gradient}
        if (objective, name) == ("mlm", "no masked token"):
            assert not any(tensor.any() for tensor in [*gradient.values(), *change.values()])
        else:
            assert (expected["norm"] > situation.max_norm) == (situation.max_norm != NEVER_REACHED)
            assert relative_error(gradient, expected["gradient"]) < tolerance
            assert relative_error(change, expected["change"]) < tolerance

        for other in steps_by_rank[1:]:
            assert other["result"] == result
            assert all(torch.equal(other["after"][n], step["after"][n]) for n in gradient)


def test_the_situations_cover_idle_workers_and_uneven_token_counts(observed):
    def first_steps(situation):
        return [rank["steps"][0] for rank in observed[3][str(("rtd", "fp64", situation))]]

    assert [len(step["rows"]) for step in first_steps("idle workers")] == [4, 0, 0]
    assert first_steps("no masked token")[0]["result"].counts["mlm"] == 0
    tokens = [sum(len(row[0]) for row in step["rows"]) for step in first_steps("clip fires")]
    assert len(set(tokens)) == 3


def test_uneven_workers_give_the_token_mean(observed):
    mean = (1 * 1 + 7 * 2 + 100 * 3) / 108
    assert observed[3]["global mean"] == [pytest.approx((mean, mean), rel=1e-14)] * 3


def test_local_normalization_gives_the_mean_of_means(observed):
    assert observed[3]["local mean"] == [pytest.approx((2, 2), rel=1e-14)] * 3


def test_one_norm_covers_all_tensors_and_a_tied_one_once(observed):
    assert observed[3]["norms"] == [pytest.approx((5, 0.6, 0.8), rel=1e-14)] * 3


def test_parameter_that_no_worker_used_gets_no_weight_decay(observed):
    assert observed[3]["partly used"] == [pytest.approx((-0.5, -0.5, 1.0))] * 3


def test_overflow_on_one_worker_makes_all_repeat_the_step_at_a_lower_scale(observed):
    assert observed[3]["overflow"] == [(4, 2.0**12, pytest.approx(3.0))] * 3


def test_nan_on_one_worker_leaves_no_gradient_on_any(observed):
    assert observed[3]["nan"] == [(False, None, 4.0)] * 3


def test_gather_sums_each_rows_gradient_over_all_workers(observed):
    rows = [1, 1, 1, 2]
    assert observed[3]["gather"] == [
        (rows, (0, 3), [0, 6, 12]),
        (rows, (3, 4), [18]),
        (rows, (4, 4), None),
    ]


def test_empty_worker_joins_the_gathers_backward_pass_under_local(observed):
    assert observed[3]["local gather"] == [pytest.approx((4 + 4 + 0) / 3)] * 3
