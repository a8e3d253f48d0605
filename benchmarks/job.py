"""Writes one training job to disk, so that our trainer and the others can all run it."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
import yaml


@dataclass(frozen=True)
class Job:
    """The job's folder holds run.yaml for our trainer, and model/ and rows.npz for the others."""

    folder: str
    steps: int
    batch_size: int
    micro_batch_size: int
    precision: str
    device: str
    lr: float
    warmup_steps: int
    seed: int
    flops_per_step: list[float]  # The vocabulary head counts at masked positions only.
    tokens_per_step: list[int]

    @classmethod
    def of_worker(cls) -> Job:
        return cls(**json.loads(Path(sys.argv[1], "job.json").read_text()))

    @property
    def model_folder(self) -> Path:
        return Path(self.folder, "model")

    @property
    def baseline_folder(self) -> Path:
        return Path(self.folder, "baseline")

    def rows(self) -> list[list[int]]:
        """Return the sequences before masking, in the order in which our trainer sees them."""
        stored = np.load(Path(self.folder, "rows.npz"))
        return [row.tolist() for row in np.split(stored["tokens"], stored["ends"][:-1])]

    def micro_batch_on(self, worker_count: int) -> tuple[int, int]:
        """Return the micro-batch size and the accumulation steps for the other trainers."""
        size = min(self.micro_batch_size, self.batch_size // worker_count)
        return size, self.batch_size // worker_count // size


def write_job(folder: Path, config_name: str, overrides: Sequence[str]) -> Job:
    from pretrain.config.loader import load_config
    from pretrain.data.sampler.order import training_draws
    from pretrain.optim.schedules import warmup_length
    from pretrain.training.hardware import has_bf16
    from pretrain.training.plan import plan_run

    given = load_config(config_name, [*overrides, f"output_dir={folder}"])
    plan = plan_run(given)
    config, objective = plan.config, plan.inputs.build_objective()
    batch_size = config.train.batch_size
    assert isinstance(batch_size, int), "The other trainers have no ramps."
    # An older revision may lack some keys, so those that have their default are left out.
    settings = config.model_dump(mode="json", exclude_defaults=True)
    settings["execution"] = given.execution.model_dump(mode="json", exclude_defaults=True)
    for section in ("objective", "optimizer"):
        settings.setdefault(section, {})["name"] = getattr(config, section).name
    (folder / "run.yaml").write_text(yaml.safe_dump(settings))
    for subfolder, network in objective.networks().items():
        network.save_pretrained(folder / "model" / subfolder)
        plan.inputs.tokenizer.transformers.save_pretrained(folder / "model" / subfolder)
    tokens, lengths, flops = [], [], []
    for step in range(1, plan.step_count + 1):
        draws = training_draws(config.seed, step, batch_size, len(plan.train_examples))
        rows = plan.train_examples.rows(draws)
        tokens.append(rows.input_ids[rows.attention_mask == 1])
        lengths.append(rows.attention_mask.sum(axis=1))
        flops.append(objective.count_training_flops(lengths[-1]))
    np.savez(folder / "rows.npz", tokens=np.concatenate(tokens), ends=np.cumsum(lengths))
    precision: str = config.execution.precision
    if precision == "auto":
        precision = "bf16" if has_bf16(torch.device(config.execution.device)) else "fp32"
    job = Job(
        str(folder),
        plan.step_count,
        batch_size,
        config.micro_batch_size,
        precision,
        config.execution.device,
        config.optimizer.lr,
        warmup_length(config.schedule),
        config.seed,
        flops,
        list(map(len, tokens)),
    )
    (folder / "job.json").write_text(json.dumps(asdict(job)))
    return job


def command(contender: str, job: Job, worker_count: int) -> tuple[list[str], dict[str, str]]:
    """Return the command that launches a trainer in its usual way, and its environment."""
    from pretrain.launcher.placement import horovod_is_installed

    name, _, variant = contender.partition("+")
    worker = ["-m", f"benchmarks.contenders.{name}", job.folder]
    settings = {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
        "HOROVOD_GLOO_TIMEOUT_SECONDS": "3600",  # A job is suspended while the others run.
        "BENCHMARK_VARIANT": variant,
        "GLOO_SOCKET_IFNAME": "lo",
        **({"CUDA_VISIBLE_DEVICES": ""} if job.device == "cpu" else {}),
    }
    if name not in ("product", "baseline"):  # Our trainer sets the same for itself.
        settings |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
    if name in ("product", "baseline") and worker_count == 1 and not horovod_is_installed():
        return [sys.executable, *worker], settings
    if name in ("product", "baseline", "horovod"):
        launcher = [sys.executable, "-m", "horovod.runner.launch", "--gloo"]
        placement = ["-np", str(worker_count), "-H", f"localhost:{worker_count}"]
        return [*launcher, *placement, sys.executable, *worker], settings
    return [*torchrun_command(worker_count), *worker], settings


def torchrun_command(worker_count: int) -> list[str]:
    """torchrun listens on every interface, so where permitted it gets a network of its own."""
    private = ["unshare", "-rn" if os.geteuid() else "-n"]
    private += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    trial = shutil.which("unshare") and subprocess.run(
        [*private, "true"], capture_output=True, check=False
    )
    placement = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={worker_count}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", *placement]
    return [*private, *launcher] if trial and trial.returncode == 0 else launcher


def unpack_revision(revision: str, folder: Path) -> None:
    """Extract the package and its configs from a git revision of this repository."""
    root = Path(__file__).parent.parent
    archive = subprocess.check_output(["git", "archive", revision, "pretrain", "configs"], cwd=root)
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
