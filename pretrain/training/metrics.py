"""metrics.jsonl and TensorBoard, with the same scalars under the same names."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter


def as_json(metrics: Mapping[str, float]) -> str:
    """JSON has no NaN or infinity, so those are null."""
    return json.dumps({name: v if math.isfinite(v) else None for name, v in metrics.items()})


class MetricsLog:
    def __init__(self, output_dir: Path, first_step: int) -> None:
        """Whatever an earlier launch logged from `first_step` on is dropped: it will come again."""
        path = output_dir / "metrics.jsonl"
        self.file = path.open("a", encoding="utf-8")
        self.file.truncate(_bytes_before(path, first_step))
        self.tensorboard = SummaryWriter(
            output_dir / "tensorboard", purge_step=first_step, flush_secs=10
        )

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        self.file.write(as_json({"step": step, **metrics}) + "\n")
        self.file.flush()
        for name, value in metrics.items():
            self.tensorboard.add_scalar(name, value, step)

    def flush_to_disk(self) -> None:
        os.fsync(self.file.fileno())
        self.tensorboard.flush()

    def close(self) -> None:
        self.file.close()
        self.tensorboard.close()


def _bytes_before(path: Path, first_step: int) -> int:
    size = 0
    with path.open("rb") as file:
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] >= first_step:
                    break
            except (ValueError, KeyError, TypeError):
                pass  # Not a row of ours, but rows that are may follow it.
            size += len(line)
    return size
