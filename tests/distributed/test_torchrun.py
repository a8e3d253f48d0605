"""Workers that torchrun has started, which use torch.distributed."""

import pytest

from benchmarks.job import torchrun_command
from support.launching import run_process
from support.workspace import DROPOUT, ELECTRA, read_metrics, read_weights

BROADCAST = """
import os, torch
from pretrain.distributed.environment import join_group

group = join_group()
data = torch.tensor([0, 255, 7], dtype=torch.uint8) + group.rank
group.broadcast("bytes", data)
print(f"{data.tolist()} on {os.environ['GLOO_SOCKET_IFNAME']}")
"""


def torchrun(worker_count, *arguments):
    return run_process([*torchrun_command(worker_count), *arguments])


def test_a_broadcast_gives_every_worker_the_bytes_of_worker_0(workspace):
    result = torchrun(2, workspace.write("broadcast.py", BROADCAST))
    assert (result.status, result.stdout.count("[0, 255, 7] on lo")) == (0, 2), result.stderr


def test_torchrun_continues_a_run_with_the_single_device_update(workspace):
    settings = [*ELECTRA, *DROPOUT, "execution.precision=fp64", "train.max_grad_norm=0.5"]
    folder = workspace.train("out", *settings)
    arguments = workspace.arguments("train", "out", *settings, "train.steps=5")
    result = torchrun(3, "-m", "pretrain", *arguments)
    assert result.status == 0, result.stderr
    assert result.stdout.count("on 3 workers") == 1
    one = workspace.train("one", *settings, "train.steps=5")
    assert read_metrics(folder) == [pytest.approx(row, rel=1e-10) for row in read_metrics(one)]
    assert read_metrics(folder)[-1]["grad_norm"] > 0.5
    expected = read_weights(one / "export")
    for name, tensor in read_weights(folder / "export").items():
        assert (tensor - expected[name]).abs().max() < 1e-10
