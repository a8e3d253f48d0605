"""Fine-tunes a classifier with transformers, and compares its accuracy with baselines.

The labelled file is CSV, TSV or JSONL, with the columns `text` and `label`.
"""

from __future__ import annotations

import argparse
import csv
import hashlib
import json
import statistics
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

Rows = list[tuple[str, str]]


def read_rows(path: Path) -> Rows:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            if path.suffix == ".jsonl":
                records: Any = map(json.loads, filter(str.strip, file))
            else:
                delimiter = max(",;\t", key=file.readline().count)
                file.seek(0)
                records = csv.DictReader(file, delimiter=delimiter)
            folded = [{str(k).strip().lower(): v for k, v in row.items()} for row in records]
    except (OSError, ValueError, AttributeError, csv.Error) as error:
        raise SystemExit(f"error: {path}: {error}. Give UTF-8 CSV, TSV or JSONL.") from error
    for number, row in enumerate(folded, 1):
        if any(row.get(name) in (None, "") for name in ("text", "label")):
            raise SystemExit(f"error: {path}: record {number} needs a text and a label: {row}")
    return [(str(row["text"]), str(row["label"])) for row in folded]


def accuracy(name: str, is_new: bool, train: Rows, test: Rows, seed: int, options: Any) -> float:
    labels = sorted({label for _, label in train + test})
    transformers.set_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(name)
    config = AutoConfig.from_pretrained(name, id2label=dict(enumerate(labels)))
    config.label2id = {label: number for number, label in enumerate(labels)}
    kind = AutoModelForSequenceClassification
    model = kind.from_config(config) if is_new else kind.from_pretrained(name, config=config)
    length = min(options.max_length, config.max_position_embeddings - 2)

    def encode(rows: Rows) -> list[dict[str, Any]]:
        return [
            {**tokenizer(text, truncation=True, max_length=length), "label": labels.index(label)}
            for text, label in rows
        ]

    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            learning_rate=options.lr,
            num_train_epochs=options.epochs,
            warmup_steps=0.1,
            per_device_train_batch_size=16,
            dataloader_pin_memory=False,
            save_strategy="no",
            disable_tqdm=True,
            seed=seed,
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=encode(train), processing_class=tokenizer
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        result = trainer.predict(encode(test))
    if options.save and name == options.model and not is_new:
        trainer.save_model(options.save)
    return float((result.predictions.argmax(axis=1) == result.label_ids).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an export")
    parser.add_argument("labelled", type=Path)
    parser.add_argument("--baseline", action="append", default=[], help="a hub name or folder")
    parser.add_argument("--save", help="a folder for your fine-tuned model")
    parser.add_argument("--lr", type=float, default=5e-4, help="about 3e-5 for a base-sized model")
    parser.add_argument("--epochs", type=float, default=4)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--max-length", type=int, default=64)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    train: Rows = []
    test: Rows = []
    for row in read_rows(options.labelled):  # Hashing the text keeps duplicates in one split.
        (train if hashlib.sha256(row[0].encode()).digest()[0] % 3 else test).append(row)
    if not test or len({label for _, label in train}) < 2:
        raise SystemExit(f"error: {options.labelled} needs more rows, with two labels or more.")
    commonest = Counter(label for _, label in train).most_common(1)[0][0]
    print(
        f"{len(train)} rows to train on, {len(test)} to test on. Accuracy, and its range by seed:"
    )
    print(
        f"{statistics.mean(label == commonest for _, label in test):.3f}{'':18}always {commonest}"
    )
    contenders = [(options.model, True), (options.model, False)]
    for name, is_new in contenders + [(name, False) for name in options.baseline]:
        scores = [
            accuracy(name, is_new, train, test, seed, options) for seed in range(options.seeds)
        ]
        title = "the same model, not pretrained" if is_new else name
        print(f"{statistics.mean(scores):.3f} ({min(scores):.3f} to {max(scores):.3f}) {title}")


if __name__ == "__main__":
    main()
