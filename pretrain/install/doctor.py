"""Loads the installed Horovod, and reports the versions of everything that a run needs."""

import importlib.metadata
import platform
import sys
from typing import Any

from pretrain import __version__
from pretrain.errors import PretrainError, first_line
from pretrain.install.build import installed_version
from pretrain.resources import usable_core_count


def import_horovod() -> Any:
    import torch

    try:
        hvd = importlib.import_module("horovod.torch")
        hvd.init  # noqa: B018 - without its compiled library, the import only prints a warning.
    except (ImportError, OSError, AttributeError) as error:
        flag = " --force" if installed_version() else ""
        raise PretrainError(
            f"Horovod does not load with torch {torch.__version__} ({first_line(error)}). "
            f"To build it, run: pretrain install-horovod{flag}"
        ) from error
    return hvd


def report_installation() -> None:
    import torch

    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    report("horovod-pretrain", __version__)
    report("python", f"{platform.python_version()} ({sys.executable})")
    for package in ("torch", "transformers", "tokenizers", "tensorboard"):
        report(package, importlib.metadata.version(package))
    report("cores", str(usable_core_count()))
    report("GPUs", ", ".join(gpus) or "none")
    report("horovod", installed_version() or "not installed")
    hvd = import_horovod()
    parts = {"Gloo": hvd.gloo_built, "NCCL": hvd.nccl_built, "MPI": hvd.mpi_built}
    report("built with", ", ".join(name for name, built in parts.items() if built()))
    if gpus and not hvd.nccl_built():
        report("note", "several GPUs need NCCL. Run: pretrain install-horovod --nccl")


def report(name: str, value: str) -> None:
    print(f"{name:<18}{value}", flush=True)
