"""Runs the parts of the GPU check and writes its report. Start it with launch/gpu-check.sh.

Each part is a few commands with one time limit. A part that fails does not stop the later ones.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parent.parent
SECONDS_FOR_A_PART = 560  # With the set-up and the report, a command stays under 10 minutes.
LINES_OF_A_FAILURE = 60
TEST_FILES = [
    "tests/training/test_gpu_path.py",
    "tests/models/test_attention.py",
    "tests/models/test_fast_types.py",
    "tests/objectives/test_causal_and_mixed.py",
]
SHRUNKEN = [
    "model.config={hidden_size: 24, num_hidden_layers: 2, vocab_size: 2001}",
    "data.max_length=32",
    "train.batch_size=8",
    "execution={device: cpu, compile: true, micro_batch_size: 4, threads: 1}",
]

Command = list[str]


@dataclass(frozen=True)
class Check:
    folder: Path
    is_rehearsal: bool

    def module(self, name: str, *arguments: object) -> Command:
        return [sys.executable, "-m", name, *map(str, arguments)]

    def tests(self) -> Iterator[Command]:
        marks, processes = ("not gpu", 2) if self.is_rehearsal else ("gpu", 6)
        options = ["-q", "--tb=short", "-m", marks, "-n", processes, "--disable-warnings"]
        yield self.module("pytest", *TEST_FILES, *options)

    def speed(self, recipe: str) -> Iterator[Command]:
        # Packed rows are nearly full, so their tokens are counted as if they were.
        contenders = ["product", "product data.layout=packed", "tuned+compile", "trainer"]
        if recipe == "bert-base-gpu":
            contenders += ["product execution.compile=false", "product execution.bitwise=true"]
        size = ["--rounds", "2", "--steps", "1", *(f"--set={s}" for s in SHRUNKEN)]
        yield self.module(
            "benchmarks.speed",
            *(recipe, "-np", 1, "--text", self._text(), "--contenders", ",".join(contenders)),
            *(size if self.is_rehearsal else ["--rounds", "5", "--steps", "4"]),
        )

    def workers(self, task: str) -> Iterator[Command]:
        yield self._install_horovod()
        device = "cpu" if self.is_rehearsal else "cuda"
        yield self.module("benchmarks.gpu_check_workers", task, device, self.folder / task)

    def dry_run(self) -> Iterator[Command]:
        settings = [f"data.train={self._text()}", "tokenizer.train.vocab_size=2000"]
        settings += SHRUNKEN if self.is_rehearsal else ["model.config.vocab_size=30522"]
        yield self.module("benchmarks.gpu_check_dry_run", "bert-base-gpu", *settings)

    def _install_horovod(self) -> Command:
        import torch

        from pretrain.install.build import BuildSettings, without_nccl_if_impossible

        flags: list[object] = ["--nccl"]
        if self.is_rehearsal:  # A rehearsal builds for an H100 if it finds the CUDA toolkit.
            recipe = BuildSettings(str(torch.__version__), torch.version.cuda, ("90",))
            can_build = torch.version.cuda and without_nccl_if_impossible(recipe) == recipe
            flags = ["--nccl", "--cuda-arch", "90"] if can_build else []
        for source in (ROOT / "gpu-check-bundle").glob("horovod-*.tar.gz"):
            flags += ["--source", source]
        # The build's progress goes to stderr, so that it is in the log and not in the report.
        return ["sh", "-c", '"$@" >&2', "sh", *self.module("pretrain", "install-horovod", *flags)]

    def _text(self) -> Path:
        """Write a corpus so long that its one short sequence is rarely drawn, as in a real run."""
        from pretrain.data.readers.python_docs import builtin_file

        path = self.folder / "text.txt"
        text = builtin_file("builtin:python-docs-train", "data.train", self.folder).read_bytes()
        path.write_bytes((text + b"\n") * (1 if self.is_rehearsal else 50))
        return path


# The parts that reveal the most come first.
PARTS: dict[str, tuple[str, Callable[[Check], Iterator[Command]]]] = {
    "tests": ("the GPU tests", Check.tests),
    "verify": (
        "build Horovod with NCCL, and verify on 2 and 3 workers",
        partial(Check.workers, task="verify"),
    ),
    "bert": (
        "BERT-base's speed, beside its peers and bitwise mode",
        partial(Check.speed, recipe="bert-base-gpu"),
    ),
    "bitwise": ("one SHA-256 on 1, 2 and 3 workers", partial(Check.workers, task="bitwise")),
    "electra": ("ELECTRA-base's speed", partial(Check.speed, recipe="electra-base-gpu")),
    "modernbert": ("ModernBERT-base's speed", partial(Check.speed, recipe="modernbert-base-gpu")),
    "dry-run": ("a simulated large run, and the micro-batch size it suggests", Check.dry_run),
}


def run_command(command: Command, log: Path, deadline: float) -> tuple[str | None, str]:
    """Return a description of the failure, or None on success, and the command's stdout."""
    import psutil

    output = log.with_suffix(".out")
    with log.open("a") as errors, output.open("w") as results:
        process = subprocess.Popen(command, stdout=results, stderr=errors, cwd=ROOT)
        try:
            status = process.wait(max(0, deadline - time.time()))
            problem = f"exit status {status}" if status else None
        except subprocess.TimeoutExpired:
            problem = "out of time"
        finally:
            if process.poll() is None:
                parent = psutil.Process(process.pid)
                for each in [*parent.children(recursive=True), parent]:
                    with suppress(psutil.Error):
                        each.kill()
                process.wait()
    return problem, output.read_text(errors="replace")


