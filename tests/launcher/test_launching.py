"""The commands as a user types them, from an installed wheel where that matters."""

import os
import shutil
import subprocess
import sys
import zipfile

import psutil
import pytest

from benchmarks.disturbing import Run
from pretrain.resources import usable_core_count
from support.hosts import SECRET, watch_until_exit
from support.launching import BIN, TESTS, horovodrun, run_process
from support.workspace import assert_refused, read_metrics


@pytest.fixture(scope="module")
def wheel_environment(tmp_path_factory):
    """An environment in which `pretrain` comes from the built wheel, not from the checkout."""
    root = tmp_path_factory.mktemp("wheel")
    for folder in ("pretrain", "configs"):
        shutil.copytree(TESTS.parent / folder, root / "source" / folder)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(TESTS.parent / name, root / "source")
    options = ["--no-deps", "--no-build-isolation", "--no-index", "-w", root, root / "source"]
    built = run_process([sys.executable, "-m", "pip", "wheel", *options])
    assert built.status == 0, built.stderr
    zipfile.ZipFile(next(root.glob("horovod_pretrain-*.whl"))).extractall(root / "site")
    assert (root / "site/pretrain/configs/quickstart.yaml").exists()
    return {**os.environ, "PYTHONPATH": str(root / "site")}


def test_quickstart_from_the_wheel_learns_on_two_workers(wheel_environment, tmp_path):
    command = [
        BIN / "pretrain",
        "train",
        "quickstart",
        "-np",
        2,
        "train.steps=40",
        "execution.device=cpu",
    ]
    result = run_process(command, cwd=tmp_path, env=wheel_environment)
    assert (result.status, result.stderr) == (0, "")
    assert result.stdout.count("on 2 workers") == 1
    assert "<stdout>" not in result.stdout
    first, *_, last = read_metrics(tmp_path / "runs/quickstart")
    assert last["eval/loss/mlm"] < first["eval/loss/mlm"] - 0.5
    assert last["eval/loss/rtd"] < first["eval/loss/rtd"] - 0.2


def test_plain_horovodrun_trains_the_same_run_on_loopback_and_hides_the_environment(workspace):
    command = [sys.executable, "-m", "pretrain", *workspace.arguments("train", "two")]
    launcher = [BIN / "horovodrun", "--gloo", "-np", 2]
    with Run([*launcher, *command], workspace.root, env=os.environ | {"TOKEN": SECRET}) as run:
        sockets, command_lines = watch_until_exit(run)
        assert run.finish() == 0, run.output
        assert "[1]<stdout>" not in run.output
    # Gloo listens only for a moment, at the address that its connections then have.
    assert {address for address, *_ in sockets} == {"127.0.0.1"}
    assert {"LISTEN", "ESTABLISHED"} <= {status for *_, status in sockets}
    assert "hunter2" not in command_lines
    expected = read_metrics(workspace.train("one"))[-1]
    assert read_metrics(workspace.root / "two")[-1] == pytest.approx(expected, rel=1e-5)


def test_plain_elastic_horovodrun_on_one_host_listens_on_loopback(tmp_path):
    script = (
        "import time; from horovod.runner.elastic.worker import WorkerNotificationManager\n"
        "WorkerNotificationManager().init(); time.sleep(1)"
    )
    hosts = ["-np", 2, "--min-np", 1, "-H", "localhost:1,127.0.1.1:1"]
    with Run([BIN / "horovodrun", *hosts, sys.executable, "-c", script], tmp_path) as run:
        sockets, _ = watch_until_exit(run)
        assert run.finish() == 0, run.output
    assert [address for address, _, status in sockets if status == "LISTEN"] == ["127.0.0.1"] * 3


def test_config_error_under_plain_horovodrun_is_shown_once(workspace):
    result = horovodrun(2, "-m", "pretrain", *workspace.arguments("train", "out", "sede=1"))
    assert result.status != 0
    assert result.stderr.count("unknown key 'sede'") == 1


def test_bad_model_field_is_refused_before_any_worker_starts(workspace, monkeypatch):
    monkeypatch.setattr("pretrain.cli.launching.launch", lambda *_: pytest.fail("workers started"))
    assert_refused(workspace.run("train", "model.config.layers=2", "-np", "2"), "no such field")


def test_one_worker_runs_without_horovod_and_two_say_how_to_get_it(workspace):
    script = (
        "import sys; sys.modules['horovod'] = None; from pretrain.cli.main import main; "
        "print(main([*sys.argv[1:], '-np', '2']), main(sys.argv[1:]), file=sys.stderr)"
    )
    result = run_process([sys.executable, "-c", script, *workspace.arguments("train", "out")])
    assert "pretrain install-horovod" in result.stderr
    assert result.stderr.endswith("2 0\n")


def test_doctor_sums_on_two_workers_despite_a_local_pretrain_py(tmp_path):
    (tmp_path / "pretrain.py").write_text("raise SystemExit('the wrong pretrain')")
    result = run_process([BIN / "pretrain", "doctor"], cwd=tmp_path)
    assert result.status == 0, result.stderr
    assert "1 + 2 = 3 on 2 workers" in result.stdout
    assert "0.28.1" in result.stdout


LAUNCHER = (
    "import sys; from pretrain.launcher.launch import Placement, launch; "
    "sys.exit(launch(Placement(2), ['-c', sys.argv[1]]))"
)


def launch_script(script):
    return run_process([sys.executable, "-c", LAUNCHER, script])


def test_local_launch_listens_on_loopback_and_passes_on_a_workers_status():
    result = launch_script(
        "import os, psutil, sys\n"
        "port = int(os.environ['HOROVOD_GLOO_RENDEZVOUS_PORT'])\n"
        "sockets = [c for p in psutil.Process().parents()[:4] for c in p.net_connections()]\n"
        "print('listens on', *[c.laddr.ip for c in sockets if c.laddr.port == port])\n"
        "sys.exit(2)"
    )
    assert "listens on 127.0.0.1\n" in result.stdout
    assert (result.status, "Traceback" in result.stderr) == (2, False)


def test_killed_worker_suggests_the_key_to_lower():
    result = launch_script("import os; os.kill(os.getpid(), 9)")
    assert "Lower execution.micro_batch_size" in result.stderr


def test_killing_the_launcher_leaves_no_worker_behind():
    script = "import time; print('up', flush=True); time.sleep(120)"
    with subprocess.Popen(
        [sys.executable, "-c", LAUNCHER, script], stdout=subprocess.PIPE
    ) as launcher:
        assert all(launcher.stdout.readline().endswith(b"up\n") for _ in range(2))
        descendants = psutil.Process(launcher.pid).children(recursive=True)
        launcher.kill()
    _, alive = psutil.wait_procs(descendants, timeout=15)
    assert len(descendants) > 2
    assert [p for p in alive if p.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize(("quota", "limit"), [("50000 100000", 1), ("max 100000", 10**6)])
def test_container_quota_limits_the_cores(tmp_path, quota, limit):
    (tmp_path / "cpu.max").write_text(quota)
    assert usable_core_count(tmp_path) == min(limit, len(psutil.Process().cpu_affinity()))
