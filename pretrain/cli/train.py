"""pretrain train"""

from __future__ import annotations

from argparse import Namespace

from pretrain.cli.common import (
    check_and_prepare,
    checked_config,
    relaunch,
    requested_placement,
    warnings_left_to_workers,
)
from pretrain.distributed.joining import join_group
from pretrain.training.checkpoints import Checkpoints
from pretrain.training.output_folder import claim_output_folder


def run(arguments: Namespace) -> int:
    with checked_config(arguments) as config:
        config.require_length()
        if placement := requested_placement(arguments):
            with claim_output_folder(config), warnings_left_to_workers():
                check_and_prepare(config, placement, Checkpoints(config.output_dir).newest())
            return relaunch(arguments, placement)
        group = join_group()

        from pretrain.training.loop import train

        train(config, group)
    return 0
