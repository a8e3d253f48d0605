"""The held-out loss in bf16 beside that in fp32, after the same steps from the same seed.

    python -m benchmarks.precision wikitext-2/test.txt wikitext-2/valid.txt

A CPU without bf16 emulates it, which is slow but rounds in the same places. Each export is scored
in fp32, so that only the training differs.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile


def held_out_loss(settings: list[str], precision: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        for command, own in (("train", precision), ("evaluate", "fp32")):
            words = [*settings, f"output_dir={folder}", f"execution.precision={own}"]
            output = subprocess.check_output([sys.executable, "-m", "pretrain", command, *words])
    return float(json.loads(output)["eval/loss"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train")
    parser.add_argument("held_out")
    parser.add_argument("--models", nargs="+", default=["bert", "modernbert"])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    print("| model | seed | fp32 | bf16 |\n| --- | --- | --- | --- |")
    for model in arguments.models:
        for seed in range(arguments.seeds):
            settings = [
                *("bert-base-gpu", f"seed={seed}", "tokenizer.train.vocab_size=2000"),
                f"model.architecture={model}",
                "model.config={num_hidden_layers: 4, hidden_size: 128}",
                f"data={{train: {arguments.train}, eval: {arguments.held_out}}}",
                "data={max_length: 64, eval_max_examples: 256}",
                f"train={{steps: {arguments.steps}, batch_size: 32}}",
                "optimizer.lr=2e-3",
                "execution={micro_batch_size: 32, threads: 1}",
            ]
            losses = (held_out_loss(settings, precision) for precision in ("fp32", "bf16"))
            print(f"| {model} | {seed} | {' | '.join(f'{x:.4f}' for x in losses)} |", flush=True)


if __name__ == "__main__":
    main()
