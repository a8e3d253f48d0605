"""What a step asks of a GPU, counted without one: operators, waits and compiled graphs.

    python -m benchmarks.step_counts --text wikitext-2/valid.txt

docs/measurements.md gives the method.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.meta_device import OperatorLog, meta_trainer
from pretrain.config.loader import load_config
from pretrain.distributed.group import SingleWorker
from pretrain.training.evaluation import evaluate
from pretrain.training.plan import plan_run
from pretrain.training.trainer import Trainer

RECIPES = {"bert-base": 30522, "electra-base": 30522, "modernbert-base": 50368}
GRAPH_STEPS = 4


def operators_and_waits(plan: Any) -> dict[str, int]:
    """Of a step after the first."""
    with meta_trainer(plan) as trainer:
        with OperatorLog():
            trainer.take_step()
        with OperatorLog() as update:
            trainer.begin_step()
        with OperatorLog() as optimizer:
            trainer.apply_update()
    waits = update.counts["wait"] + optimizer.counts["wait"]
    return {
        "update": len(update.names) - update.counts["wait"],
        "optimizer": len(optimizer.names) - optimizer.counts["wait"],
        "waits": waits,
    }


@contextmanager
def counting_graphs() -> Iterator[list[Any]]:
    """torch.compile traces as usual, and each graph is listed and then run as it is."""
    graphs: list[Any] = []

    def backend(graph: Any, _: Any) -> Any:
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    with patch("torch.compile", partial(torch.compile, backend=backend)):
        yield graphs


def compiled_graphs(plan: Any) -> int:
    """Through an evaluation, some steps and another evaluation."""
    assert plan.eval_examples
    with counting_graphs() as graphs:
        trainer = Trainer(plan, SingleWorker())
        for step_count in (GRAPH_STEPS, 0):
            evaluate(
                plan.config, trainer.objective, plan.eval_examples, trainer.hardware, trainer.group
            )
            for _ in range(step_count):
                trainer.take_step()
    return len(graphs)


def measure(recipe: str, text: str) -> dict[str, int]:
    def plan(*overrides: str) -> Any:
        data = f"data={{train: {text}, eval: {text}, eval_max_examples: 100, eval_copies: keep}}"
        common = [
            data,
            "tokenizer.train.vocab_size=2000",
            "execution={device: cpu, precision: fp32, micro_batch_size: 8, compile: false}",
        ]
        return plan_run(load_config(recipe, [*common, *overrides]))

    def narrow(layer_count: int) -> list[str]:
        fields = f"hidden_size: 12, embedding_size: null, num_hidden_layers: {layer_count}"
        return [f"model.config={{{fields}}}", "train.batch_size=64"]

    size = 8
    vocabulary = f"model.config.vocab_size={RECIPES[recipe]}"
    one, two = (
        operators_and_waits(plan(vocabulary, f"train.batch_size={n * size}")) for n in (1, 2)
    )
    return {
        "operators in a micro-batch": two["update"] - one["update"],
        "operators in the optimizer": two["optimizer"],
        "waits in a step of two micro-batches": two["waits"],
        "compiled graphs": compiled_graphs(plan(*narrow(5), "execution.compile=true")),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--text", default="builtin:python-docs-train")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args(argv)
    counts = {recipe: measure(recipe, arguments.text) for recipe in RECIPES}
    if arguments.json:
        print(json.dumps(counts))
        return
    print(f"| | {' | '.join(RECIPES)} |\n{'| --- ' * (1 + len(RECIPES))}|")
    for name in counts["bert-base"]:
        cells = [f"{counts[r][name]:,}" for r in RECIPES]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
