"""launch/slurm.sh, with stand-ins for srun and scontrol that print what Slurm 22.05 prints."""

import os

import pytest

from support.launching import TESTS, run_process

KILLED_AFTER_A_REFUSAL = """\
srun: error: n1: task 0: Exited with exit code 2
srun: First task exited 60s ago
srun: error: n1: task 1: Killed
"""


class Job:
    def __init__(self, folder):
        self.folder, self.requeued = folder, []
        programs = {
            "srun": 'echo "$@"; printf %s "$MESSAGES" >&2; exit "$STATUS"',
            "scontrol": 'echo "scontrol $*"',
        }
        for name, script in programs.items():
            (folder / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / name).chmod(0o755)

    def run(self, status, messages="", **variables):
        slurm_variables = {
            "PATH": f"{self.folder}:{os.environ['PATH']}",
            "SLURM_JOB_ID": "16",
            "SLURM_RESTART_COUNT": str(len(self.requeued)),
            "STATUS": str(status),
            "MESSAGES": messages,
        }
        command = [TESTS.parent / "launch/slurm.sh", "run.yaml"]
        result = run_process(command, cwd=self.folder, env=slurm_variables | variables)
        self.requeued += result.stdout.split("scontrol requeue ")[1:]
        return result


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.mark.parametrize(
    ("srun_status", "messages", "status", "requeued"),
    [
        (0, "", 0, []),
        (2, "", 2, []),
        (137, KILLED_AFTER_A_REFUSAL, 2, []),
        (75, "srun: error: n1: tasks 0-1: Exited with exit code 75\n", 75, ["16\n"]),
        (137, "srun: error: n1: task 1: Killed", 137, ["16\n"]),
        (25, "srun: error: n1: task 1: Exited with exit code 25\n", 25, ["16\n"]),
    ],
)
def test_stops_and_failures_are_requeued_but_refusals_are_not(
    job, srun_status, messages, status, requeued
):
    result = job.run(srun_status, messages)
    assert (result.status, job.requeued) == (status, requeued)
    assert "pretrain train run.yaml\n" in result.stdout
    assert result.stderr.rstrip() == messages.rstrip()


def test_planned_requeues_do_not_count_as_failures(job):
    for status in (75, 75, 75, 1, 75, 137, 75):
        job.run(status, MAX_RESTARTS="2")
    assert len(job.requeued) == 7
    assert "has failed 3 times" in job.run(1, MAX_RESTARTS="2").stderr
    assert len(job.requeued) == 7
    assert sorted(os.listdir(job.folder)) == ["scontrol", "srun"]


def test_failures_end_the_job_even_if_they_cannot_be_recorded(job):
    (job.folder / ".pretrain-failures-16").mkdir()
    for _ in range(3):
        job.run(1, MAX_RESTARTS="2")
    assert len(job.requeued) == 2


def test_the_element_that_has_its_arrays_id_requeues_only_itself(job):
    job.run(75, SLURM_ARRAY_JOB_ID="16", SLURM_ARRAY_TASK_ID="0")
    assert job.requeued == ["16_0\n"]


def test_the_kept_config_lasts_from_the_first_start_to_the_end_of_the_job(job):
    (job.folder / "srun").write_text(
        '#!/bin/sh\necho "$STATUS" >>"$PRETRAIN_KEPT_CONFIG"\n'
        'cat "$PRETRAIN_KEPT_CONFIG"; exit "$STATUS"'
    )
    kept = job.folder / ".pretrain-config-16"
    kept.write_text("left by a cancelled job with the same id\n")
    job.run(75)
    assert job.run(0).stdout == "75\n0\n"
    assert not kept.exists()
