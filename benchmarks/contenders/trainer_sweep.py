"""A share of a fine-tuning sweep with transformers' Trainer, and no code of horovod-pretrain.

It tokenizes once, pads each batch only to its longest row, evaluates only at the end, writes no
checkpoint, and saves a model only if it is the best so far. It prints one JSON object a trial.
"""

from __future__ import annotations

import csv
import json
import sys
from itertools import groupby, product
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from scipy.stats import spearmanr
from seqeval.metrics import f1_score

MAX_LENGTH = 128
Rows = list[tuple[Any, ...]]  # Each has the tokenizer's arguments, and then the label.


def read(kind: str, path: str) -> Rows:
    with open(path, newline="", encoding="utf-8") as file:
        if kind == "classification":
            return [(row["text"], row["category"]) for row in csv.DictReader(file)]
        if kind == "similarity":
            return [(r["sentence1"], r["sentence2"], r["score"]) for r in map(json.loads, file)]
        sentences = (list(rows) for is_text, rows in groupby(map(str.split, file), bool) if is_text)
        return [tuple(map(list, zip(*rows, strict=True))) for rows in sentences]


def encode(kind: str, rows: Rows, labels: list[str], tokenizer: Any) -> list[dict[str, Any]]:
    *texts, targets = map(list, zip(*rows, strict=True))
    words = kind == "tagging"
    encoded = tokenizer(*texts, is_split_into_words=words, truncation=True, max_length=MAX_LENGTH)
    examples = []
    for number, target in enumerate(targets):
        if words:
            ids = encoded.word_ids(number)
            target = [
                -100 if word in (None, before) else labels.index(target[word])
                for before, word in zip([None, *ids], ids, strict=False)
            ]
        elif kind == "classification":
            target = labels.index(target)
        examples.append({name: rows[number] for name, rows in encoded.items()} | {"labels": target})
    return examples


def score(kind: str, output: Any, labels: list[str]) -> float:
    expected, logits = output.label_ids, output.predictions
    if kind == "classification":
        return float(np.mean(logits.argmax(-1) == expected))
    if kind == "similarity":
        return float(spearmanr(logits.ravel(), expected.ravel()).statistic)
    tags, predicted = (
        [[labels[id_] for id_ in row[real]] for row, real in zip(ids, expected >= 0, strict=True)]
        for ids in (expected, logits.argmax(-1))
    )
    return float(f1_score(tags, predicted))


def main(job: dict[str, Any]) -> None:
    transformers.logging.set_verbosity_error()
    probe, sweep, kind = job["probe"], job["finetune"], job["probe"]["kind"]
    rows = {part: read(kind, probe[part]) for part in ("train", "dev", "test")}
    labels = sorted({str(label) for row in rows["train"] for label in np.ravel(row[-1])})
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    parts = {part: encode(kind, each, labels, tokenizer) for part, each in rows.items()}
    head, collator = "SequenceClassification", transformers.DataCollatorWithPadding(tokenizer)
    if kind == "tagging":
        head = "TokenClassification"
        collator = transformers.DataCollatorForTokenClassification(tokenizer)
    trials, best = list(product(sweep["rates"], range(sweep["seeds"]))), -np.inf
    for rate, seed in trials[job["rank"] :: job["size"]]:
        transformers.set_seed(seed)
        model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(
            job["model"],
            num_labels=1 if kind == "similarity" else len(labels),
            attn_implementation=job["attention"],
        )
        arguments = transformers.TrainingArguments(
            str(Path(job["folder"], str(job["rank"]))),
            learning_rate=rate,
            seed=seed,
            num_train_epochs=sweep["epochs"],
            max_steps=sweep.get("max_steps") or -1,
            per_device_train_batch_size=32,
            per_device_eval_batch_size=32,
            train_sampling_strategy=job["sampling"],
            warmup_steps=0.1,
            weight_decay=0.01,
            optim="adamw_torch_fused",
            bf16=job["precision"] == "bf16",
            use_cpu=True,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, collator, parts["train"])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        dev, test = (score(kind, trainer.predict(parts[p]), labels) for p in ("dev", "test"))
        if dev > best:
            best = dev
            trainer.save_model()
        print(json.dumps({"rate": rate, "dev": dev, "test": test}), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
