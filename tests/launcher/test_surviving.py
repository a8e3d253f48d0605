"""Whole launches that are signalled, killed, frozen, resized, or run out of disk."""

import os
import re
import signal
import sys
import time

import psutil

from benchmarks.chaos import survives
from benchmarks.disturbing import Run, outcome
from pretrain.checkpoint.store import Checkpoints
from support.hosts import require_namespaces
from support.launching import QUICK_PRETRAIN, TESTS, run_process
from support.workspace import DROPOUT, ELECTRA, read_metrics

BITWISE_ELECTRA = [*ELECTRA, *DROPOUT, "execution.bitwise=true"]
# Something changes every few steps, so a disturbance is never far from the start of a phase.
CHANGING = [
    "train.batch_size={from: 4, to: 14, steps: 60}",
    "objective.mask_prob={from: 0.4, to: 0.15, steps: 200}",
    "data={layout: blocks, max_length: 12}",
    "model.config.max_position_embeddings=12",
    *(
        f"phases.{n}={{start_step: {5 + 9 * n}, skip_batches: 1, data: {{max_length: {13 + n}}}}}"
        for n in range(30)
    ),
]
ENDLESS = "train.steps=100000"


def troubled(workspace, trouble, *words, placement=("-np", 2)):
    command = workspace.arguments(
        "train", "out", "objective.name=support.troubles:Troubled", *words
    )
    settings = {"TROUBLE": f"{trouble} {workspace.root}/marker", "API_TOKEN": "t0p-s3cret"}
    folder = workspace.root / "out"
    return Run(
        [*QUICK_PRETRAIN, *command, *placement], folder, env=os.environ | settings, cwd=TESTS
    )


