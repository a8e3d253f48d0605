"""Choosing and checking a build. The build itself is exercised by launch/setup.sh."""

import os
import platform
import shutil
import sys
import venv
from pathlib import Path

import pytest
import torch

from pretrain.errors import InputError, PretrainError
from pretrain.install import build, toolchain
from pretrain.install.source_patches import Patch, apply_patches
from support.launching import TESTS, run_process
from support.workspace import assert_refused, run_command


@pytest.fixture
def machine(monkeypatch):
    def describe(cuda=None, gpus=(), installed=None):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)
        monkeypatch.setattr(build, "installed_version", lambda: installed)

    return describe


@pytest.mark.parametrize(
    ("description", "nccl", "cuda_arch", "expected"),
    [
        ({}, None, None, None),
        ({"cuda": "13.0"}, None, None, None),
        ({"cuda": "13.0", "gpus": [(9, 0), (9, 0)]}, None, None, "90"),
        ({"cuda": "13.0", "gpus": [(9, 0)]}, False, None, None),
        ({"cuda": "13.0"}, True, "9.0,80", "80,90"),
        ({"cuda": "13.0", "installed": "0.28.1+nccl.80.90.b12"}, None, None, "80,90"),
    ],
    ids=["cpu", "no gpu", "gpu", "declined", "login node", "login node keeps its build"],
)
def test_nccl_is_picked_for_a_gpu_or_on_request(machine, description, nccl, cuda_arch, expected):
    machine(**description)
    flags = build.choose_settings(nccl, cuda_arch).flags
    assert flags.get("HOROVOD_BUILD_CUDA_CC_LIST") == expected
    assert flags.get("HOROVOD_GPU_OPERATIONS") == (expected and "NCCL")


@pytest.mark.parametrize(
    ("cuda", "cuda_arch", "fragment"),
    [
        (None, "90", "CUDA build of torch"),
        ("13.0", None, "--cuda-arch 80"),
        ("13.0", "h100", "80,90"),
    ],
)
def test_impossible_nccl_build_is_refused(machine, cuda, cuda_arch, fragment):
    machine(cuda=cuda)
    with pytest.raises(InputError, match=fragment):
        build.choose_settings(True, cuda_arch)


def test_wheel_is_cached_by_torch_and_flags():
    variants = [("2.13.0", None), ("2.14.1", None), ("2.14.1", "13.0"), ("2.14.1", "13.0", ("90",))]
    assert len({build.BuildSettings(*variant).label for variant in variants}) == 4


def test_missing_compiler_and_toolkit_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HOROVOD_CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(InputError, match=r"C\+\+ compiler.*apt install g\+\+"):
        toolchain.check_compilers()
    with pytest.raises(InputError, match="CUDA 13 toolkit"):
        toolchain.find_cuda_toolkit("13.0")


def test_patch_that_does_not_apply_stops_the_build(tmp_path):
    (path := tmp_path / "horovod/runner/util/network.py").parent.mkdir(parents=True)
    path.write_text("import other")
    with pytest.raises(PretrainError, match="exactly once"):
        apply_patches(tmp_path)


@pytest.fixture
def cached_wheel(machine, monkeypatch, tmp_path):
    """The current build is both installed and cached."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    machine()
    label = build.choose_settings(None, None).label
    machine(installed=f"0.28.1+{label}")
    wheel = tmp_path / "horovod-pretrain/horovod" / label / "horovod.whl"
    wheel.parent.mkdir(parents=True)
    wheel.write_text("old")
    return wheel


def test_a_build_that_lacks_a_patch_is_replaced(cached_wheel, monkeypatch):
    pip_calls = []
    monkeypatch.setattr(build, "PATCHES", (*build.PATCHES, Patch("setup.py", "old", "new")))
    monkeypatch.setattr(build, "run_pip", lambda *arguments: pip_calls.append(arguments))
    monkeypatch.setattr(build, "_build_wheel", lambda *a: (a[-1] / "horovod.whl").write_text("new"))
    assert run_command("install-horovod").status == 0
    assert Path(pip_calls[-1][-1]).read_text() == "new"


def test_force_builds_again_and_a_failure_keeps_the_cached_wheel(cached_wheel):
    command = ["install-horovod", "--source", __file__]
    assert "already installed" in run_command(*command).stdout
    assert_refused(run_command(*command, "--force"), "is not Horovod 0.28.1's source")
    assert cached_wheel.read_text() == "old"


@pytest.mark.parametrize("is_forced", [True, False], ids=["forced", "wheel deleted"])
def test_a_new_wheel_replaces_the_cached_one(cached_wheel, machine, monkeypatch, is_forced):
    pip_calls = []
    monkeypatch.setattr(build, "run_pip", lambda *arguments: pip_calls.append(arguments))
    monkeypatch.setattr(build, "_build_wheel", lambda *a: (a[-1] / "horovod.whl").write_text("new"))
    if not is_forced:
        machine(installed=None)
        cached_wheel.unlink()
    assert run_command("install-horovod", *["--force"] * is_forced).status == 0
    assert (cached_wheel.read_text(), pip_calls[-1][-1]) == ("new", str(cached_wheel))


@pytest.mark.parametrize(("version", "is_static"), [("6.0.9", False), ("6.0.99", True)])
def test_a_libstdcxx_newer_than_pythons_is_linked_statically(
    monkeypatch, tmp_path, version, is_static
):
    (tmp_path / "libstdc++.so").symlink_to(f"libstdc++.so.{version}")
    monkeypatch.setenv("CXX", f"sh -c 'echo {tmp_path}/libstdc++.so'")
    monkeypatch.setenv("LDFLAGS", "-s")
    flags = build._build_environment(build.BuildSettings("2.13.0", None), tmp_path)["LDFLAGS"]
    assert flags == ("-s -static-libstdc++" if is_static else "-s")


@pytest.mark.slow
def test_pip_is_added_to_an_environment_without_it(tmp_path):
    venv.create(tmp_path, symlinks=True)
    script = "from pretrain.install.pip_runner import *; ensure_pip(); run_pip('--version')"
    result = run_process([tmp_path / "bin/python", "-c", script], cwd=TESTS.parent)
    assert result.status == 0, result.stderr
    assert list(tmp_path.glob("lib/*/site-packages/pip"))


@pytest.mark.parametrize("command", ["install-horovod", "doctor", "train quickstart"])
def test_macos_is_refused(monkeypatch, command):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    assert_refused(run_command(*command.split()), "needs Linux, and this is macOS")


def test_setup_refuses_macos_before_it_installs_anything(tmp_path):
    (tmp_path / "launch").mkdir()
    script = shutil.copy(TESTS.parent / "launch/setup.sh", tmp_path / "launch")
    (tmp_path / "uname").write_text("#!/bin/sh\necho Darwin\n")
    (tmp_path / "uname").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": sys.executable}
    assert_refused(run_process([script], env=variables), "macOS")
    assert not (tmp_path / ".venv").exists()
