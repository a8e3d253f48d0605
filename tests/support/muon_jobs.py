"""Watching and disturbing Muon's exchange on real workers."""

import os
import signal
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from pretrain.config.loader import load_config
from pretrain.objectives.mlm.objective import MaskedLanguageModel
from pretrain.optim import muon
from pretrain.training.plan import plan_run
from pretrain.training.trainer import Trainer

FATAL_STEP = 4


class DiesInTheExchange(MaskedLanguageModel):
    """Worker 1 is killed once, after the gradient is summed and before Muon's directions are."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        marker = Path(os.environ["MARKER"])
        if os.environ.get("HOROVOD_RANK") != "1" or marker.exists():
            return
        step, steps = muon.Muon.step, iter(range(1, FATAL_STEP + 1))

        def step_or_die(optimizer):
            if next(steps) == FATAL_STEP:
                marker.touch()
                signal.raise_signal(signal.SIGKILL)
            step(optimizer)

        muon.Muon.step = step_or_die


def _trainer(group, config_file, overrides):
    return Trainer(plan_run(load_config(config_file, overrides)), group, prefetch=False)


def _linear_flops(rows_shape, weight_shape, *_, **__):
    return 2 * rows_shape[0] * rows_shape[1] * weight_shape[0]


def optimizer_flops(group, config_file, overrides):
    trainer = _trainer(group, config_file, overrides)
    trainer.begin_step()
    onednn = {torch.ops.mkldnn._linear_pointwise: _linear_flops}  # The counter does not know it.
    with FlopCounterMode(display=False, custom_mapping=onednn) as counter:
        trainer.apply_update()
    return counter.get_total_flops()


def steps_around_a_skipped_one(group, config_file, overrides):
    """Whether each of three steps moved the weights. In the second, one worker's loss is NaN."""
    trainer = _trainer(group, config_file, overrides)
    summed_losses, moved = trainer.summed_losses, []

    def spoiled(micro_batch):
        is_bad = trainer.step == 1 and group.rank == group.size - 1
        return {n: s * (torch.nan if is_bad else 1) for n, s in summed_losses(micro_batch).items()}

    trainer.summed_losses = spoiled
    for _ in range(3):
        before = torch.nn.utils.parameters_to_vector(trainer.objective.parameters())
        trainer.take_step()
        after = torch.nn.utils.parameters_to_vector(trainer.objective.parameters())
        moved.append(not after.equal(before))
    return moved