def test_a_signal_in_a_long_step_saves_it_and_no_port_or_secret_is_exposed(workspace):
    with troubled(workspace, "slow 1", ENDLESS) as run:
        run.wait_until((workspace.root / "marker").exists)
        run.process.terminate()
        sockets = [c for process in run.family() for c in process.net_connections()]
        assert {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        assert not any("s3cret" in " ".join(process.cmdline()) for process in run.family())
        assert [worker.environ()["API_TOKEN"] for worker in run.workers()] == ["t0p-s3cret"] * 2
        assert run.finish() == 75
        assert "error" not in run.output
    assert Checkpoints(run.output_dir).steps() == [read_metrics(run.output_dir)[-1]["step"]] == [3]


def test_a_hang_is_located_and_a_restart_finishes_the_run_that_was_launched(workspace):
    settings = ["train.steps=5", "execution={hang_timeout_seconds: 4, checkpoint_every: 2}"]
    with troubled(workspace, "hang 1", *settings, "--max-restarts", 1) as run:
        run.wait_until((workspace.root / "marker").exists)
        workspace.write("run.yaml", (workspace.root / "run.yaml").read_text() + "seed: 7\n")
        assert run.finish() == 0
        assert "worker 1 on localhost: rank 1 hung for 4 s, in step 3" in run.output
        assert 'troubles.py", line' in run.output
        assert "Restart 1 of 1" in run.output
        assert "step-00000002" in run.output
    assert [row["step"] for row in read_metrics(run.output_dir)] == [1, 2, 3, 4, 5]


def test_a_hang_before_step_1_is_located(workspace):
    with troubled(workspace, "hang-at-start 1", "execution.hang_timeout_seconds=15") as run:
        assert run.finish() == 1
        assert "worker 1 on localhost: rank 1 hung for 15 s, building the model" in run.output


def test_ctrl_z_pauses_all_and_a_frozen_worker_is_named_and_leaves_no_orphan(workspace):
    with troubled(workspace, "none none", ENDLESS, "execution.hang_timeout_seconds=3") as run:
        run.wait_for_steps(2)
        run.process.send_signal(signal.SIGTSTP)  # A long Ctrl-Z must not count as a hang.
        run.wait_until(lambda: {w.status() for w in run.workers()} == {psutil.STATUS_STOPPED})
        time.sleep(4)
        run.process.send_signal(signal.SIGCONT)
        run.wait_for_steps(2)
        time.sleep(1)  # Wait for a heartbeat that is sent during a step.
        run.workers()[1].suspend()
        assert run.finish(seconds=40) == 1
        assert "error: worker 1 on localhost: hung without a word" in run.output
        assert "in step" in run.output


def test_a_bug_on_one_worker_is_shown_once_with_its_rank(workspace):
    with troubled(workspace, "bug 1", ENDLESS) as run:
        assert run.finish() == 1
        assert run.output.count("error: ") == run.output.count("Traceback") == 1
        assert "error: worker 1 on localhost: failed unexpectedly" in run.output
        assert run.output.endswith("ZeroDivisionError: a planted bug\n")


def test_chaos_ends_on_the_weights_and_log_of_an_undisturbed_run(workspace):
    train = [*QUICK_PRETRAIN, "train", workspace.config_file, *BITWISE_ELECTRA, workspace.with_eval]
    train.append("optimizer={name: stable_adamw, lr: 0.003, averaging: {last: 1000, every: 3}}")
    events = ["KILL worker mid-save", "INT worker", "KILL launcher"]
    assert survives([*train, *CHANGING], workspace.root, events, seed=5)


def test_an_elastic_run_that_resizes_and_loses_worker_0_matches_an_undisturbed_run(workspace):
    hosts = workspace.write("hosts", "localhost:1\n127.0.0.2:1\n")
    settings = [*BITWISE_ELECTRA, *CHANGING, workspace.with_eval, "execution.eval_every=25"]
    settings.append("optimizer={name: muon, lr: 0.003, averaging: {ema_decay: 0.99}}")
    flags = ["--min-np", 1, "--host-discovery-script", f"cat {hosts}"]
    command = [*QUICK_PRETRAIN, *workspace.arguments("train", "out", *settings, ENDLESS), *flags]
    with Run(command, workspace.root / "out") as run:

        def wait_for_groups(*sizes):
            def seen():
                return list(map(int, re.findall(r"\) on (\d) worker", run.output)))

            run.wait_until(lambda: len(seen()) >= len(sizes))
            assert seen() == list(sizes)
            run.wait_for_steps(5)

        wait_for_groups(2)
        launched = (workspace.root / "run.yaml").read_text()
        workspace.write("run.yaml", "this is being edited: [")
        os.replace(workspace.write("new", "localhost:1\n"), hosts)
        wait_for_groups(2, 1)
        (first,) = (w for w in run.workers() if w.environ()["HOROVOD_HOSTNAME"] == "localhost")
        os.replace(workspace.write("new", "localhost:1\n127.0.0.2:1\n"), hosts)
        wait_for_groups(2, 1, 2)
        reached = run.last_step()
        first.kill()
        wait_for_groups(2, 1, 2, 1)
        run.process.send_signal(signal.SIGUSR1)
        assert run.finish() == 75
        assert int(run.output.rpartition("step-")[2][:8]) >= reached  # No step was lost.
        assert "worker 0 on localhost was killed" in run.output
        assert "Traceback" not in run.output
    workspace.write("run.yaml", launched)
    end = f"train.steps={run.last_step() + 2}"
    resumed, plain = (outcome(workspace.train(name, *settings, end)) for name in ("out", "plain"))
    assert resumed == plain


def test_an_elastic_run_survives_a_frozen_worker_a_failed_join_and_a_second_run(workspace):
    hosts = workspace.write("hosts", "localhost:1\n127.0.0.2:1\n")
    words = workspace.arguments("train", "out", ENDLESS, "execution.hang_timeout_seconds=3")
    flags = ["--min-np", 1, "--host-discovery-script", f"cat {hosts}"]
    with Run([*QUICK_PRETRAIN, *words, *flags], workspace.root / "out") as run:
        run.wait_for_steps(2)
        run.workers()[1].suspend()
        run.wait_until(lambda: "on 1 worker" in run.output)
        (survivor,) = run.workers()
        os.replace(workspace.write("new", f"{hosts.read_text()}127.0.0.3:1\n"), hosts)
        run.wait_until(lambda: len(run.workers()) == 2)
        assert "another run is using" in workspace.run("train").stderr
        os.replace(workspace.write("new", "127.0.0.3:1\n127.0.0.4:1\n"), hosts)
        next(worker for worker in run.workers() if worker != survivor).kill()
        run.wait_until(lambda: run.output.count("on 1 worker") == 2)
        run.wait_for_steps(2)
        run.process.send_signal(signal.SIGHUP)
        assert run.finish() == 75
        assert "hung without a word" in run.output
        assert "on 127.0.0.3 was killed" in run.output
    steps = [row["step"] for row in read_metrics(run.output_dir)]
    assert steps == list(range(1, len(steps) + 1))


def test_an_elastic_run_that_waits_for_hosts_obeys_the_stop_file_and_the_time_limit(workspace):
    hosts, folder = workspace.write("hosts", "localhost:1\n127.0.0.2:1\n"), workspace.root / "out"
    command = [*QUICK_PRETRAIN, *workspace.arguments("train", "out", ENDLESS)]
    flags = ["--min-np", 2, "--host-discovery-script", f"cat {hosts}"]
    with Run([*command, *flags], folder) as run:
        run.wait_for_steps(2)
        os.replace(workspace.write("new", "localhost:1\n"), hosts)
        run.wait_until(lambda: "The workers regroup" in run.output)
        stop_file = workspace.write("out/STOP", "")
        assert run.finish(seconds=60) == 75
        assert "Stopped by the stop file while waiting for hosts" in run.output
    assert not stop_file.exists()
    assert Checkpoints(folder).newest().step == run.last_step()
    result = run_process([*command, "execution.time_limit_minutes=0.02", *flags], 60)
    assert result.status == 75
    assert result.stdout.count("Stopped by the time limit while waiting for hosts") == 1


def test_an_elastic_run_that_needs_a_failed_host_takes_it_back_or_stops_waiting(workspace):
    script = "from pretrain.launcher import elastic as e; e.COOLDOWN_SECONDS = (2, 99); "
    command = [*QUICK_PRETRAIN[:2], script + QUICK_PRETRAIN[2]]
    flags = ["--min-np", 2, "-H", "localhost:1,127.0.0.2:1"]
    words = workspace.arguments("train", "out", ENDLESS)
    with Run([*command, *words, *flags], workspace.root / "out") as run:

        def kill_second_host():
            next(w for w in run.workers() if w.environ()["HOROVOD_HOSTNAME"] != "localhost").kill()

        run.wait_for_steps(2)
        kill_second_host()
        run.wait_until(lambda: run.output.count("on 2 workers") == 2)
        run.wait_for_steps(2)
        kill_second_host()
        run.wait_until(lambda: run.output.count("left out for a while") == 2)
        workspace.write("out/STOP", "")
        assert run.finish(seconds=60) == 75
        assert "Stopped by the stop file while waiting for hosts" in run.output
    steps = [row["step"] for row in read_metrics(run.output_dir)]
    assert steps == list(range(1, len(steps) + 1))


def test_a_signal_to_a_worker_that_saves_for_a_regrouping_is_not_lost(workspace):
    hosts = workspace.write("hosts", "localhost:1\n")
    flags = ["--min-np", 1, "--host-discovery-script", f"cat {hosts}"]
    settings = [ENDLESS, "execution.checkpoint_every=100000"]
    with troubled(workspace, "signal-in-save none", *settings, placement=flags) as run:
        run.wait_for_steps(2)
        os.replace(workspace.write("new", "localhost:1\n127.0.0.2:1\n"), hosts)
        assert run.finish(seconds=90) == 75
        assert re.findall(r"Stopped by (.*) after", run.output) == ["a change of hosts", "a signal"]


def test_the_stop_file_stops_one_launch(workspace):
    stop_file = workspace.write("out/STOP", "")
    result = workspace.run("train")
    assert (result.status, stop_file.exists()) == (75, False)
    assert "Stopped by the stop file after step 1" in result.stdout
    assert workspace.run("train").status == 0


def test_a_kill_in_the_middle_of_the_export_is_repaired_by_the_next_run(workspace):
    script = (
        "import os, shutil, sys; from pretrain.cli.main import main; copy = shutil.copyfile\n"
        "def and_die(source, target):\n"
        "    copy(source, target); source.suffix == '.safetensors' and os.kill(os.getpid(), 9)\n"
        "shutil.copyfile = and_die; main(sys.argv[1:])"
    )
    settings = [*BITWISE_ELECTRA, "train.steps=4"]
    workspace.train("out", *BITWISE_ELECTRA)
    killed = run_process(
        [sys.executable, "-c", script, *workspace.arguments("train", "out", *settings)]
    )
    assert killed.status == -9
    assert any((workspace.root / "out").glob(".export.*.partial"))
    repaired, plain = (outcome(workspace.train(name, *settings)) for name in ("out", "plain"))
    assert repaired == plain
    assert not any((workspace.root / "out").rglob("*.partial"))


def test_a_disk_that_fills_or_turns_read_only_keeps_the_last_checkpoint(workspace):
    require_namespaces()
    script = f"""
import os, subprocess
from pathlib import Path
from pretrain.checkpoint.store import Checkpoints
from support.workspace import Workspace
workspace = Workspace(Path({str(workspace.root)!r}))
disk = workspace.root / "disk"
disk.mkdir()
def mount(*words): subprocess.run(["mount", *words, disk], check=True)
def train(steps):
    result = workspace.run("train", f"train.steps={{steps}}", name="disk/out")
    print(result.status, Checkpoints(disk / "out").newest().step, result.stderr.strip())
mount("-t", "tmpfs", "none")
train(2)
for spare_pages in (0, 2, 3, 4, 6, 12):
    usage = os.statvfs(disk)
    mount("-o", f"remount,nr_blocks={{usage.f_blocks - usage.f_bfree + spare_pages}}")
    train(4)
mount("-o", "remount,ro,size=10m")
train(4)
mount("-o", "remount,rw")
train(4)
"""
    result = run_process(["unshare", "-m", sys.executable, "-c", script], cwd=TESTS)
    assert (result.status, result.stderr) == (0, "")
    first, *full, read_only, last = result.stdout.splitlines()
    assert (first, last, len(full)) == ("0 2 ", "0 4 ", 6)
    for line in full:
        assert line.startswith("1 2 error: cannot write to ")
        assert "No space left on device. What was saved before is intact." in line
    assert read_only.startswith("2 2 error: ")
    assert "is not a folder that you can write to" in read_only
