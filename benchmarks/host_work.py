"""How long one worker takes to build its share of a large step, for each layout and objective.

    python -m benchmarks.host_work [--rows 32768] [--workers 512] [--files 1,20000] [--only packed]

The text is made up. All cases take turns, and each figure is a median of ratios to `blocks` from
one file in the same round.
"""

from __future__ import annotations

import argparse
import logging
import random
import statistics
import tempfile
import time
from pathlib import Path

from pretrain.config.loader import load_config
from pretrain.distributed.group import SimulatedGroup
from pretrain.training.batches import StepBatches
from pretrain.training.plan import plan_run

DOCUMENT_COUNT = 20_000
CORPUS_COUNT = 200
WORDS = [a + b + c for a in "bdfgklmnprst" for b in "aeiou" for c in "dklmnrst"]
CONFIG = """
output_dir: {folder}/unused
model: {{config: {{hidden_size: 16, num_hidden_layers: 1, vocab_size: 30522}}}}
tokenizer: {{source: {folder}/vocab.txt}}
data: {{train: {folder}, cache_dir: {folder}/cache, max_length: 512}}
train: {{steps: 1000}}
"""
_SEGMENTS = "data={layout: documents, segments: 2, short_sequence_prob: 0.1}"
CASES = {
    "blocks": [],
    "lines": ["data.layout=lines"],
    "documents": ["data.layout=documents"],
    "packed": ["data.layout=packed"],
    "two segments with nsp": [_SEGMENTS, "objective.sentence_task=nsp"],
    "two segments with sop": [_SEGMENTS, "objective.sentence_task=sop"],
    "whole-word masks": ["objective.masking=word"],
    "span masks": ["objective.masking=span"],
    "rtd": ["objective.name=rtd"],
    "rtd on two segments": [_SEGMENTS, "objective.name=rtd"],
    "contrastive spans": ["objective.name=contrastive"],
    "contrastive dropout": ["objective={name: contrastive, pairs: dropout}", "data.layout=blocks"],
    "contrastive records": ["objective.name=contrastive"],
    f"{CORPUS_COUNT} corpora": [],
}


def write_corpus(folder: Path, file_count: int) -> None:
    """The same documents in any number of files, as text and as pairs."""
    rng = random.Random(0)

    def line() -> str:
        words = rng.choices(WORDS, k=rng.randint(5, 80))
        return " ".join(word + "s" * (rng.random() < 0.2) for word in words)

    folder.mkdir()
    for number in range(file_count):
        count = max(1, DOCUMENT_COUNT // file_count)
        documents = [[line() for _ in range(rng.randint(3, 24))] for _ in range(count)]
        text = "\n\n".join(map("\n".join, documents))
        (folder / f"{number % CORPUS_COUNT}-{number}.txt").write_text(text)
        record = '{{"anchor": "{}", "positive": "{}", "negatives": ["{}"]}}\n'
        (folder / f"{number}.jsonl").write_text("".join(record.format(*d) for d in documents))


def data_setting(folder: Path, case: str, file_count: int) -> str:
    if "corpora" not in case:
        suffix = "jsonl" if "records" in case else "txt"
        return f"data.train={folder}/{file_count}/*.{suffix}"
    files = f"{folder}/{max(file_count, CORPUS_COUNT)}"  # Each corpus needs a file of its own.
    corpora = (
        f"c{n}: {{files: '{files}/{n}-*', weight: {1 + n % 7}}}" for n in range(CORPUS_COUNT)
    )
    return f"data.train={{{', '.join(corpora)}}}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=32_768)
    parser.add_argument("--workers", type=int, default=512)
    parser.add_argument("--micro-batch-size", type=int, default=64)
    parser.add_argument("--files", default="1,20000")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--only", default="", help="run only blocks, and the cases named like this")
    parser.add_argument("--folder", type=Path, help="keep the corpus here, for the next time")
    arguments = parser.parse_args()
    file_counts = list(map(int, arguments.files.split(",")))
    logging.getLogger("pretrain").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        folder.mkdir(exist_ok=True)
        specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s"]
        (folder / "vocab.txt").write_text("\n".join(specials + WORDS))
        (folder / "run.yaml").write_text(CONFIG.format(folder=folder))
        for count in {*file_counts, max(min(file_counts), CORPUS_COUNT)}:
            if not (folder / str(count)).exists():
                write_corpus(folder / str(count), count)
        report(measure(folder, file_counts, arguments), file_counts)


def measure(
    folder: Path, file_counts: list[int], arguments: argparse.Namespace
) -> dict[tuple[str, int], list[float]]:
    sizes = [
        f"train.batch_size={arguments.rows}",
        f"execution.micro_batch_size={arguments.micro_batch_size}",
    ]
    builders: dict[tuple[str, int], StepBatches] = {}
    for count in file_counts:
        for case, settings in CASES.items():
            if case != "blocks" and arguments.only not in case:
                continue
            # With one seed, a case would find the files that the case before it has just opened.
            seed = f"seed={len(builders)}"
            overrides = [data_setting(folder, case, count), seed, *sizes, *settings]
            plan = plan_run(load_config(folder / "run.yaml", overrides))
            objective, group = plan.inputs.build_objective(), SimulatedGroup(arguments.workers)
            builders[case, count] = StepBatches(plan.timeline, objective, group)
    seconds: dict[tuple[str, int], list[float]] = {key: [] for key in builders}
    for step in range(1, arguments.rounds + 1):
        for key, batches in builders.items():
            started = time.perf_counter()
            batches.for_step(step)
            seconds[key].append(time.perf_counter() - started)
    return seconds


def report(seconds: dict[tuple[str, int], list[float]], file_counts: list[int]) -> None:
    blocks = seconds["blocks", file_counts[0]]
    print("| | " + " | ".join(f"{count:,} file{'s' * (count > 1)}" for count in file_counts) + " |")
    print("| --- " * (1 + len(file_counts)) + "|")
    for case in dict.fromkeys(case for case, _ in seconds):
        ratios = [
            statistics.median(a / b for a, b in zip(seconds[case, count], blocks, strict=True))
            for count in file_counts
        ]
        print(f"| {case} | " + " | ".join(f"{ratio:.2f}" for ratio in ratios) + " |")
    print(f"\nblocks takes {1000 * statistics.median(blocks):.1f} ms.")


if __name__ == "__main__":
    main()
