"""Do new embeddings that start from their subwords beat random ones, after the same short run?

    python -m benchmarks.vocabulary TRAIN HELD_OUT

Both files have one text on each line. Each line of the result is a run of `pretrain train`, and the
runs under one tokenizer see the same batches and masks.

The measure is a loss per character, so that it does not depend on the size of a token. It uses only
transformers. The same 15% of the held-out words are hidden under every tokenizer, each behind
as many masks as it has tokens, and the loss of those tokens is divided by the words' characters.
"""

import argparse
import contextlib
import io
import json
import random
import re
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForMaskedLM, AutoTokenizer

from pretrain.cli.main import main as pretrain
from pretrain.config.loader import load_config
from pretrain.training.inputs import load_inputs

HIDDEN_FRACTION = 0.15
WORDS_PER_TEXT = 20  # Longer held-out texts are cut, so that they fit a row under every tokenizer.
ROWS_AT_ONCE = 32


def loss_per_character(folder: Path, texts: list[str]) -> float:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForMaskedLM.from_pretrained(folder).eval()
    chosen: list[torch.Tensor] = []  # The output layer runs at the hidden tokens only.
    model.get_output_embeddings().register_forward_pre_hook(lambda _, rows: rows[0][chosen[-1]])
    draws, total, character_count = random.Random(0), 0.0, 0
    for first in range(0, len(texts), ROWS_AT_ONCE):
        rows = texts[first : first + ROWS_AT_ONCE]
        inputs = tokenizer(rows, padding=True, return_offsets_mapping=True, return_tensors="pt")
        starts, ends = inputs.pop("offset_mapping").unbind(-1)
        is_hidden = torch.zeros_like(starts, dtype=torch.bool)
        for number, row in enumerate(rows):
            for word in re.finditer(r"\w+", row):
                if draws.random() < HIDDEN_FRACTION:
                    is_hidden[number] |= (starts[number] < word.end()) & (
                        ends[number] > word.start()
                    )
                    character_count += len(word[0])
        labels = inputs["input_ids"][is_hidden]
        inputs["input_ids"][is_hidden] = tokenizer.mask_token_id
        chosen.append(is_hidden)
        with torch.no_grad():
            total += F.cross_entropy(model(**inputs).logits, labels, reduction="sum").item()
    return total / character_count


def save_start(config_file: Path, overrides: list[str], folder: Path, is_random: bool) -> None:
    """Save the model before its first step. With `is_random`, its new rows are drawn anew."""
    inputs = load_inputs(load_config(str(config_file), overrides))
    model = inputs.build_objective().networks()[""]
    if is_random:
        assert inputs.source.vocabulary_change
        old = AutoTokenizer.from_pretrained(inputs.source.folder).get_vocab()
        new_ids = sorted(i for token, i in inputs.tokenizer.token_ids.items() if token not in old)
        table, bias = model.get_input_embeddings().weight, model.get_output_embeddings().bias
        # This is how transformers initializes a row that it has no weights for.
        rows = torch.randn(len(new_ids), table.shape[1]) * model.config.initializer_range
        table.data[new_ids], bias.data[new_ids] = rows, 0.0
    model.save_pretrained(folder)
    inputs.tokenizer.transformers.save_pretrained(folder)


def measure(
    config_file: Path, overrides: list[str], is_random: bool, seed: int, texts: list[str]
) -> tuple[float, float]:
    """The loss per character before and after the run."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        start, overrides = Path(scratch, "start"), [*overrides, f"seed={seed}"]
        save_start(config_file, overrides, start, is_random)
        if is_random:
            overrides = [f"model.init_from={start}", f"seed={seed}"]
        if status := pretrain(["train", str(config_file), *overrides, f"output_dir={scratch}/run"]):
            raise SystemExit(status)
        export = Path(scratch, "run", "export")
        return loss_per_character(start, texts), loss_per_character(export, texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("held_out", type=Path)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2", help="a BERT")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--learn-tokens", type=int, default=500)
    parser.add_argument("--vocab-size", type=int, default=8000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--only", default="", help="a pattern for the names of the runs to make")
    arguments = parser.parse_args()

    lines = arguments.held_out.read_text(encoding="utf-8").splitlines()
    texts = [" ".join(line.split()[:WORDS_PER_TEXT]) for line in lines if line.strip()]
    added = [f"tokenizer.learn_tokens={arguments.learn_tokens}"]
    new = ["model.new_vocabulary=true", f"tokenizer.train.vocab_size={arguments.vocab_size}"]
    new.append("tokenizer.strip_accents=true")  # The default model's tokenizer does the same.
    embeddings_first = f"train.embeddings_only_steps={arguments.steps // 5}"
    variants = {
        "the model's vocabulary": ([], False),
        "added words, random": (added, True),
        "added words, from subwords": (added, False),
        "new vocabulary, random": (new, True),
        "new vocabulary, from subwords": (new, False),
        "the same, embeddings first": ([*new, embeddings_first], False),
    }
    with tempfile.TemporaryDirectory() as scratch:
        data = {"train": str(arguments.train), "cache_dir": scratch, "max_length": 64}
        config: dict[str, Any] = {
            "output_dir": f"{scratch}/unused",
            "model": {"init_from": arguments.model},
            "data": data | {"document": "line"},
            "objective": {"name": "mlm", "masking": "word"},
            "optimizer": {"lr": arguments.lr},
            "schedule": {"warmup_ratio": 0.1},
            "train": {"steps": arguments.steps, "batch_size": 16},
            "execution": {"threads": 1},
        }
        config_file = Path(scratch, "run.yaml")
        config_file.write_text(json.dumps(config), encoding="utf-8")
        print(f"Nats per character, before and after {arguments.steps} steps, and after by seed:")
        for name, (overrides, is_random) in variants.items():
            if not re.search(arguments.only, name):
                continue
            results = [
                measure(config_file, overrides, is_random, s, texts) for s in arguments.seeds
            ]
            before, after = map(statistics.mean, zip(*results, strict=True))
            by_seed = ", ".join(f"{loss:.3f}" for _, loss in results)
            print(f"{name:28} {before:.3f} {after:.3f} ({by_seed})", flush=True)


if __name__ == "__main__":
    main()
