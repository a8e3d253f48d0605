"""What `execution.overlap_allreduce` gains, between two network namespaces on a slowed link.

    python -m benchmarks.overlap bert electra --megabits 300,1000,10000      as root, with iproute2

The workloads are those of `benchmarks.speed`. Both modes live in the same two workers and take
turns, a step each. Only the ratio within a round is reported.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from contextlib import ExitStack

from benchmarks.figures import spread
from benchmarks.speed import WORKLOADS, recipe_of
from pretrain.config.loader import load_config
from pretrain.distributed.environment import join_group, launched_rank

ADDRESSES = ("10.214.0.1", "10.214.0.2")


def measure(workload: str, arguments: argparse.Namespace) -> None:
    from pretrain.training.plan import plan_run
    from pretrain.training.trainer import Trainer

    group, (recipe, settings), trainers = join_group(), recipe_of(workload), {}
    for mode in (False, True):
        own = ["data.train=builtin:python-docs-train", f"execution.overlap_allreduce={mode}"]
        trainers[mode] = Trainer(plan_run(load_config(recipe, [*settings, *own])), group)
        for _ in range(2):
            trainers[mode].take_step()
    for megabits in arguments.megabits.split(","):
        shaping = f"tc qdisc replace dev wire root tbf rate {megabits}mbit burst 1mb latency 50ms"
        subprocess.run(shaping.split(), check=True)
        ratios = []
        for number in range(arguments.rounds):
            seconds = {}
            for mode in (False, True) if number % 2 else (True, False):
                started = time.perf_counter()
                trainers[mode].take_step()
                seconds[mode] = time.perf_counter() - started
            ratios.append(seconds[False] / seconds[True])
        if group.rank == 0:
            print(f"| {workload} | {megabits} | {spread(ratios, '.2f')} |", flush=True)


def start_workers() -> int:
    """They find each other as the tasks of a Slurm step do, which needs no ssh."""
    with ExitStack() as stack:
        holders = []
        for _ in ADDRESSES:
            command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
            holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(holder)
            if not (holder.stdout and holder.stdout.readline()):
                raise SystemExit("error: making network namespaces needs root.")
            holders.append(holder.pid)
        inside = [["nsenter", "--net", "--target", str(pid)] for pid in holders]
        link = f"ip link add name wire type veth peer name wire netns {holders[1]}"
        subprocess.run([*inside[0], *link.split()], check=True)
        workers = []
        for rank, (enter, address) in enumerate(zip(inside, ADDRESSES, strict=True)):
            script = (
                f"ip link set lo up; ip addr add {address}/24 dev wire; ip link set dev wire up"
            )
            subprocess.run([*enter, "sh", "-ec", script], check=True)
            step = {
                "NODELIST": ",".join(ADDRESSES),
                "NUM_TASKS": 2,
                "TASKS_PER_NODE": "1,1",
                "ID": 0,
            }
            task = {"JOB_ID": 1, "NODEID": rank, "PROCID": rank, "LOCALID": 0}
            slurm = {f"SLURM_STEP_{name}": str(value) for name, value in step.items()}
            slurm |= {f"SLURM_{name}": str(value) for name, value in task.items()}
            command = [*enter, sys.executable, "-m", "benchmarks.overlap", *sys.argv[1:]]
            workers.append(subprocess.Popen(command, env=os.environ | slurm))
            stack.callback(workers[-1].kill)
        return max(worker.wait() for worker in workers)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="+", choices=list(WORKLOADS))
    parser.add_argument("--megabits", default="300,1000,10000", help="a second, in each direction")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if launched_rank() is not None:
        for workload in arguments.workloads:
            measure(workload, arguments)
        return 0
    from pretrain.training.plan import plan_run

    # The workers have no network, so the tokenizer is fetched here.
    plan_run(load_config("electra-small", ["data.train=builtin:python-docs-train"]))
    os.environ["HF_HUB_OFFLINE"] = "1"
    print(
        "| workload | Mbit/s | speed with overlap, over without |\n| --- | --- | --- |", flush=True
    )
    return start_workers()


if __name__ == "__main__":
    sys.exit(main())
