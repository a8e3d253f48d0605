"""Making sure that the workers are in one and the same run."""

from __future__ import annotations

import socket

from pretrain.config.schema import Config
from pretrain.distributed.group import Group
from pretrain.errors import PretrainError, SettingError
from pretrain.models.export import weights_digest
from pretrain.storage import value_digest
from pretrain.training.checkpoints import Checkpoint, Checkpoints
from pretrain.training.hardware import describe_arithmetic
from pretrain.training.trainer import Trainer


def agree_on_checkpoint(config: Config, group: Group) -> Checkpoint | None:
    """Worker 0 checks the files and chooses; the others follow."""
    checkpoints = Checkpoints(config.output_dir)
    newest = checkpoints.newest() if group.rank == 0 else None
    step = group.gather_values("checkpoint", newest and newest.step)[0]
    if newest or step is None:
        return newest
    if not checkpoints.path(step).is_dir():
        raise SettingError(
            "output_dir",
            f"{socket.gethostname()} cannot see {checkpoints.path(step)}. Put it on a file system "
            "that the hosts share, or copy it there.",
        )
    return Checkpoint.open(checkpoints.path(step), check_files=False)


def check_replicas(trainer: Trainer) -> None:
    if trainer.group.size == 1:
        return
    plan = trainer.plan
    own = {
        "config": value_digest(plan.config.model_dump(mode="json")),
        **plan.digests,
        "weights": weights_digest(trainer.objective),
    }
    if plan.config.execution.bitwise:
        own |= describe_arithmetic(plan.config.execution, trainer.hardware)
    replicas = trainer.group.gather_values("replicas", [socket.gethostname(), own])
    for rank, (host, digests) in enumerate(replicas):
        if differing := [name for name in own if digests[name] != replicas[0][1][name]]:
            raise PretrainError(
                f"after step {trainer.step}, worker {rank} on {host} differs from worker 0 in: "
                f"{', '.join(differing)}. Give every host the same files, versions and hardware."
            )
