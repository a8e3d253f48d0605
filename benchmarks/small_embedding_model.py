"""Distils an embedding model into fewer layers, beside sentence-transformers' recipe.

    python -m benchmarks.small_embedding_model DATA --layers 3 --ours 150 300 --recipe 300 600

DATA has the folders stsb, scifact and wikitext-2. The training text is STS-B's training sentences
and WikiText-2's sentences, without any sentence of STS-B's other parts, and nothing of SciFact.
Each number of steps is a run of its own, timed as a whole command with an empty cache.
sentence-transformers' evaluators score every model. Results are kept, so a second start does only
what is missing. See docs/small-models.md.
"""

from __future__ import annotations

import argparse
import json
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoConfig

from benchmarks.embedding_scores import records, scifact_score, stsb_score
from pretrain.models.depth import layers_to_keep
from pretrain.training.hardware import has_bf16

TEACHER = "sentence-transformers/all-MiniLM-L6-v2"
HAS_BF16 = has_bf16(torch.device("cpu"))


def training_text(data: Path) -> str:
    def sentences(part: str) -> list[str]:
        pairs = records(data / f"stsb/{part}.jsonl")
        return [pair[field] for pair in pairs for field in ("sentence1", "sentence2")]

    def letters(text: str) -> str:
        return re.sub(r"\W", "", text.lower())

    wiki = "".join(path.read_text() for path in sorted(data.glob("wikitext-2/*.txt")))
    wiki = re.sub(r" @(.)@ | ([,.;:)%]|'s)|<unk> ?", lambda m: m[1] or m[2] or "", wiki)
    found = [s.strip() for s in re.split(r"\n|(?<=[a-z)]\.) (?=[A-Z])", wiki) if len(s) > 40]
    held_out = set(map(letters, sentences("dev") + sentences("test")))
    kept = (
        text for text in dict.fromkeys(sentences("train") + found) if letters(text) not in held_out
    )
    return "".join(f"{text}\n" for text in kept if not text.startswith("="))


def scores(name: str | Path, data: Path, with_retrieval: bool) -> dict[str, float]:
    model = SentenceTransformer(str(name), device="cpu")
    found = {"STS-B": stsb_score(model, data)}
    with torch.autocast("cpu", torch.bfloat16, HAS_BF16):  # There are 1.2M tokens to embed.
        return found | ({"SciFact": scifact_score(model, data)} if with_retrieval else {})


def timed(words: Sequence[object]) -> dict[str, float]:
    """The seconds and the peak memory of a Python command that has one process."""
    # A child would inherit this process's peak, so a small process in between starts it.
    starter = (
        "import resource as r, subprocess, sys; "
        "subprocess.run(sys.argv[1:], check=True, stdout=2); "
        "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    )
    started, command = time.perf_counter(), [sys.executable, "-m", *map(str, words)]
    done = subprocess.run([sys.executable, "-c", starter, *command], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return {"seconds": time.perf_counter() - started, "peak MB": int(done.stdout) * 1024 / 1e6}


def kept(path: Path, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return dict(json.loads(path.read_text()))


def train_and_score(who: str, steps: int, out: Path, given: argparse.Namespace) -> dict[str, float]:
    text, count = given.folder / "text.txt", given.layers
    shutil.rmtree(out, ignore_errors=True)
    if who == "ours":
        words = ["pretrain", "train", "small-embeddings", f"output_dir={out}", f"data.train={text}"]
        words += [
            f"data.cache_dir={out}/cache",
            f"model.keep_layers={count}",
            f"train.steps={steps}",
        ]
    else:
        words = ["benchmarks.contenders.embedding_distillation", TEACHER, str(text), str(out)]
        words += [
            f"--steps={steps}",
            "--layers",
            *map(str, layers_to_keep(count, AutoConfig.from_pretrained(TEACHER))),
        ]
        words += ["--bf16"] * HAS_BF16 + ["--tuned"] * (who == "tuned")
    return timed(words) | scores(out / "export", given.data, not given.without_retrieval)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--layers", type=int, default=3)
    for who in ("ours", "recipe", "tuned"):
        parser.add_argument(f"--{who}", type=int, nargs="*", default=[], help="numbers of steps")
    parser.add_argument("--without-retrieval", action="store_true")
    parser.add_argument("--folder", type=Path, default=Path("runs/small-embedding-model"))
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    (given.folder / "text.txt").write_text(training_text(given.data))
    teacher = kept(given.folder / "teacher.json", partial(scores, TEACHER, given.data, True))
    print(f"| | steps | seconds | peak MB | {' | '.join(teacher)} |\n|{' --- |' * 6}")
    print(f"| teacher | | | | {' | '.join(f'{score:.4f}' for score in teacher.values())} |")
    for who in ("ours", "recipe", "tuned"):
        for steps in getattr(given, who):
            out = given.folder / f"{who}-{given.layers}-{steps}"
            row = kept(out.with_suffix(".json"), partial(train_and_score, who, steps, out, given))
            cells = [who, steps, f"{row['seconds']:.0f}", f"{row['peak MB']:,.0f}"]
            cells += [
                f"{row[n]:.4f} ({row[n] / v:.1%})" if n in row else "" for n, v in teacher.items()
            ]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
