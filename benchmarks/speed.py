"""Times our trainer, other trainers and a matmul-only baseline on the same work and cores.

    python -m benchmarks.speed bert modernbert distilbert deberta-v3 mpnet
    python -m benchmarks.speed bert --contenders product,product@1         1 against 2 workers
    python -m benchmarks.speed bert-base-gpu -np 1 --steps 5               on a GPU

A contender is a module in benchmarks/contenders, and `product` is our trainer. The contenders take
turns of a few steps, and speed ratios are computed within each round. See docs/measurements.md.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from benchmarks.figures import spread
from benchmarks.job import Job, command, unpack_revision, write_job
from benchmarks.turns import WARM_UP_STEPS, Runner, Turn
from pretrain.training.hardware import gpu_peak_flops

CONTENDERS = "product,tuned,tuned+compile,trainer,limit"
# A run of this length compiles by default, as a real one does. The benchmark ends it early.
LONG_RUN = ["train.steps=1000000", "schedule.total_steps=1000000"]
_COMMON = [
    "data={layout: blocks, segments: 1, short_sequence_prob: 0}",
    "optimizer.bias_correction=true",
    "train.batch_size=32",
    "execution={device: cpu, threads: 1, log_every: 10}",
]
_DEBERTA_V3 = (
    "relative_attention: true, position_biased_input: false, position_buckets: 256, "
    "pos_att_type: [p2c, c2p], share_att_key: true, norm_rel_ebd: layer_norm"
)


def _small(architecture: str, fields: str = "") -> list[str]:
    return [
        f"model={{architecture: {architecture}, config: null}}",
        f"model.config={{num_hidden_layers: 4, hidden_size: 256, {fields}}}",
        "objective={name: mlm}",
    ]


# Each workload is a list of overrides of the shipped electra-small config.
WORKLOADS = {
    **{name: _small(name) for name in ("bert", "modernbert", "distilbert", "esm", "eurobert")},
    "deberta-v3": _small("deberta-v2", _DEBERTA_V3),
    # MPNet's padding id is 1, as in a tokenizer that is trained here.
    "mpnet": [*_small("mpnet", "vocab_size: 30522"), "tokenizer={train: {vocab_size: 2000}}"],
    "electra": [],
    "paragraphs": [*_small("bert"), "data={layout: lines, max_length: 256}", "train.batch_size=64"],
}
# These are the shipped GPU recipes and their vocabulary sizes. The benchmark trains a tokenizer on
# its text, so that nothing is downloaded.
GPU_RECIPES = {"bert-base-gpu": 30522, "electra-base-gpu": 30522, "modernbert-base-gpu": 50368}


def recipe_of(workload: str) -> tuple[str, list[str]]:
    """Return a shipped config, and the overrides that turn it into the workload."""
    if workload in WORKLOADS:
        return "electra-small", [*_COMMON, *WORKLOADS[workload]]
    return workload, [
        "tokenizer.train.vocab_size=2000",
        f"model.config.vocab_size={GPU_RECIPES[workload]}",
        "data.max_length=512",
        "train.batch_size=256",
        "execution={device: cuda, precision: bf16, micro_batch_size: 64, log_every: 10}",
    ]


def measure(job: Job, arguments: argparse.Namespace) -> dict[str, list[Turn]]:
    with ExitStack() as stack:
        runners = {}
        for number, name in enumerate(arguments.contenders.split(",")):
            contender, *overrides = name.split(" ")
            contender, _, count = contender.partition("@")
            worker_count = int(count or arguments.np)
            words, settings = command(contender, job, worker_count)
            words += [*LONG_RUN, *overrides, f"output_dir={job.folder}/run-{number}"]
            log = Path(job.folder, f"{number}-{contender}.log")
            try:
                runner = Runner(words, worker_count, settings, log)
            except RuntimeError as error:  # The other contenders can still be measured.
                print(f"{name} did not start. {error}\n", flush=True)
                continue
            runners[name] = stack.enter_context(closing(runner))
        turns: dict[str, list[Turn]] = {name: [] for name in runners}
        for number in range(arguments.rounds):
            for name in list(runners)[:: -1 if number % 2 else 1]:
                turns[name].append(runners[name].take_turn(arguments.steps))
    return turns


def report(job: Job, turns: dict[str, list[Turn]], steps_per_turn: int) -> None:
    first_name, first = next(iter(turns.items()))
    untimed = int(job.device == "cuda")  # On a GPU, `Clock` does not time the first step of a turn.
    starts = [WARM_UP_STEPS + untimed + n * (untimed + steps_per_turn) for n in range(len(first))]
    tokens = [sum(job.tokens_per_step[start : start + steps_per_turn]) for start in starts]
    print(f"| | real tokens/s | {first_name} over it | peak MB a worker |\n|{' --- |' * 4}")
    for name, own in turns.items():
        rates = [count / turn.seconds for count, turn in zip(tokens, own, strict=True)]
        ratios = [turn.seconds / ours.seconds for turn, ours in zip(own, first, strict=True)]
        memory = f"{own[-1].peak_bytes / 1e6:,.0f}"
        print(f"| {name} | {spread(rates, ',.0f')} | {spread(ratios, '.2f')} | {memory} |")
    print()
    report_scaling(turns)
    if job.device == "cuda":
        report_share_of_peak(job, first_name, first, steps_per_turn)
    seconds = sum(turn.seconds for turn in first)
    print(
        f"Medians and quartiles of {len(first)} rounds of {steps_per_turn} steps. A step has "
        f"{statistics.mean(job.tokens_per_step):,.0f} real tokens, "
        f"{statistics.mean(job.flops_per_step) / 1e9:,.0f} GFLOP and one allreduce of gradients. "
        f"{first_name} waited for data {sum(t.data_wait_seconds for t in first) / seconds:.2%} "
        "of the time.\n",
        flush=True,
    )


def report_scaling(turns: dict[str, list[Turn]]) -> None:
    """Print the speed-up of each contender that also ran on one worker."""
    gains = {
        name: [one.seconds / own.seconds for one, own in zip(turns[f"{name}@1"], all_, strict=True)]
        for name, all_ in turns.items()
        if f"{name}@1" in turns
    }
    for name, values in gains.items():
        print(f"{name} is {spread(values, '.2f')} times as fast as on one worker.")
    if {"product", "limit"} <= gains.keys():
        ratios = [a / b for a, b in zip(gains["product"], gains["limit"], strict=True)]
        print(f"The product's gain is {spread(ratios, '.2f')} times the limit's.")


def report_share_of_peak(job: Job, name: str, turns: list[Turn], steps_per_turn: int) -> None:
    card = torch.cuda.get_device_name()
    if peak := gpu_peak_flops(card):
        flops = statistics.mean(job.flops_per_step) * steps_per_turn / turns[0].worker_count
        shares = [flops / turn.seconds / peak for turn in turns]
        print(f"{name} reaches {spread(shares, '.1%')} of the {card}'s peak in bf16.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="+", choices=[*WORKLOADS, *GPU_RECIPES])
    parser.add_argument("--text", help="a paragraph a line. The workload 'paragraphs' needs it")
    parser.add_argument("-np", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--steps", type=int, default=2, help="in a turn")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for all")
    parser.add_argument(
        "--contenders",
        default=CONTENDERS,
        help="default: %(default)s. NAME@N has N workers; 'product KEY=VALUE' has that setting",
    )
    parser.add_argument("--baseline", metavar="REVISION", help="for the contender 'baseline'")
    arguments = parser.parse_args()
    if "baseline" in arguments.contenders and not arguments.baseline:
        parser.error("the contender 'baseline' needs a git revision. Add --baseline REVISION.")
    if "paragraphs" in arguments.workloads and not arguments.text:
        parser.error("this workload needs a file of paragraphs. Name it with --text.")
    if arguments.rounds < 2:
        parser.error("a spread needs 2 rounds or more.")
    overrides = [
        f"data.train={arguments.text or 'builtin:python-docs-train'}",
        f"train.steps={WARM_UP_STEPS + arguments.rounds * (arguments.steps + 1) + 1}",
        *arguments.set,
    ]
    is_complete = True
    for workload in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            recipe, settings = recipe_of(workload)
            job = write_job(Path(folder), recipe, [*settings, *overrides])
            if arguments.baseline:
                unpack_revision(arguments.baseline, job.baseline_folder)
            print(f"Workload {workload}, in {job.precision}\n", flush=True)
            if turns := measure(job, arguments):
                report(job, turns, arguments.steps)
            is_complete &= len(turns) == len(arguments.contenders.split(","))
    if not is_complete:
        sys.exit("error: some contenders did not start.")


if __name__ == "__main__":
    main()
