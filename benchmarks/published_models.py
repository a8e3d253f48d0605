"""Compares `pretrain evaluate` with stock transformers, for published models and the same masks.

    python benchmarks/published_models.py HELD_OUT.txt [MODEL ...]

It downloads the models, and exits with 1 if a loss differs by more than 1e-4.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile

import numpy as np
import torch
from transformers import AutoModelForMaskedLM

MODELS = [
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "answerdotai/ModernBERT-base",
    "FacebookAI/xlm-roberta-base",
    "distilbert/distilbert-base-uncased",
]
TOLERANCE = 1e-4


def losses(model: str, text: str, folder: str) -> tuple[float, float]:
    settings = [
        "domain-adaptation",
        f"output_dir={folder}/unused",
        f"model.init_from={model}",
        f"data.train={text}",
        f"data.eval={text}",
        "data={layout: lines, max_length: 128, eval_max_examples: 32, eval_copies: keep}",
        "data.special_tokens=text",  # WikiText has <unk>, which RoBERTa has as a token.
        "execution.precision=fp32",
    ]

    def pretrain(command: str, *flags: str) -> bytes:
        words = [sys.executable, "-m", "pretrain", command, *settings, *flags]
        return subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout

    pretrain("inspect", "--eval", "--save", f"{folder}/rows.npz")
    rows = {name: torch.from_numpy(array) for name, array in np.load(f"{folder}/rows.npz").items()}
    network, total = AutoModelForMaskedLM.from_pretrained(model, dtype=torch.float32), 0.0
    counts = (rows["labels"] != -100).sum(dim=1).tolist()
    for number, count in enumerate(counts):
        # One row at a time, because XLM-R's logits for all of them would take 4 GB.
        is_real = rows["attention_mask"][number] == 1
        row = {name: tensor[number, is_real][None] for name, tensor in rows.items()}
        with torch.no_grad():
            total += count * network(**row).loss.item() if count else 0.0
    stock = total / sum(counts)
    return json.loads(pretrain("evaluate"))["eval/loss"], stock


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("models", nargs="*", default=MODELS)
    arguments = parser.parse_args()
    gaps = []
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            ours, stock = losses(model, arguments.text, folder)
        gaps.append(abs(ours - stock))
        print(f"{model:<32} pretrain {ours:.6f}  stock {stock:.6f}  difference {gaps[-1]:.1e}")
    return int(not all(gap <= TOLERANCE for gap in gaps))


if __name__ == "__main__":
    sys.exit(main())
