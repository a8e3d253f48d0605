"""The cores and the GPU of a worker whose launcher has already divided the node."""

import os
import socket
from types import SimpleNamespace

import pytest
import torch

from pretrain.config.schema import ExecutionConfig
from pretrain.errors import SettingError
from pretrain.training import hardware


def first_of(count, values, **more):
    """Worker 0 of `count` on this host. `values` is what it gathers from all the workers."""
    place = {"rank": 0, "local_rank": 0, "size": len(values), "local_size": count}
    return SimpleNamespace(**place, gather_values=lambda *_: values, **more)


@pytest.mark.parametrize(
    ("masks", "cpus_per_task", "quota", "threads"),
    [
        ([range(8 * n, 8 * n + 8) for n in range(8)], "8", None, 8),
        ([range(8 * n, 8 * n + 8) for n in range(8)], "", None, 8),
        ([range(16), range(16), range(16, 32), range(16, 32)], "", None, 8),
        ([range(64)] * 2, "", None, 32),
        ([range(64)] * 2, "8", None, 8),
        ([range(1), range(1, 2)], "8", None, 1),
        ([range(8), range(8, 16)], "", 8, 4),
    ],
    ids=["srun -c 8", "own cores", "sockets", "unbound", "unbound -c 8", "inherited -c", "quota"],
)
def test_cores_are_divided_only_once(monkeypatch, masks, cpus_per_task, quota, threads):
    elsewhere = [["other-host", [99]]] * len(masks)
    workers = [*([socket.gethostname(), list(mask)] for mask in masks), *elsewhere]
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", str(len(workers)))
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", cpus_per_task)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(masks[0]))
    for module in ("pretrain.resources", "pretrain.training.hardware"):
        monkeypatch.setattr(f"{module}.cpu_quota", lambda *_: quota)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    group = first_of(len(masks), workers)
    assert hardware.claim_hardware(ExecutionConfig(device="cpu"), group).threads == threads


def test_workers_that_each_see_only_their_own_gpu_do_not_share_one(monkeypatch):
    """This is what `srun --gpus-per-task=1` gives."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="2"))
    execution = ExecutionConfig(device="cuda", precision="bf16", threads=1)
    group = first_of(3, [[n, str(n)] for n in range(3)], has_nccl=True, shares_gpus=False)
    group.rank = group.local_rank = 2
    assert hardware.claim_hardware(execution, group).device == torch.device("cuda", 0)
    assert not group.shares_gpus
    group.has_nccl = False
    with pytest.raises(SettingError, match="install-horovod --nccl"):
        hardware.claim_hardware(execution, group)
