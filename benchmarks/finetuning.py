"""A whole sweep of `pretrain finetune` against the same sweep with transformers' Trainer.

    python -m benchmarks.finetuning DATA --rates 5e-4 1e-3 --workers 2

DATA has banking77/{train,test}.csv, wnut17/{train,dev,test}.conll and stsb/{train,dev,test}.jsonl.
Both sides get the same files, settings and cores, and as many processes, which share the trials.
A time is that of the whole command, and a memory is the peak of its processes' proportional sizes.
"""

from __future__ import annotations

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import psutil
from scipy.stats import ttest_ind

TASKS = {"banking77": "accuracy", "wnut17": "f1", "stsb": "spearman"}


class Measured(NamedTuple):
    seconds: float
    megabytes: float
    documents: list[dict[str, Any]]


def probe_for(task: str, data: Path, folder: Path) -> dict[str, str]:
    if task != "banking77":
        kind, suffix = ("tagging", "conll") if task == "wnut17" else ("similarity", "jsonl")
        paths = {part: f"{data / task / part}.{suffix}" for part in ("train", "dev", "test")}
        return {"kind": kind, **paths}
    with (data / task / "train.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    parts = {"train": [row for n, row in enumerate(rows) if n % 10], "dev": rows[::10]}
    for part, chosen in parts.items():
        with (folder / f"{part}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *chosen])
    paths = {part: f"{folder / part}.csv" for part in parts} | {"test": f"{data / task}/test.csv"}
    return {"kind": "classification", "label_field": "category", **paths}


def measure(commands: list[list[str]], environment: dict[str, str]) -> Measured:
    started, peak = time.perf_counter(), 0
    processes = [
        subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE, env=environment)
        for words in commands
    ]
    while any(process.poll() is None for process in processes):
        with suppress(psutil.NoSuchProcess):
            family = psutil.Process().children(recursive=True)
            peak = max(peak, sum(each.memory_full_info().pss for each in family))
        time.sleep(0.25)
    seconds = time.perf_counter() - started
    if any(process.returncode for process in processes):
        raise SystemExit("A contender has failed. Its error is above.")
    lines = [line for process in processes for line in process.communicate()[0].splitlines()]
    return Measured(seconds, peak / 1e6, list(map(json.loads, lines)))


def compare(task: str, arguments: argparse.Namespace, folder: Path) -> list[str]:
    probe, size = probe_for(task, arguments.data.resolve(), folder), arguments.workers
    sweep = {name: getattr(arguments, name) for name in ("rates", "seeds", "epochs", "max_steps")}
    config = {"output_dir": str(folder / "out"), "probes": {task: probe}, "finetune": sweep}
    (folder / "run.yaml").write_text(json.dumps(config))
    command = ["-m", "pretrain", "finetune", str(folder / "run.yaml"), "--model", arguments.model]
    ours = measure([command + ["-np", str(size)] * (size > 1)], dict(os.environ))
    job = {
        name: getattr(arguments, name) for name in ("model", "precision", "attention", "sampling")
    }
    job |= {"probe": probe, "finetune": sweep, "folder": str(folder), "size": size}
    peer = ["-m", "benchmarks.contenders.trainer_sweep"]
    threads = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // size))}
    theirs = measure(
        [[*peer, json.dumps(job | {"rank": rank})] for rank in range(size)], os.environ | threads
    )
    # The scores are compared at the rate that our sweep has chosen.
    rate, scores = (
        ours.documents[0][f"finetune/{task}/{name}"] for name in ("rate", f"{TASKS[task]}_by_seed")
    )
    expected = [trial["test"] for trial in theirs.documents if trial["rate"] == rate]
    low, high = ttest_ind(scores, expected, equal_var=False).confidence_interval()
    return [
        task,
        f"{ours.seconds:.0f}, {theirs.seconds:.0f}",
        f"{ours.seconds / theirs.seconds:.2f}",
        f"{ours.megabytes:,.0f}, {theirs.megabytes:,.0f}",
        f"{fmean(scores):.4f}, {fmean(expected):.4f}",
        f"{low:+.4f} to {high:+.4f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rates", type=float, nargs="+", default=[5e-4, 1e-3])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--max-steps", type=int)
    parser.add_argument("--workers", type=int, default=1)
    peer = parser.add_argument_group("Trainer's settings")
    peer.add_argument("--precision", choices=["fp32", "bf16"], default="bf16")
    peer.add_argument("--attention", choices=["eager", "sdpa"], default="eager")
    peer.add_argument("--sampling", choices=["random", "group_by_length"], default="random")
    arguments = parser.parse_args()
    print("| ours, Trainer | seconds | ratio | MB | test score | difference, 95% interval |")
    print("| --- " * 6 + "|")
    for task in arguments.tasks:
        with tempfile.TemporaryDirectory() as folder:
            print("|", " | ".join(compare(task, arguments, Path(folder))), "|", flush=True)


if __name__ == "__main__":
    main()
