"""Things that go wrong on one worker, at a chosen moment of a real run."""

import math
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from pretrain.cli import console
from pretrain.objectives.mlm.objective import MaskedLanguageModel
from pretrain.training import replicas, run
from pretrain.training.trainer import Trainer
from support.workspace import run_command

if os.environ.get("TROUBLE", "").startswith("hang-at-start"):
    run.EXTRA_SECONDS_FOR_STARTING = 0


class Troubled(MaskedLanguageModel):
    """An objective through which launched workers misbehave, as the environment tells them."""

    pass_count = 0

    def __init__(self, *arguments):
        super().__init__(*arguments)
        if os.environ["TROUBLE"].startswith(f"hang-at-start {os.environ['HOROVOD_RANK']}"):
            time.sleep(600)

    def forward(self, batch):
        self.pass_count += 1
        trouble, ranks, marker = os.environ["TROUBLE"].split()
        if (
            self.pass_count == 6
            and os.environ["HOROVOD_RANK"] in ranks
            and not os.path.exists(marker)
        ):
            if trouble == "bug":
                raise ZeroDivisionError("a planted bug")
            Path(marker).touch()
            time.sleep({"slow": 7, "hang": 600}[trouble])
        return super().forward(batch)

    def export_files(self, max_length):
        trouble, _, marker = os.environ["TROUBLE"].split()
        if trouble == "signal-in-save" and not os.path.exists(marker):
            Path(marker).touch()
            signal.raise_signal(signal.SIGTERM)
        return super().export_files(max_length)


def train_with(group, trouble, arguments):
    """`pretrain train` on this group, with that trouble on its last worker."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(console, "SECONDS_TO_DEFER_TO_WORKER_0", 0)
        name, *details = trouble.split()
        extra = []
        if name != "none" and (group.rank == group.size - 1 or name == "gpus"):
            extra = globals()[name](patch, *details) or []
        return run_command(*arguments, *extra)


def _after_step(patch, step, act):
    take_step = Trainer.take_step

    def and_then(trainer):
        result = take_step(trainer)
        if trainer.step == int(step):
            act(trainer)
        return result

    patch.setattr(Trainer, "take_step", and_then)


def signalled(patch, name, step):
    _after_step(patch, step, lambda _: signal.raise_signal(signal.Signals[name]))


def signalled_while_evaluating(patch, step):
    def arm(trainer):
        def statistics(*arguments):
            signal.raise_signal(signal.SIGTERM)
            return original(*arguments)

        original, trainer.objective.statistics = trainer.objective.statistics, statistics

    _after_step(patch, step, arm)


def not_finite_after(patch, step):
    def spoil(trainer):
        def forward(batch):
            outcome = original(batch)
            outcome.summed_losses["rtd"] = outcome.summed_losses["rtd"] * math.nan
            return outcome

        original, trainer.objective.forward = trainer.objective.forward, forward

    _after_step(patch, step, spoil)


def bit_flips(patch, step):
    def flip(trainer):
        next(trainer.objective.parameters()).data.view(torch.int32)[0, 0] ^= 1

    _after_step(patch, step, flip)


def old_library(patch):
    patch.setattr(replicas.tokenizers, "__version__", "0.1.2")


def setting(patch, override):
    return [override]


def gpus(patch):
    """Each worker sees one GPU of its own, as under `srun --gpus-per-task=1`."""
    patch.setattr(torch.cuda, "device_count", lambda: 1)
    patch.setattr(torch.cuda, "set_device", lambda device: None)
    patch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid=os.getpid()))
    return ["execution.device=auto"]
