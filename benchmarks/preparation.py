"""The throughput of data preparation against `encode_batch` and `datasets.map`, and its memory.

    python -m benchmarks.preparation wikitext-2/test.txt

The text is repeated to each size. Timings exclude imports and loading the tokenizer, and ratios are
taken within a round. Peak memory is that of the whole `pretrain prepare` command.
"""

from __future__ import annotations

import argparse
import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet

from benchmarks.figures import spread
from pretrain.config.tokenizer import TokenizerConfig
from pretrain.data.readers.formats import as_input_file
from pretrain.data.store.cache import shards_of
from pretrain.data.tokenizer.base import Tokenizer
from pretrain.data.tokenizer.loading import load_tokenizer

BATCH_LINES = 1000  # This is the default of `datasets.map`.


def repeated(text: Path, megabytes: float) -> Iterator[str]:
    left = megabytes * 1e6
    for line in cycle(filter(str.strip, text.read_text(encoding="utf-8").split("\n"))):
        yield line
        if (left := left - len(line.encode()) - 1) <= 0:
            return


def write(path: Path, lines: Iterator[str], separator: str = "\n") -> Path:
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(
            pyarrow.table({"text": list(lines)}), path, use_dictionary=False
        )
    elif path.suffix == ".gz":
        with gzip.open(path, "wt", compresslevel=1) as compressed:
            compressed.writelines(json.dumps({"text": line}) + "\n" for line in lines)
    else:
        with path.open("w", encoding="utf-8") as file:
            file.writelines(line + separator for line in lines)
    return path


def compare_rates(path: Path, lines: list[str], tokenizer: Tokenizer, rounds: int) -> str:
    scratch = path.parent / "scratch"

    def library() -> None:
        for start in range(0, len(lines), BATCH_LINES):
            batch = lines[start : start + BATCH_LINES]
            tokenizer.encoder.encode_batch(batch, add_special_tokens=False)

    def mapped() -> None:
        kind = "json" if path.suffix == ".gz" else "text"
        read = getattr(datasets.Dataset, f"from_{kind}")
        read(str(path), cache_dir=str(scratch)).map(
            lambda rows: tokenizer.transformers(rows["text"], add_special_tokens=False),
            batched=True,
            remove_columns="text",
            new_fingerprint="benchmark",
        )

    def seconds(work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        taken = time.perf_counter() - started
        shutil.rmtree(scratch, ignore_errors=True)
        return taken

    works = (lambda: shards_of([as_input_file(path)], tokenizer, scratch, True), library, mapped)
    times = [list(map(seconds, works)) for _ in range(rounds)]
    megabytes = sum(len(line.encode()) + 1 for line in lines) / 1e6
    columns = [[megabytes / t[0] for t in times], *([t[n] / t[0] for t in times] for n in (1, 2))]
    return " | ".join(spread(column, ".2f") for column in columns)


def peak_megabytes(path: Path, tokenizer_setting: str) -> float:
    settings = [f"data.train={path}", f"data.cache_dir={path.parent}/cache", "data.eval=null"]
    command = [sys.executable, "-m", "pretrain", "prepare", "quickstart", *settings]
    # A small process starts the command, since a child's peak starts at its parent's size.
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    words = [sys.executable, "-c", script, *command, tokenizer_setting]
    return int(subprocess.check_output(words).split()[-1]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokenizers", nargs="+", default=["google-bert/bert-base-uncased"])
    parser.add_argument("--train", nargs="*", default=[], help="algorithms whose memory to show")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["rates", "memory"])
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as name:
        folder, lines = Path(name), list(repeated(arguments.text, 20))
        print("| tokenizer | 20 MB as | MB/s | over encode_batch | over datasets.map |")
        for source in arguments.tokenizers if arguments.only != "memory" else ():
            tokenizer = load_tokenizer(TokenizerConfig(), source, "tokenizer", folder)
            for suffix in ("txt", "jsonl.gz"):
                path = write(folder / f"rates.{suffix}", iter(lines))
                rates = compare_rates(path, lines, tokenizer, arguments.rounds)
                print(f"| {os.path.basename(source)} | {suffix} | {rates} |", flush=True)
        print("\n| text | peak MB |")
        cases = [(30, "txt", "\n"), (300, "txt", "\n"), (100, "one line", " ")]
        cases += [(100, "jsonl.gz", ""), (100, "parquet", "")]
        for size, kind, separator in cases if arguments.only != "rates" else ():
            path = write(folder / f"memory.{kind}", repeated(arguments.text, size), separator)
            settings = [f"tokenizer.source={arguments.tokenizers[0]}"]
            if kind == "txt":
                settings += [f"tokenizer.train={{algorithm: {a}}}" for a in arguments.train]
            for setting in settings:
                peak = peak_megabytes(path, setting)
                print(f"| {size} MB, {kind}, {setting} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
