"""pretrain train"""

from __future__ import annotations

from argparse import Namespace

from pretrain.cli.common import (
    checked_config,
    relaunch,
    requested_placement,
    warnings_left_to_workers,
)
from pretrain.config.schema import Config
from pretrain.distributed.joining import join_group
from pretrain.distributed.launch import Placement
from pretrain.training.checkpoints import Checkpoints
from pretrain.training.output_folder import claim_output_folder


def run(arguments: Namespace) -> int:
    with checked_config(arguments) as config:
        config.require_length()
        if placement := requested_placement(arguments):
            _check_and_prepare(config, placement)
            return relaunch(arguments, placement)
        group = join_group()

        from pretrain.training.loop import train

        train(config, group)
    return 0


def _check_and_prepare(config: Config, placement: Placement) -> None:
    with claim_output_folder(config), warnings_left_to_workers():
        from pretrain.training.hardware import uses_gpus
        from pretrain.training.preparation import plan_run

        if placement.hosts is None:
            uses_gpus(config.execution, placement.worker_count)
        plan_run(config, Checkpoints(config.output_dir).newest())
