"""These parts of the GPU check need several workers. Each launch runs all of their configs.

python -m benchmarks.gpu_check_workers verify|bitwise DEVICE FOLDER
"""

from __future__ import annotations

import logging
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

from pretrain.config.loader import ConfigSource, read_config
from pretrain.distributed.environment import join_group, launched_rank
from pretrain.files import file_digest
from pretrain.launcher.launch import launch, run_module
from pretrain.launcher.placement import Placement

_BERT = ["objective.name=mlm", "model.config.attention_probs_dropout_prob=0.1"]
_MODERNBERT = [
    "model={architecture: modernbert, config: null}",
    "model.config={hidden_size: 128, num_hidden_layers: 3, local_attention: 8, mlp_dropout: 0.1}",
]
# Some of these documents are longer than FlashAttention's blocks of 128 tokens.
_PACKED = ["data={layout: packed, max_length: 384}", "model.config.max_position_embeddings=384"]
# Each model is a list of overrides of the quickstart config.
MODELS = {
    "bert": _BERT,
    "packed bert": [*_BERT, *_PACKED],
    "electra": [],
    "modernbert": ["objective.name=mlm", *_MODERNBERT, *_PACKED],
    "contrastive": ["objective.name=contrastive"],
}
VERIFIED = {
    **{
        f"{name} in fp32": [*settings, "execution.precision=fp32"]
        for name, settings in MODELS.items()
    },
    "bert in bf16, compiled": [*MODELS["bert"], "execution={precision: bf16, compile: true}"],
    "modernbert in bf16": [*MODELS["modernbert"], "execution.precision=bf16"],
    "electra in fp16": ["execution.precision=fp16"],
}
HASHED = MODELS | {
    f"{name}, compiled": [*MODELS[name], "execution.compile=true"]
    for name in ("bert", "modernbert")
}
WORKER_COUNTS = {"verify": (2, 3), "bitwise": (1, 2, 3)}


def small_config(device: str, folder: Path, *settings: str) -> ConfigSource:
    common = [
        f"output_dir={folder}",
        "data={layout: lines, eval_max_examples: 20}",
        "train={steps: 4, batch_size: 12}",
        f"execution={{device: {device}, micro_batch_size: 2, prefetch_processes: 1}}",
    ]
    return read_config("quickstart", [*common, *settings])


def verify_on_this_worker(device: str, folder: Path) -> bool:
    group = join_group()

    from pretrain.verify.report import render_table
    from pretrain.verify.run import verify

    passed = _sums_with_nccl(device)
    for name, settings in VERIFIED.items():
        result = verify(small_config(device, folder, *settings).validate(), group, step_count=2)
        passed &= result["passed"]
        if group.rank == 0:
            table = render_table(result)
            print(f"{name}, {table.splitlines()[0] if result['passed'] else table}", flush=True)
    return passed or group.rank > 0


def _sums_with_nccl(device: str) -> bool:
    """Print whether NCCL is used, since workers that share a GPU never call it."""
    import torch

    from pretrain.install.doctor import import_horovod

    group, is_built = join_group(), bool(import_horovod().nccl_built())
    if group.rank == 0:
        is_used = device == "cuda" and is_built and torch.cuda.device_count() >= group.size
        print(
            f"{group.size} workers: NCCL is built: {is_built}; it sums their gradients: {is_used}"
        )
    return is_built or device == "cpu"


def train_on_this_worker(device: str, folder: Path) -> bool:
    group = join_group()

    from pretrain.training.run import train

    bitwise = "execution.bitwise=true"
    for number, settings in enumerate(HASHED.values()):
        with redirect_stdout(sys.stderr):  # Training progress goes to the log, not the report.
            train(
                small_config(device, folder / f"{number}-{group.size}", *settings, bitwise), group
            )
    return True


def compare_hashes(folder: Path) -> bool:
    passed = True
    for number, name in enumerate(HASHED):
        exports = [folder / f"{number}-{count}/export" for count in WORKER_COUNTS["bitwise"]]
        hashes = [file_digest(export / "model.safetensors") for export in exports]
        passed &= (is_one := len(set(hashes)) == 1)
        print(
            f"{name}: {'one hash' if is_one else 'DIFFERENT'}: {' '.join(h[:16] for h in hashes)}"
        )
    return passed


def main(task: str, device: str, folder: Path) -> bool:
    logging.getLogger("pretrain").setLevel(logging.ERROR)
    if launched_rank() is not None:
        return (verify_on_this_worker if task == "verify" else train_on_this_worker)(device, folder)
    shutil.rmtree(folder, ignore_errors=True)
    command = [*run_module("benchmarks.gpu_check_workers"), task, device, str(folder)]
    statuses = [launch(Placement(count), command) for count in WORKER_COUNTS[task]]
    return not any(statuses) and (task == "verify" or compare_hashes(folder))


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1], sys.argv[2], Path(sys.argv[3])) else 1)
