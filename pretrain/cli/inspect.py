"""pretrain inspect"""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pretrain.cli.common import checked_config
from pretrain.data.order import training_draws
from pretrain.errors import InputError


def run(arguments: Namespace) -> int:
    if arguments.save and not arguments.save.absolute().parent.is_dir():
        raise InputError(f"--save: there is no folder {arguments.save.parent}. Make it first.")
    with checked_config(arguments, ["train"]) as config:
        from pretrain.training.preparation import gather_materials

        materials = gather_materials(config)
        examples = materials.examples("train")
        draws = training_draws(config.seed, arguments.step, config.train.batch_size, len(examples))
        batch = materials.build_objective().make_batch(examples.rows(draws))
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in batch.inputs.items()}
    if arguments.save:
        with arguments.save.open("wb") as file:
            np.savez(file, **arrays)
    counts = ", ".join(f"{count:,} for {term}" for term, count in batch.counts.items())
    print(f"step {arguments.step}: {len(draws)} examples; tokens counted: {counts}")
    print("A token to predict shows as [input|label].")
    for row in range(min(arguments.rows, len(draws))):
        print(f"\nrow {row} (example {draws.indices[row]})")
        print(
            _render_row(materials.tokenizer.stock, {n: array[row] for n, array in arrays.items()})
        )
    if len(draws) > arguments.rows:
        print(f"\n{len(draws) - arguments.rows} more rows: see them with --rows {len(draws)}")
    return 0


def _render_row(tokenizer: Any, row: dict[str, NDArray[np.int64]]) -> str:
    real = row["attention_mask"] == 1
    tokens = tokenizer.convert_ids_to_tokens(row["input_ids"][real].tolist())
    for position, label in enumerate(row["labels"][real].tolist()):
        if label >= 0:
            tokens[position] = f"[{tokens[position]}|{tokenizer.convert_ids_to_tokens(label)}]"
    return " ".join(tokens)
