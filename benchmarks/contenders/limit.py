"""The matmul-only baseline does each step's FLOPs as large matrix multiplications."""

from __future__ import annotations

import os

import torch

from benchmarks.job import Job
from benchmarks.turns import Clock
from pretrain.models.linear import onednn_linear
from pretrain.resources import keep_freed_memory


def main(job: Job) -> None:
    keep_freed_memory()
    is_cpu = job.device == "cpu"
    device = "cpu" if is_cpu else f"cuda:{os.environ['LOCAL_RANK']}"
    size = 2048 if is_cpu else 8192
    dtype = torch.bfloat16 if job.precision == "bf16" else torch.float32
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    multiply = onednn_linear if os.environ.get("BENCHMARK_VARIANT") == "onednn" else torch.mm
    clock = Clock()
    for flops in job.flops_per_step:
        rows_left = round(flops / int(os.environ["WORLD_SIZE"]) / (2 * size * size))
        while rows := min(size, rows_left):
            multiply(left[:rows], right)
            rows_left -= rows
        clock.step_done()


if __name__ == "__main__":
    main(Job.of_worker())
