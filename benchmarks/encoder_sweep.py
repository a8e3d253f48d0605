"""Varies one setting of the recipe `encoder` at a time, and prints each change of held-out loss.

    python -m benchmarks.encoder_sweep novels.txt held-out.txt --size 4M --tokens 2M

A rule holds at a size and a length if no change of its value gains more than another seed does.
--only takes the beginnings of the variations' names, and --set adds a variation of your own.
"""

from __future__ import annotations

import json
from concurrent.futures import ThreadPoolExecutor

from benchmarks.scored_runs import Run, argument_parser, run_of
from pretrain.config.loader import load_config
from pretrain.config.schema import Config
from pretrain.config.values import final_value
from pretrain.training.inputs import load_inputs

MIX = [{"mask_prob": 0.05, "share": 0.8}, {"mask_prob": 0.5, "share": 0.2}]
HIGH_MIX = [{"mask_prob": 0.25, "share": 0.5}, {"mask_prob": 0.5, "share": 0.5}]


def variations(derived: Config) -> dict[str, list[str]]:
    fields, batch = derived.model.config, final_value(derived.train.batch_size)
    scaled = {
        "rate": ("optimizer.lr", derived.optimizer.lr),
        "batch": ("train.batch_size", batch),
        "initial scale": ("model.config.initializer_range", fields["initializer_range"]),
        "weight decay": ("optimizer.weight_decay", derived.value_of("optimizer.weight_decay")),
    }
    return {
        "another seed": ["seed=1"],
        "no neighbor_init": ["model.neighbor_init=false"],
        "no causal start": ["phases=[]"],
        "causal for 60%": ["phases.1.start_ratio=0.6"],
        "AdamW": ["optimizer.name=adamw", f"optimizer.lr={derived.optimizer.lr / 2}"],
        "head under AdamW": ["optimizer.includes_head=false"],
        "GELU in the head": ["model.config.classifier_activation=gelu"],
        "momentum 0.95 and 0.9": ["optimizer={momentum: 0.95, betas: [0.9, 0.98]}"],
        "masks 30%": ["objective.mask_prob=0.3"],
        "masks 15%": ["objective.mask_prob=0.15"],
        "mix of 5% and 50%": [f"objective.mask_mix={json.dumps(MIX)}"],
        "mix of 25% and 50%": [f"objective.mask_mix={json.dumps(HIGH_MIX)}"],
        "ramp": [f"train.batch_size={{from: {batch // 4}, to: {batch}, ratio: 0.25}}"],
        "short decay": ["schedule.decay_ratio=0.2"],
        "wider": [f"model.config.hidden_size={fields['hidden_size'] + 32}"],
        "narrower": [f"model.config.hidden_size={fields['hidden_size'] - 32}"],
    } | {
        f"{name} times {factor}": [f"{key}={value * factor}"]
        for name, (key, value) in scaled.items()
        for factor in (0.5, 2)
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--size", default="1M")
    parser.add_argument("--tokens", default="500k")
    parser.add_argument("--only", nargs="*", default=[""], metavar="NAME")
    parser.add_argument("--set", nargs="+", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    common = [f"model.size={arguments.size}", f"train.tokens={arguments.tokens}", "seed=0"]
    recipe = run_of(arguments, "encoder", common)
    config = load_config("encoder", [*recipe.settings, f"data.train={arguments.train}"])
    chosen = {
        name: settings
        for name, settings in variations(load_inputs(config).config).items()
        if name.startswith(tuple(arguments.only))
    } | {" ".join(settings): settings for settings in arguments.set}
    runs = [run_of(arguments, "encoder", [*common, *settings]) for settings in chosen.values()]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        scores = pool.map(Run.score, [recipe, *runs])
        loss = next(scores).loss
        print(f"The recipe's loss is {loss:.3f}.\n\n| variation | change of loss |\n| --- | --- |")
        for name, score in zip(chosen, scores, strict=True):
            print(f"| {name} | {score.loss - loss:+.3f} |", flush=True)


if __name__ == "__main__":
    main()
