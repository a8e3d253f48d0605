"""The time that each command takes on a small model, beside what importing its libraries takes.

    python -m benchmarks.commands wikitext-2/valid.txt wikitext-2/test.txt
    python -m benchmarks.commands a.txt b.txt --checkouts ../before . --only train export

The model is so small that nearly all of the time is overhead. Checkouts take turns within a round.
Each has its own cache, which a first run has filled for every command but `prepare`.
"""

from __future__ import annotations

import argparse
import compileall
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# As in a command, the floors pay for no garbage collection.
FLOOR = "import gc; gc.disable(); {}; gc.freeze()"
MODEL = "from transformers import BertForMaskedLM, BertTokenizer"
NEW = "output_dir=new"  # The folder "new" is removed before each command.
API_CALL = f"import pretrain.api; pretrain.api.train('run.yaml', ['{NEW}'])"
COMMANDS = {
    "floor: torch": ["-c", FLOOR.format("import torch")],
    "floor: a model's class": ["-c", FLOOR.format(MODEL)],
    "import pretrain.api": ["-c", "import pretrain.api"],
    "api.train": ["-c", API_CALL],
} | {
    name: ["-m", "pretrain", *words.split()]
    for name, words in {
        "train": f"train run.yaml {NEW}",
        "train -np 2": f"train run.yaml {NEW} -np 2",
        "resume": "train run.yaml output_dir=copy train.steps=2",
        "prepare": f"prepare run.yaml {NEW} data.cache_dir=new/cache",
        "inspect": "inspect run.yaml",
        "evaluate": "evaluate run.yaml",
        "probe": "probe probes.yaml",
        "export": "export out new",
        "verify": "verify run.yaml -np 2",
    }.items()
}


def write_configs(folder: Path, train: Path, held_out: Path) -> None:
    config = {
        "output_dir": "out",
        "model": {"config": {"hidden_size": 128, "num_hidden_layers": 2}},
        "tokenizer": {"train": {"vocab_size": 4000}},
        "data": {
            "train": str(train),
            "eval": str(held_out),
            "eval_max_examples": 64,
            "cache_dir": "cache",
        },
        "objective": {"name": "mlm"},
        "schedule": {"total_steps": 2},
        "train": {"steps": 1, "batch_size": 16},
        "execution": {"threads": 1},
    }
    (folder / "run.yaml").write_text(json.dumps(config))
    lines = [line[:100] for line in train.read_text().splitlines() if len(line) > 100][:200]
    records = ({"text": line, "label": number % 2} for number, line in enumerate(lines))
    (folder / "labelled.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    probe = {"kind": "classification", "train": "labelled.jsonl", "test": "labelled.jsonl"}
    (folder / "probes.yaml").write_text(json.dumps(config | {"probes": {"parity": probe}}))


def run(words: list[str], checkout: Path, folder: Path) -> tuple[float, float]:
    """The seconds on the clock, and those of the CPU in all processes."""
    for name in ("new", "copy"):
        shutil.rmtree(folder / name, ignore_errors=True)
    if (folder / "out").exists():
        shutil.copytree(folder / "out", folder / "copy")
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    start, cpu_start = time.perf_counter(), cpu_seconds()
    done = subprocess.run(
        [sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - start, cpu_seconds() - cpu_start


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("held_out", type=Path)
    parser.add_argument("--checkouts", type=Path, nargs="+", default=[Path(__file__).parents[1]])
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=COMMANDS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        folders = {c.resolve(): Path(tempfile.mkdtemp(dir=root)) for c in arguments.checkouts}
        for checkout, folder in folders.items():
            compileall.compile_dir(checkout / "pretrain", quiet=1)  # As an installation does.
            write_configs(folder, arguments.train.resolve(), arguments.held_out.resolve())
            run(["-m", "pretrain", "train", "run.yaml"], checkout, folder)
        print("| median seconds, clock (CPU)", *folders, sep=" | ", end=" |\n")
        print("| --- " * (1 + len(folders)) + "|")
        for name in arguments.only:
            rounds = [
                [run(COMMANDS[name], *place) for place in folders.items()]
                for _ in range(arguments.rounds)
            ]
            cells = (
                "{:.2f} ({:.2f})".format(*map(statistics.median, zip(*times, strict=True)))
                for times in zip(*rounds, strict=True)
            )
            print(f"| {name}", *cells, sep=" | ", end=" |\n", flush=True)


if __name__ == "__main__":
    main()
