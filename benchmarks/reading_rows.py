"""The time that building a row takes, from choosing its example to masking it.

    python -m benchmarks.reading_rows [--megabytes 60] [--folder DIR]

The corpus is larger than the store's cache of checked blocks, so most rows are read from
the operating system's cache and checked. With `--folder`, the corpus is kept for the next call.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

from pretrain.config.loader import load_config
from pretrain.data.tokenizer.base import SPECIAL_TOKENS
from pretrain.distributed.group import SingleWorker
from pretrain.training.batches import StepBatches
from pretrain.training.plan import plan_run

CASES = {
    "`blocks`": ["data.layout=blocks"],
    "`lines`": ["data.layout=lines"],
    "`documents`": ["data.layout=documents"],
    "`documents` with `nsp`": [
        "data={layout: documents, segments: 2}",
        "objective.sentence_task=nsp",
    ],
}
BATCH_SIZE, STEPS = 512, 30


def write_corpus(folder: Path, megabytes: int) -> None:
    rng, letters = random.Random(0), "abcdefghijklmnopqrstuvwxyz"
    (folder / "vocab.txt").write_text("\n".join([*SPECIAL_TOKENS, *letters]))
    lines = (" ".join(rng.choices(letters, k=rng.randint(5, 95))) for _ in range(10_000))
    megabyte = "".join(line + "\n" * rng.choice([1] * 9 + [2]) for line in lines)
    (folder / "a.txt").write_text(megabyte * megabytes)


def microseconds_per_row(folder: Path, overrides: list[str], process_count: int) -> float:
    settings = [
        f"tokenizer.source={folder}/vocab.txt",
        f"data={{train: {folder}/a.txt, eval: null, cache_dir: {folder}/cache, max_length: 128}}",
        f"train={{steps: 1000, batch_size: {BATCH_SIZE}}}",
        f"execution={{micro_batch_size: 32, prefetch_processes: {process_count}}}",
        "objective=null",
        "objective.name=mlm",
    ]
    plan = plan_run(load_config("quickstart", [*settings, *overrides]))
    objective = plan.inputs.build_objective()
    batches = StepBatches(plan.timeline, objective, SingleWorker())
    if process_count:
        batches.prefetch(plan.config.execution.prefetch_processes or 0)
    seconds = []
    for step in range(1, STEPS + 1):
        started = time.perf_counter()
        batches.for_step(step)
        seconds.append(time.perf_counter() - started)
    batches.close()
    return statistics.median(seconds) / BATCH_SIZE * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=60)
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.folder or Path(temporary)).absolute()
        if not (folder / "a.txt").exists():
            folder.mkdir(exist_ok=True)
            write_corpus(folder, arguments.megabytes)
        print("| layout | microseconds per row | through a prefetch process |")
        for name, overrides in CASES.items():
            direct, prefetched = (microseconds_per_row(folder, overrides, n) for n in (0, 1))
            print(f"| {name} | {direct:.0f} | {prefetched:.0f} |", flush=True)


if __name__ == "__main__":
    main()
