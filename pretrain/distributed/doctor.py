"""Reporting what is installed, and proving that two workers can add."""

from __future__ import annotations

import importlib.metadata
import platform
import sys

from pretrain import __version__
from pretrain.distributed.build import installed_version
from pretrain.distributed.cores import usable_core_count
from pretrain.distributed.joining import join_group
from pretrain.distributed.launch import Placement, launch, run_module
from pretrain.errors import PretrainError


def run_doctor() -> None:
    import torch

    from pretrain.distributed.horovod_group import import_horovod

    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    _report("horovod-pretrain", __version__)
    _report("python", f"{platform.python_version()} ({sys.executable})")
    for package in ("torch", "transformers", "tokenizers", "tensorboard"):
        _report(package, importlib.metadata.version(package))
    _report("cores", str(usable_core_count()))
    _report("GPUs", ", ".join(gpus) or "none")
    _report("horovod", installed_version() or "not installed")
    hvd = import_horovod()
    parts = {"Gloo": hvd.gloo_built, "NCCL": hvd.nccl_built, "MPI": hvd.mpi_built}
    _report("built with", ", ".join(name for name, built in parts.items() if built()))
    if gpus and not hvd.nccl_built():
        _report("note", "several GPUs need NCCL. Run: pretrain install-horovod --nccl")
    if launch(Placement(2), run_module(__name__)):
        raise PretrainError("two workers could not sum a tensor. Run: pretrain install-horovod")


def _report(name: str, value: str) -> None:
    print(f"{name:<18}{value}", flush=True)


def _sum_on_this_worker() -> None:
    import torch

    group = join_group()
    devices = ["cpu"]
    if torch.cuda.device_count() >= group.local_size:
        torch.cuda.set_device(group.local_rank)
        devices.append("cuda")
    for device in devices:
        tensor = torch.full((1000,), group.rank + 1.0, device=device)
        group.sum_in_place({device: tensor})
        if not bool((tensor == 3).all()):
            sys.exit(f"worker {group.rank} summed 1 and 2 on the {device} and got {tensor[0]}")
        if group.rank == 0:
            _report("allreduce", f"ok: 1 + 2 = {tensor[0]:.0f} on {group.size} workers ({device})")


if __name__ == "__main__":
    _sum_on_this_worker()
