"""Distils with sentence-transformers' trainer, by the settings of its layer-reduction example.

It gets the same layers as our student, and its teacher embeds only the texts that the run reads.
Tuned, it has our rate and distance, no dropout, and batches of texts with similar lengths.
"""

import argparse
import random
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import EmbedDistillLoss
from torch.utils.data import BatchSampler

BATCH_SIZE = 64


def by_length(dataset: Dataset, batch_size: int, **_: Any) -> Any:
    texts = list(dataset["sentence"])
    order = sorted(range(len(texts)), key=lambda row: len(texts[row]))
    batches = list(BatchSampler(order, batch_size, drop_last=False))
    random.Random(0).shuffle(batches)
    return BatchSampler([row for batch in batches for row in batch], batch_size, drop_last=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("teacher", "text", "out"):
        parser.add_argument(name)
    parser.add_argument("--layers", type=int, nargs="+")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--tuned", action="store_true", help="see the module's docstring")
    arguments = parser.parse_args()

    lines = Path(arguments.text).read_text().splitlines()
    texts = random.Random(0).sample(lines, min(len(lines), arguments.steps * BATCH_SIZE))
    teacher = SentenceTransformer(arguments.teacher, device="cpu")
    if arguments.bf16:
        teacher.bfloat16()
    data = Dataset.from_dict({"sentence": texts, "label": teacher.encode(texts, batch_size=128)})
    del teacher

    rates = ("hidden_dropout_prob", "attention_probs_dropout_prob") if arguments.tuned else ()
    fields = dict.fromkeys(rates, 0.0)
    student = SentenceTransformer(arguments.teacher, device="cpu", config_kwargs=fields)
    network = student.transformers_model
    assert network is not None
    network.encoder.layer = torch.nn.ModuleList(network.encoder.layer[n] for n in arguments.layers)
    network.config.num_hidden_layers = len(arguments.layers)
    settings = SentenceTransformerTrainingArguments(
        output_dir=arguments.out,
        max_steps=arguments.steps,
        per_device_train_batch_size=BATCH_SIZE,
        batch_sampler=by_length if arguments.tuned else "batch_sampler",
        learning_rate=5e-4 if arguments.tuned else 1e-4,
        warmup_steps=arguments.steps // 10,
        bf16=arguments.bf16,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    loss = EmbedDistillLoss(student, "l2" if arguments.tuned else "cosine")
    SentenceTransformerTrainer(student, settings, data, loss=loss).train()
    student.save(f"{arguments.out}/export", create_model_card=False)


if __name__ == "__main__":
    main()
