"""Detects from the environment whether this process is one of several workers, and joins them."""

import importlib.util
import os
from functools import cache

from pretrain.distributed import slurm
from pretrain.distributed.group import Group, SingleWorker
from pretrain.errors import InputError, PretrainError

# Each launcher puts a process's rank, and the number of processes, in these variables.
_VARIABLES = {
    "horovodrun": ("HOROVOD_RANK", "HOROVOD_SIZE"),
    "torchrun": ("RANK", "WORLD_SIZE"),
    "mpirun": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "mpiexec": ("PMI_RANK", "PMI_SIZE"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
}


def _process_count(launcher: str) -> int:
    count = os.environ.get(_VARIABLES[launcher][1], "")
    return int(count) if count.isdecimal() else 1


def other_launcher() -> str | None:
    """Return the name of the program that started this process as a worker, if any did.

    Launchers can be nested, as in `srun torchrun`. The innermost one counts.
    """
    if "HOROVOD_RANK" in os.environ:
        return "horovodrun"
    if _is_torchrun_worker():
        return "torchrun"
    if _process_count("mpirun") > 1:
        return "mpirun"
    # srun can set PMI_SIZE too. Only the mpiexec of MPICH and Intel MPI sets MPI_LOCALNRANKS.
    pmi_is_from_srun = "SLURM_STEP_NUM_TASKS" in os.environ and "MPI_LOCALNRANKS" not in os.environ
    if _process_count("mpiexec") > 1 and not pmi_is_from_srun:
        return "mpiexec"
    return "srun" if slurm.task_count() > 1 else None


def _is_torchrun_worker() -> bool:
    """Job scripts often export torchrun's variables for other programs, so they prove little."""
    if _process_count("torchrun") == 1 or "RANK" not in os.environ:
        return False
    if "TORCHELASTIC_RUN_ID" in os.environ or slurm.task_count() < 2:
        return True
    # All of srun's tasks may have inherited the same RANK, so Slurm's ranks are safer.
    has_inner_launcher = _process_count("torchrun") > slurm.task_count()
    has_horovod = importlib.util.find_spec("horovod") is not None
    return "MASTER_ADDR" in os.environ and (has_inner_launcher or not has_horovod)


def launched_rank() -> int | None:
    """Return this process's rank if a launcher started it."""
    launcher = other_launcher()
    rank = os.environ.get(_VARIABLES[launcher][0]) if launcher else None
    return None if rank is None else int(rank)


@cache
def join_group() -> Group:
    """Return this worker's group. Call it early, because the workers wait for each other here."""
    launcher = other_launcher()
    if launcher is None:
        slurm.warn_of_unused_allocation(worker_count=1)
        return SingleWorker()
    if launcher != "torchrun":
        return _join_horovod(launcher)
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise InputError(
            f"RANK and WORLD_SIZE say that this is one of {_process_count(launcher)} workers, but "
            f"it cannot find the others without {' and '.join(missing)}. Start the workers with "
            "torchrun, or unset RANK to train alone."
        )
    from pretrain.distributed.torch_group import TorchGroup

    return TorchGroup()


def _join_horovod(launcher: str) -> Group:
    from pretrain.distributed.horovod_group import ElasticHorovodGroup, HorovodGroup
    from pretrain.install.doctor import import_horovod

    count = _process_count(launcher)
    try:
        hvd = import_horovod()
    except PretrainError as error:  # A restart or a requeue would not help, so this is a refusal.
        raise InputError(str(error)) from error
    if launcher in ("mpirun", "mpiexec") and not hvd.mpi_built():
        raise InputError(
            f"{launcher} started {count} processes, which would each train alone, because this "
            "Horovod was built without MPI. Start one process, with: pretrain train CONFIG -np N"
        )
    if launcher == "srun":
        slurm.become_horovod_worker()
    if os.environ.get("HOROVOD_ELASTIC") == "1":
        return ElasticHorovodGroup()
    group = HorovodGroup()
    if group.size < count:
        raise InputError(
            f"{count} workers were started, but Horovod has joined only {group.size} of them. "
            "Either it was built without Gloo, or for another MPI than the one that started them. "
            "Use that MPI's mpirun, or run pretrain install-horovod and start them with -np."
        )
    return group
