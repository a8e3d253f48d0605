"""Trains one model with `pretrain train`, and scores its export with stock transformers."""

from __future__ import annotations

import hashlib
import json
import re
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from transformers import AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling

from pretrain.config.loader import load_config

ROW_LENGTH = 64
MASK_PROB = 0.15
MAX_HELD_OUT_ROWS = 1024


@dataclass(frozen=True)
class Corpus:
    train: Path
    held_out: Path


@dataclass(frozen=True)
class Score:
    loss: float  # With BERT's replacements: 80% [MASK], 10% random tokens and 10% unchanged.
    all_mask_loss: float  # With [MASK] in place of every scored token.
    parameters: int
    masks_sha256: str  # Two losses are comparable only if this is the same.


@dataclass(frozen=True)
class Run:
    score: Score
    tokens: int
    cpu_seconds: float
    wall_seconds: float


def held_out_rows(tokenizer: Any, text: str) -> list[list[int]]:
    """Cut the text into full rows, and return evenly spaced ones.

    As in training, a line break is read as a space, and a blank line as the separator token.
    """
    documents = [part.replace("\n", " ") for part in re.split(r"\n\s*\n", text) if part.strip()]
    encoded = tokenizer(documents, add_special_tokens=False, verbose=False)["input_ids"]
    ids = [token for document in encoded for token in (*document, tokenizer.sep_token_id)]
    size = ROW_LENGTH - 2
    row_count = len(ids) // size
    if not row_count:
        raise SystemExit(f"The held-out text has {len(ids)} tokens, but one row needs {size}.")
    kept = min(row_count, MAX_HELD_OUT_ROWS)
    starts = [n * row_count // kept * size for n in range(kept)]
    return [[tokenizer.cls_token_id, *ids[n : n + size], tokenizer.sep_token_id] for n in starts]


@torch.no_grad()
def score_export(export: Path, held_out: Path) -> Score:
    tokenizer = AutoTokenizer.from_pretrained(export)
    # With sparse_prediction, the model computes logits only where there are labels.
    model = AutoModelForMaskedLM.from_pretrained(export, sparse_prediction=True).eval()
    rows = held_out_rows(tokenizer, held_out.read_text(encoding="utf-8"))
    torch.manual_seed(0)
    batch = DataCollatorForLanguageModeling(tokenizer, mlm_probability=MASK_PROB)(rows)
    inputs, labels = batch["input_ids"], batch["labels"]
    is_scored = labels != -100

    def mean_loss(input_ids: torch.Tensor) -> float:
        total = sum(
            model(input_ids=ids, labels=targets).loss.item() * int((targets != -100).sum())
            for ids, targets in zip(input_ids.split(64), labels.split(64), strict=True)
            if (targets != -100).any()
        )
        return float(total / int(is_scored.sum()))

    return Score(
        loss=mean_loss(inputs),
        all_mask_loss=mean_loss(inputs.masked_fill(is_scored, tokenizer.mask_token_id)),
        parameters=model.num_parameters(),
        masks_sha256=hashlib.sha256(torch.stack([inputs, labels]).numpy().tobytes()).hexdigest(),
    )


def train_and_score(config: str, overrides: Sequence[str], corpus: Corpus, folder: Path) -> Run:
    """Train on one core. A run of the same settings and text that is in `folder` is reused."""
    overrides = [*overrides, f"data.train={corpus.train}", "execution={device: cpu, threads: 1}"]
    overrides.append("tokenizer={lowercase: true, min_count: 1}")
    settings = load_config(config, overrides)
    digest = hashlib.sha256(settings.model_dump_json(exclude_defaults=True).encode())
    for text in (corpus.train, corpus.held_out):
        digest.update(text.read_bytes())
    output_dir = folder / f"{Path(config).stem}-{digest.hexdigest()[:12]}"
    record = output_dir / "result.json"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{output_dir}.lock"):
        if not record.exists():
            if output_dir.exists():  # A resumed run would be timed only in part.
                shutil.rmtree(output_dir)
            run = _train(config, overrides, corpus.held_out, output_dir)
            record.write_text(json.dumps(asdict(run)))
    fields = json.loads(record.read_text())
    return Run(**fields | {"score": Score(**fields["score"])})


def _train(config: str, overrides: Sequence[str], held_out: Path, output_dir: Path) -> Run:
    arguments = [config, *overrides, f"output_dir={output_dir}"]
    _pretrain(
        "prepare", *arguments
    )  # So that the first run on a corpus is not timed tokenizing it.
    cpu_start, wall_start = _cpu_seconds_of_children(), time.perf_counter()
    _pretrain("train", *arguments)
    cpu_seconds = _cpu_seconds_of_children() - cpu_start
    wall_seconds = time.perf_counter() - wall_start
    last_step = json.loads((output_dir / "metrics.jsonl").read_text().splitlines()[-1])
    score = score_export(output_dir / "export", held_out)
    return Run(score, last_step["tokens"], cpu_seconds, wall_seconds)


def _pretrain(*arguments: str) -> None:
    command = [sys.executable, "-m", "pretrain", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"`pretrain {' '.join(arguments)}` failed:\n{result.stderr}")


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