def run_part(name: str, commands: Iterator[Command], folder: Path, deadline: float) -> bool:
    """Write the part's section of the report, and return whether the part passed."""
    log, started, printed, problem = folder / f"{name}.log", time.time(), "", None
    log.unlink(missing_ok=True)
    for command in commands:
        problem, output = run_command(command, log, deadline)
        printed += output
        if problem:
            printed += "\n".join(log.read_text(errors="replace").splitlines()[-LINES_OF_A_FAILURE:])
            break
    verdict = f"FAILED ({problem})" if problem else "passed"
    section = (
        f"## {name}: {verdict}, in {time.time() - started:.0f} s\n\n```\n{printed.strip()}\n```\n"
    )
    (folder / f"{name}.md").write_text(section)
    print(section, flush=True)
    return problem is None


def write_report(folder: Path, heading: str) -> Path:
    """Join the sections of all parts, including those that earlier commands ran."""
    sections = [
        path.read_text() if (path := folder / f"{name}.md").exists() else f"## {name}: not run\n"
        for name in PARTS
    ]
    (folder / "report.md").write_text("\n".join([heading, *sections]))
    return folder / "report.md"


def describe_host(is_rehearsal: bool) -> str:
    import torch
    import transformers

    gpus = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    if not (gpus or is_rehearsal):
        print("error: torch sees no GPU here. To run on the CPU, add --rehearse.", file=sys.stderr)
        raise SystemExit(2)
    title = "Rehearsal on the CPU: its speeds mean nothing" if is_rehearsal else ", ".join(gpus)
    return (
        f"# {title}\n\nPython {sys.version.split()[0]}, torch {torch.__version__}, transformers "
        f"{transformers.__version__}, {os.cpu_count()} cores.\n"
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="launch/gpu-check.sh")
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--list", action="store_true")
    arguments = parser.parse_args()
    if arguments.list:
        print("\n".join(f"{name:<12}{summary}" for name, (summary, _) in PARTS.items()))
        return 0
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part '{unknown.pop()}'. Choose from: {', '.join(PARTS)}.")
    if arguments.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["HF_HUB_OFFLINE"] = "1"
    heading = describe_host(arguments.rehearse)
    folder = ROOT / "runs/gpu-check" / ("rehearsal" if arguments.rehearse else "")
    folder.mkdir(parents=True, exist_ok=True)
    check, started = Check(folder, arguments.rehearse), os.environ.get("GPU_CHECK_STARTED_AT")
    failed = []
    for name in arguments.parts or PARTS:
        summary, commands = PARTS[name]
        print(f"Running '{name}': {summary}.", flush=True)
        # The first part's time includes the set-up. A rehearsal may be on a much slower machine.
        begun = time.time() if arguments.rehearse or not started else float(started)
        deadline, started = begun + SECONDS_FOR_A_PART * (3 if arguments.rehearse else 1), None
        if not run_part(name, commands(check), folder, deadline):
            failed.append(name)
        report = write_report(folder, heading)
    print(f"{'FAILED: ' + ', '.join(failed) if failed else 'All passed'}. The report is {report}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
