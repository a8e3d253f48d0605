"""This part of the GPU check simulates a large run, and tries the suggested micro-batch size.

python -m benchmarks.gpu_check_dry_run CONFIG [KEY=VALUE ...]
"""

from __future__ import annotations

import json
import subprocess
import sys
from typing import Any

from pretrain.config.loader import load_config

WORKER_COUNT = 512
SHOWN = ("micro_batch_size", "host_seconds", "device_seconds", "peak_memory_bytes")


def dry_run(*settings: str) -> Any:
    command = [sys.executable, "-m", "pretrain", "train", *sys.argv[1:], *settings, "--dry-run"]
    flags = ["--simulate-workers", str(WORKER_COUNT), "--json"]
    figures = json.loads(subprocess.check_output([*command, *flags]))
    print(", ".join(f"{name} {figures[name]:.4g}" for name in SHOWN), flush=True)
    return figures


if __name__ == "__main__":
    # Each worker gets more examples than fit on any GPU, so that memory limits the suggestion.
    share = 16 * load_config(sys.argv[1], sys.argv[2:]).micro_batch_size
    batch = f"train.batch_size={share * WORKER_COUNT}"
    size = dry_run(batch)["suggested_micro_batch_size"]
    dry_run(batch, f"execution.micro_batch_size={size}")
