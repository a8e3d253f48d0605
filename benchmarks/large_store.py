"""Time to the first step, and memory, by the size of the corpus and the step resumed from.

    python -m benchmarks.large_store

The store is made of sparse files, which take no disk, and in which every token is the one with id
0. Resumed runs get a log with a row for every tenth step before.
"""

from __future__ import annotations

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from zlib import crc32

from benchmarks.disturbing import Run
from pretrain.checkpoint.output_folder import save_config
from pretrain.checkpoint.store import Checkpoints
from pretrain.cli.main import main as pretrain
from pretrain.config.loader import load_config
from pretrain.data.checksums import write_header
from pretrain.data.store.arrays import BLOCK_BYTES, CHECKSUMS_FILE, checksum_seed
from pretrain.data.store.prepared import MANIFEST
from pretrain.data.tokenizer.base import SPECIAL_TOKENS
from pretrain.distributed.group import SingleWorker
from pretrain.training.plan import plan_run
from pretrain.training.saving import state_of, take_snapshot
from pretrain.training.trainer import Trainer

TOKENS_PER_EXAMPLE = 126
CASES = [(10**3, 0), (10**9, 0), (10**9, 10), (10**9, 10**7)]
ROUNDS = 3


def sparse_store(folder: Path, example_count: int) -> list[str]:
    """Returns the overrides that train on it."""
    (folder / "vocab.txt").write_text("\n".join(["a", *SPECIAL_TOKENS]))
    (folder / "a.txt").write_text("a a a")
    settings = [
        f"tokenizer.source={folder}/vocab.txt",
        f"data={{train: {folder}/a.txt, eval: null, cache_dir: {folder}/cache, layout: blocks}}",
        f"data.max_length={TOKENS_PER_EXAMPLE + 2}",
        "train={steps: 1e8, batch_size: 32}",
        "execution={log_every: 1, device: cpu}",
    ]
    store, length = folder / "store", example_count * TOKENS_PER_EXAMPLE + 1
    if pretrain(["prepare", "quickstart", *settings, "--out", str(store)]):
        sys.exit(1)
    (shard,) = (store / "shards").iterdir()
    header = json.loads((shard / "shard.json").read_text())
    with (shard / CHECKSUMS_FILE).open("wb") as checksums:
        sizes = header["sizes"] | {"tokens.bin": 2 * length, "word_starts.bin": (length + 7) // 8}
        for name, size in sizes.items():
            os.truncate(shard / name, 0)
            os.truncate(shard / name, size)
            seed, (count, rest) = checksum_seed(header["digest"], name), divmod(size, BLOCK_BYTES)
            checksums.write(crc32(bytes(BLOCK_BYTES), seed).to_bytes(4, "little") * count)
            checksums.write(crc32(bytes(rest), seed).to_bytes(4, "little") * bool(rest))
    header["sizes"], header["counts"]["tokens"] = sizes, length - 1
    del header["checksum"]
    write_header(shard / "shard.json", header)
    manifest = json.loads((store / MANIFEST).read_text())
    manifest["sizes"] = {name: (store / name).stat().st_size for name in manifest["sizes"]}
    del manifest["checksum"]
    write_header(store / MANIFEST, manifest)
    return [*settings, f"data.prepared={store}", f"output_dir={folder}/out"]


def pretend_progress(settings: list[str], step: int) -> None:
    trainer = Trainer(plan_run(load_config("quickstart", settings)), SingleWorker())
    row = trainer.take_step().metrics()
    output_dir = Path(trainer.plan.config.output_dir)
    trainer.step = step
    take_snapshot(trainer, state_of(trainer), copies=False).write(Checkpoints(output_dir))
    save_config(trainer.plan.config)
    with (output_dir / "metrics.jsonl").open("w") as log:
        log.writelines(json.dumps({"step": n, **row}) + "\n" for n in range(10, step + 1, 10))


def measure(settings: list[str], output_dir: Path) -> tuple[float, float]:
    started = time.perf_counter()
    with Run(
        [sys.executable, "-m", "pretrain", "train", "quickstart", *settings], output_dir
    ) as run:
        run.wait_until(lambda: "  loss " in run.output)
        return time.perf_counter() - started, run.family()[0].memory_info().rss / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        runs = []
        for number, (example_count, step) in enumerate(CASES):
            (folder := Path(name, str(number))).mkdir()
            runs.append((sparse_store(folder, example_count), folder / "out"))
            if step:
                pretend_progress(runs[-1][0], step)
        rounds = [[measure(*run) for run in runs] for _ in range(ROUNDS)]
    print("\n| examples | resumed from step | seconds to a step | over the first row | MB |")
    for number, (example_count, step) in enumerate(CASES):
        results = [(r[number][0], r[number][0] / r[0][0], r[number][1]) for r in rounds]
        seconds, ratio, memory = map(statistics.median, zip(*results, strict=True))
        print(f"| {example_count:,} | {step:,} | {seconds:.1f} | {ratio:.2f} | {memory:.0f} |")


if __name__ == "__main__":
    main()
