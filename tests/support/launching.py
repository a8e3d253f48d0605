"""Real processes, each with a time limit. One horovodrun launch serves many jobs."""

import atexit
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.disturbing import Run
from support.workspace import Result

BIN = Path(sys.executable).parent
TESTS = Path(__file__).parent.parent
# The command, less the launcher's own look at the model and data, which takes an import of
# transformers. Its workers are the usual ones.
QUICK_PRETRAIN = [
    sys.executable,
    "-c",
    "import sys; from pretrain.cli import common, main; "
    "common.check_and_prepare = lambda *_, **__: None; sys.exit(main.main())",
]


def run_process(command, timeout_seconds=240, **options):
    with subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout_seconds)
        except BaseException:
            process.terminate()  # horovodrun then ends its workers.
            try:
                process.wait(timeout=20)
            finally:
                process.kill()
            raise
    return Result(process.returncode, stdout, stderr)


def horovodrun(worker_count, *python_arguments, **options):
    command = [BIN / "horovodrun", "--gloo", "-np", worker_count, sys.executable, *python_arguments]
    return run_process(command, **options)


class _Launch:
    """Workers that serve one list of jobs after another, and are frozen in between."""

    def __init__(self, worker_count, inbox):
        self.worker_count, self.inbox, self.served = worker_count, inbox, 0
        inbox.mkdir()
        placement = ["--gloo", "-np", worker_count, "-H", f"localhost:{worker_count}"]
        command = [sys.executable, "-m", "horovod.runner.launch", *placement]
        command += [sys.executable, "-m", "support.worker", inbox]
        patient = os.environ | {"HOROVOD_GLOO_TIMEOUT_SECONDS": "7200"}
        self.run = Run(command, inbox, cwd=TESTS, env=patient)

    def serve(self, folder):
        self._signal(signal.SIGCONT)
        (self.inbox / str(self.served)).symlink_to(folder)
        self.served += 1
        self.run.wait_until(lambda: len(list(folder.glob("*.done"))) == self.worker_count, 400)
        self._signal(signal.SIGSTOP)

    def _signal(self, number):
        for worker in self.run.workers():
            worker.send_signal(number)


_launches = {}


@atexit.register
def end_launches():
    while _launches:
        _launches.popitem()[1].run.close()


def run_jobs(worker_count, jobs, folder):
    """Run `jobs`, {name: ["module.function", *arguments]}, on every worker, in order.

    Returns {name: [what the function returned on each rank]}.
    """
    folder.mkdir()
    (folder / "jobs.json").write_text(json.dumps(jobs))
    if worker_count not in _launches:
        _launches[worker_count] = _Launch(worker_count, folder / "inbox")
    try:
        _launches[worker_count].serve(folder)
    except BaseException:
        end_launches()
        raise
    by_rank = [
        torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(worker_count)
    ]
    return {name: [results[name] for results in by_rank] for name in jobs}
