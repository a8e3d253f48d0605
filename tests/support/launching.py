"""Real processes, each with a time limit. One horovodrun launch serves many jobs."""

import json
import subprocess
import sys
from pathlib import Path

import torch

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


def run_jobs(worker_count, jobs, folder):
    """Run `jobs`, {name: ["module.function", *arguments]}, on every worker, in order.

    Returns {name: [what the function returned on each rank]}.
    """
    folder.mkdir()
    (folder / "jobs.json").write_text(json.dumps(jobs))
    result = horovodrun(
        worker_count, "-m", "support.worker", folder, cwd=TESTS, timeout_seconds=400
    )
    assert result.status == 0, result.stdout[-3000:] + result.stderr[-6000:]
    by_rank = [
        torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(worker_count)
    ]
    return {name: [results[name] for results in by_rank] for name in jobs}
