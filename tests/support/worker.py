"""What each worker of `run_jobs` runs."""

import faulthandler
import importlib
import json
import sys
from pathlib import Path

import torch

from pretrain.distributed.joining import join_group

SECONDS_PER_JOB = 150


def main(folder):
    group = join_group()
    results = {}
    for name, (target, *arguments) in json.loads((folder / "jobs.json").read_text()).items():
        print(f"job {name}", file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(SECONDS_PER_JOB, exit=True, file=sys.__stderr__)
        module, function = target.rsplit(".", 1)
        job = getattr(importlib.import_module(f"support.{module}"), function)
        results[name] = job(group, *arguments)
    torch.save(results, folder / f"{group.rank}.pt")
    group.gather_values("jobs done", None)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
