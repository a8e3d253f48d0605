"""What each worker of `run_jobs` runs: one list of jobs after another, as they appear."""

import faulthandler
import gc
import importlib
import itertools
import json
import sys
import time
from pathlib import Path

from pretrain.distributed.environment import join_group
from pretrain.resources import collect_rarely

SECONDS_PER_JOB = 150


def run(group, folder):
    import torch

    results = {}
    for name, (target, *arguments) in json.loads((folder / "jobs.json").read_text()).items():
        print(f"job {name}", file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(SECONDS_PER_JOB, exit=True, file=sys.__stderr__)
        module, function = target.rsplit(".", 1)
        job = getattr(importlib.import_module(f"support.{module}"), function)
        results[name] = job(group, *arguments)
        # Later collections then skip the imported libraries, which took half of a small job's time.
        gc.collect()
        gc.freeze()
    torch.save(results, folder / f"{group.rank}.pt")
    group.gather_values("jobs done", None)
    faulthandler.cancel_dump_traceback_later()
    (folder / f"{group.rank}.done").touch()


def main(inbox):
    collect_rarely()
    group = join_group()
    for number in itertools.count():
        while not (inbox / str(number)).exists():
            time.sleep(0.02)
        run(group, inbox / str(number))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
