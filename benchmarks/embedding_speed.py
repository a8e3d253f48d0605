"""Times our contrastive training beside sentence-transformers' trainer with its cached loss.

    python -m benchmarks.embedding_speed                     on Python's language reference
    python -m benchmarks.embedding_speed pairs.jsonl --model intfloat/e5-small-v2

A .jsonl file has records of `anchor` and `positive`. In a .csv file of texts and labels, two texts
with one label are a pair. In a .txt file, a pair is a line's first sentence and the rest of it.
Both trainers get the same batches on the same CPU cores, and take turns. See docs/measurements.md.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path

import yaml
from sentence_transformers import SentenceTransformer

from benchmarks.figures import spread
from benchmarks.job import Job, command
from benchmarks.pairs import Pair, read_pairs
from benchmarks.turns import WARM_UP_STEPS, Runner
from pretrain.data.readers import python_docs
from pretrain.data.sampler.order import training_draws

LEARNING_RATE = 2e-5
SEED = 0


def write_pairs(path: Path, pairs: Sequence[Pair]) -> None:
    records = ({"anchor": anchor, "positive": positive} for anchor, positive in pairs)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_job(folder: Path, pairs: Sequence[Pair], arguments: argparse.Namespace) -> Job:
    """The folder holds the model, run.yaml for our trainer, and steps.jsonl for the other."""
    # The last step is never timed. It keeps a trainer running until its memory has been read.
    step_count, batch_size = WARM_UP_STEPS + arguments.rounds + 1, arguments.batch_size
    model = SentenceTransformer(arguments.model, device="cpu")
    model.max_seq_length = arguments.max_length
    model.save(str(folder / "model"), create_model_card=False)
    ordered, token_counts = [], []
    for step in range(1, step_count + 1):
        batch = [pairs[n] for n in training_draws(SEED, step, batch_size, len(pairs)).indices]
        ordered += batch
        texts = [text for pair in batch for text in pair]
        token_counts.append(int(model.preprocess(texts)["attention_mask"].sum()))
    write_pairs(folder / "pairs.jsonl", pairs)
    write_pairs(folder / "steps.jsonl", ordered)
    config = {
        "seed": SEED,
        "model": {"init_from": str(folder / "model")},
        "data": {"train": str(folder / "pairs.jsonl"), "max_length": arguments.max_length},
        "objective": {"name": "contrastive", "temperature": 0.05, "symmetric": False},
        "optimizer": {"name": "adamw", "lr": LEARNING_RATE},
        "train": {"steps": step_count, "batch_size": batch_size},
        "execution": {
            "device": "cpu",
            "micro_batch_size": arguments.micro_batch_size,
            "precision": "fp32",  # As the peer's is.
            "log_every": 1,
        },
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    job = Job(
        folder=str(folder),
        steps=step_count,
        batch_size=batch_size,
        micro_batch_size=arguments.micro_batch_size,
        precision="fp32",
        device="cpu",
        lr=LEARNING_RATE,
        warmup_steps=0,
        seed=SEED,
        flops_per_step=[],
        tokens_per_step=token_counts,
    )
    (folder / "job.json").write_text(json.dumps(asdict(job)))
    return job


def start(name: str, number: int, job: Job, core_count: int) -> Runner:
    """The cores are divided among the contender's workers."""
    contender, _, count = name.partition("@")
    worker_count = int(count or core_count)
    threads = str(max(1, core_count // worker_count))
    words, settings = command(contender, job, worker_count)
    if worker_count == 1:  # One process needs no launcher, whose memory would count.
        words = [sys.executable, *words[-3:]]
    words += [f"output_dir={job.folder}/run-{number}", f"execution.threads={threads}"]
    settings["OMP_NUM_THREADS"] = threads
    return Runner(words, worker_count, settings, Path(job.folder, f"{number}.log"))


def compare(job: Job, arguments: argparse.Namespace) -> None:
    names = arguments.contenders.split(",")
    seconds: dict[str, list[float]] = {name: [] for name in names}
    with ExitStack() as stack:
        runners = {
            name: stack.enter_context(closing(start(name, number, job, arguments.cores)))
            for number, name in enumerate(names)
        }
        for number in range(arguments.rounds):
            for name in names[:: -1 if number % 2 else 1]:
                seconds[name].append(runners[name].take_turn(1).seconds)
        peaks = {name: runner.peak_bytes_of_all_processes() for name, runner in runners.items()}
    print(f"| | pairs/s | {names[0]} over it | peak MB of all processes |\n|{' --- |' * 4}")
    for name, own in seconds.items():
        rates = spread([job.batch_size / step for step in own], ",.1f")
        ratios = [step / first for step, first in zip(own, seconds[names[0]], strict=True)]
        print(f"| {name} | {rates} | {spread(ratios, '.2f')} | {peaks[name] / 1e6:,.0f} |")
    print(
        f"\nMedians and quartiles of {arguments.rounds} rounds of one step. A pair has "
        f"{statistics.mean(job.tokens_per_step) / job.batch_size:.0f} real tokens on average.\n",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="*", type=Path, help="each is measured on its own")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--batch-size", type=int, default=64, help="of all workers together")
    parser.add_argument("--micro-batch-size", type=int, default=16)
    parser.add_argument("--max-length", type=int, default=128)
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--contenders",
        default="product,sentence_transformers",
        help="default: %(default)s. Each has a worker for each core, but NAME@N has N workers",
    )
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("a spread needs 2 rounds or more.")
    for name in arguments.contenders.split(","):
        worker_count = int(name.partition("@")[2] or arguments.cores)
        if arguments.batch_size % worker_count:
            parser.error(f"--batch-size must be a multiple of the {worker_count} workers.")
    for path in arguments.files or [None]:
        with tempfile.TemporaryDirectory() as folder:
            path = path or python_docs.builtin_file(python_docs.TRAIN, "", Path(folder))
            try:
                pairs = read_pairs(path)
            except (OSError, ValueError) as error:
                parser.error(f"cannot read pairs from {path}: {error}.")
            if len(pairs) < arguments.batch_size:
                parser.error(f"{path} gives only {len(pairs)} pairs. Lower --batch-size.")
            job = write_job(Path(folder), pairs, arguments)
            print(f"{len(pairs):,} pairs from {path.name}\n", flush=True)
            compare(job, arguments)


if __name__ == "__main__":
    main()
