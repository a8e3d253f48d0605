"""Building shared folders where a lock holds only within one host, or does not exist."""

import errno
import fcntl
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pretrain.errors import InputError
from pretrain.files import atomic_folder, build_once


def fail_with(number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    return flock


def writing(text):
    return lambda folder: (folder / "a").write_text(text)


@pytest.mark.parametrize(
    "flock",
    [lambda *_: None, fail_with(errno.ENOSYS), fail_with(errno.ENOLCK)],
    ids=["node-local", "ENOSYS", "ENOLCK"],
)
def test_of_two_builders_that_no_lock_separates_the_first_to_finish_wins(
    tmp_path, monkeypatch, flock
):
    monkeypatch.setattr(fcntl, "flock", flock)
    target, inodes = tmp_path / "target", []

    def slow_build(folder):
        with (folder / "a").open("w") as file:
            with ThreadPoolExecutor(1) as other:
                other.submit(build_once, target, writing("fast")).result()
            inodes.append((target / "a").stat().st_ino)
            file.write("slow")
        assert (folder / "a").read_text() == "slow"

    build_once(target, slow_build)
    assert ((target / "a").read_text(), [(target / "a").stat().st_ino]) == ("fast", inodes)
    assert os.listdir(tmp_path) == ["target"]


@pytest.mark.parametrize("has_flock", [True, False])
def test_builders_on_one_host_take_turns_and_ignore_an_old_marker(tmp_path, monkeypatch, has_flock):
    flock, builds, barrier = fcntl.flock, [], threading.Barrier(4)

    def flock_elsewhere(descriptor, operation):
        is_here = os.readlink(f"/proc/self/fd/{descriptor}").startswith(str(tmp_path))
        return (fail_with(errno.ENOSYS) if is_here and not has_flock else flock)(
            descriptor, operation
        )

    def build(folder):
        builds.append(folder)
        time.sleep(0.1)
        writing("done")(folder)

    def start(_):
        barrier.wait()
        return (build_once(tmp_path / "target", build) / "a").read_text()

    monkeypatch.setattr(fcntl, "flock", flock_elsewhere)
    (tmp_path / ".target.lock").write_text("4242\nanother-host\n")
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(start, range(4))) == ["done"] * 4
    assert len(builds) == 1


def run_until_killed(script, target):
    imports = "import os, pathlib, sys; from pretrain.files import *"
    script = f"{imports}\ntarget = pathlib.Path(sys.argv[1])\n{script}"
    assert subprocess.run([sys.executable, "-c", script, target]).returncode == -9


def test_a_killed_builders_scratch_goes_at_once_and_another_hosts_after_a_day(tmp_path):
    run_until_killed("build_once(target, lambda _: os.kill(os.getpid(), 9))", tmp_path / "a")
    assert len(list(tmp_path.glob(".a.*.partial"))) == 1
    hours_since_write = {
        ".a.00000000-7-00000001.partial": 23,
        ".a.00000000-7-00000002.partial": 25,
        ".mine.partial": 25,
    }
    for name, hours in hours_since_write.items():
        (folder := tmp_path / name / "content").mkdir(parents=True)
        os.utime(folder, (0, time.time() - 3600 * hours))
        os.utime(tmp_path / name, (0, 0))
    build_once(tmp_path / "a", writing("done"))
    assert sorted(os.listdir(tmp_path)) == [".a.00000000-7-00000001.partial", ".mine.partial", "a"]


@pytest.mark.parametrize(("renames_done", "left"), [(0, "old"), (1, None), (2, "new")])
def test_a_kill_while_a_folder_is_replaced_leaves_a_whole_folder_or_none(
    tmp_path, renames_done, left
):
    target = tmp_path / "target"
    build_once(target, writing("old"))
    script = f"""
sys.modules["pretrain.files"]._exchange = lambda *_: False  # This is how NFS behaves.
done, rename = [], os.rename
def rename_until_killed(*paths):
    if len(done) < {renames_done}:
        done.append(rename(*paths))
    if len(done) == {renames_done}:
        os.kill(os.getpid(), 9)
os.rename = rename_until_killed
with atomic_folder(target) as folder:
    (folder / "a").write_text("new")
"""
    run_until_killed(script, target)
    assert ((target / "a").read_text() if target.exists() else None) == left
    with atomic_folder(target) as folder:
        writing("later")(folder)
    assert (os.listdir(tmp_path), (target / "a").read_text()) == (["target"], "later")


def test_a_finished_folder_is_replaced_only_on_request(tmp_path):
    target = tmp_path / "target"

    def write_while_another_finishes():
        with atomic_folder(target, replaces=False) as slow:
            writing("slow")(slow)
            with atomic_folder(target, replaces=False) as fast:
                writing("fast")(fast)

    with pytest.raises(InputError, match="another process has filled"):
        write_while_another_finishes()
    assert (target / "a").read_text() == "fast"
    with atomic_folder(target) as folder:
        (folder / "b").touch()
    assert (os.listdir(tmp_path), os.listdir(target)) == (["target"], ["b"])
