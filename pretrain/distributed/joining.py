"""Finding out from the environment whether this process is one of several workers."""

from __future__ import annotations

import os
from functools import cache

from pretrain.distributed.group import Group, SingleWorker
from pretrain.errors import InputError

# The variable in which each of the other launchers gives its process count.
_OTHER_LAUNCHERS = {
    "LOCAL_WORLD_SIZE": "torchrun",
    "OMPI_COMM_WORLD_SIZE": "mpirun",
    "PMI_SIZE": "mpiexec",
    "SLURM_STEP_NUM_TASKS": "srun",
}


def launched_rank() -> int | None:
    """This process's rank if horovodrun started it."""
    rank = os.environ.get("HOROVOD_RANK")
    return None if rank is None else int(rank)


@cache
def join_group() -> Group:
    """Call this early: the workers wait for each other here."""
    if launched_rank() is not None:
        from pretrain.distributed.horovod_group import HorovodGroup

        return HorovodGroup()
    for variable, launcher in _OTHER_LAUNCHERS.items():
        if os.environ.get(variable, "1") != "1":
            raise InputError(
                f"{launcher} started {os.environ[variable]} processes, which would each train "
                "alone. Start one, with: pretrain train CONFIG -np N"
            )
    return SingleWorker()
