"""Checking that all workers have the same config, data, library versions and weights."""

import socket
import zlib

import numpy
import tokenizers
import torch
import transformers

from pretrain import __version__
from pretrain.checkpoint.resume import settings_of
from pretrain.distributed.group import Group
from pretrain.errors import InputError, PretrainError
from pretrain.files import value_digest
from pretrain.models.export import weights_digest
from pretrain.training.hardware import describe_arithmetic
from pretrain.training.trainer import Trainer

LONGEST_VALUE_SHOWN = 31  # Digests are longer than this, and would not help a reader.


def check_replicas(trainer: Trainer, weights_only: bool = False) -> None:
    if trainer.group.size == 1:
        return
    local = {} if weights_only else _describe_set_up(trainer)
    local["weights"] = (_weights_checksum if weights_only else weights_digest)(trainer.objective)
    replicas = trainer.group.gather_values("replicas", [socket.gethostname(), local])
    first = replicas[0][1]
    for rank, (host, theirs) in enumerate(replicas):
        pairs = {name: (theirs.get(name), first.get(name)) for name in first | theirs}
        if differences := [_describe(n, *pair) for n, pair in pairs.items() if pair[0] != pair[1]]:
            remedy = (
                "That points to faulty hardware. Nothing was saved from these weights, so run "
                "the same command again, without that host."
                if weights_only
                else "Give every host the same files, versions and hardware."
            )
            moment = f"after step {trainer.step}" if trainer.step else "before step 1"
            raise PretrainError(
                f"{moment}, worker {rank} on {host} differs from worker 0 in: "
                f"{', '.join(differences)}. {remedy}"
            )


def buffers_that_differ(module: torch.nn.Module, group: Group) -> list[str]:
    """The names of the buffers that are not the same on all workers. Every worker must call it."""
    local = {name: _buffer_checksum(buffer) for name, buffer in module.named_buffers()}
    by_rank = group.gather_values("buffers", local)
    names = dict.fromkeys(name for digests in by_rank for name in digests)
    return [name for name in names if len({digests.get(name) for digests in by_rank}) > 1]


def _buffer_checksum(buffer: torch.Tensor) -> int:
    entries = buffer.detach().cpu().to_dense().flatten().contiguous()
    return zlib.crc32(entries.view(torch.uint8).numpy().data)


def check_buffers(trainer: Trainer) -> None:
    """A buffer that is not persistent is a cache, and may differ."""
    if trainer.group.size == 1:
        return
    saved = trainer.objective.state_dict().keys()
    if names := [n for n in buffers_that_differ(trainer.objective, trainer.group) if n in saved]:
        raise InputError(
            f"the workers differ in the buffers {', '.join(names)}, so the saved model would "
            "depend on the worker count. Use layers that keep no running statistics, such as "
            "LayerNorm in place of BatchNorm, or train on one worker. Register a cache with "
            "persistent=False."
        )


def _weights_checksum(module: torch.nn.Module) -> str:
    """Any flipped bit changes it. It is computed on the device, which is quicker than hashing."""
    words = (p.detach().reshape(-1).view(torch.int32) for p in module.parameters())
    return value_digest(torch.stack([each.sum(dtype=torch.int64) for each in words]).tolist())


def _describe_set_up(trainer: Trainer) -> dict[str, str]:
    plan = trainer.plan
    libraries = (torch, transformers, tokenizers, numpy)
    set_up = {
        **{key: str(value) for key, value in settings_of(plan.config).items()},
        **{f"the content of {key}": digest for key, digest in plan.digests.items()},
        # Builds of one release, such as +cu126 and +cu130, may work together.
        **{library.__name__: library.__version__.partition("+")[0] for library in libraries},
        "horovod-pretrain": __version__,
        "the kind of device": trainer.hardware.device.type,
        "the precision": trainer.hardware.precision,
    }
    if plan.config.execution.bitwise:
        set_up |= describe_arithmetic(plan.config.execution, trainer.hardware)
    return set_up


def _describe(name: str, theirs: str | None, first: str | None) -> str:
    is_short = max(len(str(theirs)), len(str(first))) <= LONGEST_VALUE_SHOWN
    return f"{name} ({theirs} against {first})" if is_short else name
