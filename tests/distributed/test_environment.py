"""Which launcher has started this process. Slurm 22.05 and Open MPI 4.1 set these variables."""

import os
import pty
import subprocess
import sys

import pytest

from pretrain.distributed import environment
from pretrain.distributed.environment import join_group, launched_rank, other_launcher
from support.launching import run_process
from support.workspace import assert_refused

SBATCH = "SLURM_JOB_ID=9 SLURM_JOB_NUM_NODES=1 SLURM_NTASKS=2 SLURM_PROCID=0"
SRUN = f"{SBATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1"
PTY = f"{SRUN} SLURM_PROCID=0 SLURM_PTY_PORT=41535"
MPIRUN = "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3"
EXPORTED = "WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"


def as_dict(variables):
    return dict(word.split("=") for word in variables.split())


@pytest.fixture
def export(monkeypatch):
    def set_variables(variables):
        for name, value in as_dict(variables).items():
            monkeypatch.setenv(name, value)

    join_group.cache_clear()
    yield set_variables
    join_group.cache_clear()


@pytest.mark.parametrize(
    ("variables", "launcher", "rank"),
    [
        (SBATCH, None, None),
        (SRUN, "srun", 1),
        (f"{SRUN} PMI_SIZE=2 PMI_RANK=1", "srun", 1),  # srun --mpi=pmi2
        (f"{PTY} PMI_SIZE=2 PMI_RANK=0", None, None),
        (EXPORTED, None, None),
        ("LOCAL_WORLD_SIZE=8 WORLD_SIZE=", None, None),
        (f"{SRUN} {EXPORTED}", "srun", 1),
        (f"{SRUN} {EXPORTED} RANK=0", "srun", 1),
        (f"{SRUN} {EXPORTED} RANK=0 TORCHELASTIC_RUN_ID=none", "torchrun", 0),
        (f"{SRUN} {EXPORTED} WORLD_SIZE=16 RANK=9", "torchrun", 9),
        (f"{EXPORTED} RANK=1", "torchrun", 1),
        (MPIRUN, "mpirun", 3),
        (f"{SRUN} {EXPORTED} {MPIRUN}", "mpirun", 3),  # Open MPI starts its daemons with srun.
        (f"{SRUN} PMI_SIZE=4 PMI_RANK=2 MPI_LOCALNRANKS=2", "mpiexec", 2),
        (f"{SRUN} {EXPORTED} HOROVOD_RANK=5", "horovodrun", 5),
    ],
)
def test_the_innermost_real_launcher_gives_the_rank(export, variables, launcher, rank):
    export(variables)
    assert (other_launcher(), launched_rank()) == (launcher, rank)


def test_srun_tasks_with_torch_variables_need_no_horovod(export, monkeypatch):
    export(f"{SRUN} {EXPORTED} RANK=1")
    monkeypatch.setitem(sys.modules, "horovod", None)
    assert other_launcher() == "torchrun"


@pytest.mark.parametrize(
    ("shell", "has_terminal", "expected"),
    [("-ic", True, "None"), ("-c", True, "srun"), ("-mc", False, "srun")],
    ids=["typed in srun --pty bash", "srun --pty script", "srun typed in that shell"],
)
def test_a_command_typed_in_a_pty_shell_is_not_one_of_the_tasks(shell, has_terminal, expected):
    check = f"from {environment.__name__} import other_launcher; print(other_launcher())"
    script = f"export SLURM_TASK_PID=$$; '{sys.executable}' -c '{check}'; exit"
    master, terminal = pty.openpty()
    session = ["setsid", "--wait", *["--ctty"] * has_terminal]
    result = run_process(
        [*session, "bash", "--norc", shell, script],
        stdin=terminal if has_terminal else subprocess.DEVNULL,
        env=os.environ | as_dict(PTY),
    )
    os.close(master)
    os.close(terminal)
    assert result.stdout == f"{expected}\n", result.stderr


@pytest.mark.parametrize(
    ("variables", "fragment"),
    [
        (SBATCH, "allocated 2 tasks on 1 node(s), but this command runs 1 worker"),
        (PTY, "start it with srun"),
        ("SLURM_JOB_ID=9 SLURM_JOB_NUM_NODES=3", "3 node(s)"),
        (f"{SBATCH} SLURM_NTASKS=1 {EXPORTED}", None),
        (f"{SBATCH} SLURM_JOB_NUM_NODES=2 SLURM_NTASKS=1 SLURM_STEP_NUM_TASKS=1", None),
    ],
)
def test_training_alone_in_a_larger_allocation_is_warned_of(workspace, export, variables, fragment):
    export(f"{variables} SLURM_JOB_END_TIME=0")
    result = workspace.run("train", "train.steps=1")
    assert (result.status, "on 1 worker" in result.stdout) == (0, True)
    assert fragment in result.stderr if fragment else "Slurm" not in result.stderr


@pytest.mark.parametrize(
    ("variables", "fragment"),
    [
        ("OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=0", "built without MPI"),
        ("PMI_SIZE=2 PMI_RANK=0", "mpiexec started 2 processes"),
        ("WORLD_SIZE=2 RANK=0", "without MASTER_ADDR and MASTER_PORT"),
    ],
)
def test_workers_that_cannot_find_each_other_are_refused(workspace, export, variables, fragment):
    export(variables)
    assert_refused(workspace.run("train"), fragment)


def test_srun_without_horovod_is_a_refusal_that_no_requeue_follows(workspace, export, monkeypatch):
    export(f"{SRUN} SLURM_PROCID=0")
    monkeypatch.setitem(sys.modules, "horovod.torch", None)
    assert_refused(workspace.run("train"), "pretrain install-horovod")
