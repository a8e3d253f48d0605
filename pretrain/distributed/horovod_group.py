"""The collectives, through Horovod."""

from __future__ import annotations

import importlib
import json
import os
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pretrain.errors import PretrainError, first_line

POLL_SECONDS = 0.0005
# Horovod reads these in hvd.init(), so they take effect under a plain horovodrun too.
DEFAULT_SETTINGS = {
    # The background thread exchanges a message every cycle, even when idle. At the default of 1 ms
    # it takes a fifth of a core. A collective waits about one cycle, which on a GPU is the dearer.
    "HOROVOD_CYCLE_TIME": "1" if torch.cuda.device_count() else "5",
    # Fusion makes the order of addition depend on timing, and our gradient is one buffer already.
    "HOROVOD_FUSION_THRESHOLD": "0",
    # Workers that start over 30 s apart, as on a cold network file system, abort otherwise.
    "HOROVOD_GLOO_TIMEOUT_SECONDS": "600",
    # One worker may be saving or preparing data while the others wait.
    "HOROVOD_STALL_CHECK_TIME_SECONDS": "600",
}


class WorkerLostError(PretrainError):
    """Another worker failed first, and has the cause."""


def import_horovod() -> Any:
    try:
        hvd = importlib.import_module("horovod.torch")
        hvd.init  # noqa: B018 - without its compiled library, the import only prints a warning.
    except (ImportError, OSError, AttributeError) as error:
        raise PretrainError(
            f"Horovod does not load with torch {torch.__version__} ({first_line(error)}). "
            "Build it: pretrain install-horovod"
        ) from error
    return hvd


class HorovodGroup:
    def __init__(self) -> None:
        for name, value in DEFAULT_SETTINGS.items():
            os.environ.setdefault(name, value)
        self.hvd = import_horovod()
        self.hvd.init()
        self.rank: int = self.hvd.rank()
        self.size: int = self.hvd.size()
        self.local_rank: int = self.hvd.local_rank()
        self.local_size: int = self.hvd.local_size()
        self.has_nccl = bool(self.hvd.nccl_built())

    def sum_in_place(self, tensors: Mapping[str, Tensor]) -> None:
        buffers = {n: t if self.has_nccl else t.cpu() for n, t in tensors.items()}
        handles = [
            self._call(self.hvd.allreduce_async_, buffer, name=name, op=self.hvd.Sum)
            for name, buffer in buffers.items()
        ]
        for name, handle in zip(buffers, handles, strict=True):
            self._wait(handle)
            if buffers[name] is not tensors[name]:
                tensors[name].copy_(buffers[name])

    def gather_values(self, name: str, value: Any) -> list[Any]:
        line = torch.frombuffer(bytearray(json.dumps(value).encode() + b"\n"), dtype=torch.uint8)
        lines = self._wait(self._call(self.hvd.allgather_async, line, name=name))
        return [json.loads(line) for line in lines.numpy().tobytes().splitlines()]

    def _wait(self, handle: int) -> Any:
        # hvd.synchronize alone would spin on a core, and hold off signal handlers.
        while not self.hvd.poll(handle):
            time.sleep(POLL_SECONDS)
        return self._call(self.hvd.synchronize, handle)

    def _call(self, function: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except self.hvd.HorovodInternalError as error:
            raise WorkerLostError(
                f"worker {self.rank} lost contact with the others ({first_line(error)}). "
                "Look for the first worker's error above."
            ) from error
