"""Continues published models for a few steps at several learning rates, to choose the default.

    python -m benchmarks.continuing_rates RESULTS.jsonl --corpus NAME TRAIN HELD_OUT ...

Each run adds a line to the results, with its held-out metrics before and after. Runs that are
there already are left out, so the sweep can be stopped and started again.
"""

from __future__ import annotations

import argparse
import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

from pretrain.api import train


def run_config(options: argparse.Namespace, model: str, files: list[str], rate: float) -> Any:
    train_files, held_out = files
    similarity = {"sts": {"kind": "similarity", "test": options.similarity}}
    return {
        "model": {"init_from": model},
        "data": {"train": train_files, "eval": held_out, "eval_max_examples": 128},
        "objective": {"name": options.objective},
        "optimizer": {"lr": rate},
        "schedule": {"warmup_ratio": options.warmup_ratio},
        "train": {"steps": options.steps, "batch_size": options.batch_size},
        "probes": similarity if options.similarity else {},
        "execution": {"threads": 1, "eval_every": None, "checkpoint_every": None},
    }


def scores(row: dict[str, float]) -> dict[str, float]:
    names = ("eval/loss", "probe/sts/spearman")
    return {name: round(row[name], 4) for name in names if name in row}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--corpus", nargs=3, action="append", required=True)
    parser.add_argument("--models", nargs="+", required=True)
    parser.add_argument("--rates", nargs="+", type=float, required=True)
    parser.add_argument("--objective", default="mlm")
    parser.add_argument("--similarity", help="scored pairs, which show what the model forgets")
    parser.add_argument("--warmup-ratio", type=float, default=0.1)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=16)
    options = parser.parse_args()
    options.results.touch()
    done = [json.loads(line)["run"] for line in options.results.read_text().splitlines()]
    for model, (name, *files), rate in itertools.product(
        options.models, options.corpus, options.rates
    ):
        sizes = [options.steps, options.batch_size]
        run = [model, options.objective, name, rate, options.warmup_ratio, *sizes]
        if run in done:
            continue
        with tempfile.TemporaryDirectory() as folder:
            config = run_config(options, model, files, rate)
            result = train(config, {"output_dir": folder, "data.max_length": 64})
        line = {"run": run, "before": scores(result.history[0]), "after": scores(result.metrics)}
        with options.results.open("a") as file:
            print(json.dumps(line), file=file)


if __name__ == "__main__":
    main()
