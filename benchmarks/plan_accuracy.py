"""Plans a run for each budget, trains it, and prints the share of the budget that it used.

    python -m benchmarks.plan_accuracy run.yaml --hours 0.02 0.1 --workers 1 2
    python -m benchmarks.plan_accuracy encoder data.train=corpus --hours 0.05

Both commands run as a user would start them. Use a quiet machine, since a plan assumes that the
run gets the speed that was measured.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pretrain.config.loader import load_config


def seconds_of(*words: object) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "pretrain", *map(str, words)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--hours", type=float, nargs="+", default=[0.02])
    parser.add_argument("--workers", type=int, nargs="+", default=[2], help="0 leaves out -np")
    arguments = parser.parse_args()
    print("hours  workers  planning       tokens  training  share of the budget")
    for hours, workers in itertools.product(arguments.hours, arguments.workers):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            file, flags = Path(folder, "planned.yaml"), ["-np", workers] * bool(workers)
            config = [arguments.config, *arguments.overrides, f"output_dir={folder}/run"]
            planning = seconds_of("plan", *config, "--hours", hours, "--out", file, *flags)
            training = seconds_of("train", file, *flags)
            print(
                f"{hours:5g}  {workers:7}  {planning:6.0f} s  {load_config(file).train.tokens:11,}"
                f"  {training:6.0f} s  {training / 3600 / hours:.0%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
