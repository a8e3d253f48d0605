"""Builds a Horovod wheel for the installed torch, caches it for the user, and installs it."""

import importlib.metadata
import logging
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from pretrain.errors import InputError, PretrainError
from pretrain.files import build_once, file_digest, remove_folder, user_cache_dir, value_digest
from pretrain.install import toolchain
from pretrain.install.pip_runner import ensure_pip, run_pip
from pretrain.install.source_patches import PATCHES, apply_patches
from pretrain.resources import usable_core_count

log = logging.getLogger(__name__)

HOROVOD_VERSION = "0.28.1"
SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
# Horovod imports these packages while it builds and while it runs.
PYTHON_REQUIREMENTS = ("setuptools>=70.1", "packaging", "cloudpickle", "psutil", "cffi", "pyyaml")
BUILD_TOOLS = ("cmake>=3.25,<5", "ninja")
# A compiler that has read torch's headers takes up to 2 GB, and login nodes are shared.
MAX_COMPILE_JOBS = 8

COMMON_FLAGS = {
    "HOROVOD_WITH_PYTORCH": "1",
    "HOROVOD_WITH_GLOO": "1",
    "HOROVOD_WITHOUT_TENSORFLOW": "1",
    "HOROVOD_WITHOUT_MXNET": "1",
    "HOROVOD_WITHOUT_MPI": "1",
    "HOROVOD_BUILD_ARCH_FLAGS": "-mtune=generic",  # The wheel may run on other processors.
    "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 refuses the bundled projects otherwise.
    "CXXFLAGS": "-include cstdint -include stdexcept -include string",  # gcc 13+ needs these.
}


@dataclass(frozen=True)
class BuildSettings:
    """The settings of a Horovod build. They cover everything that the built library depends on."""

    torch_version: str
    torch_cuda_version: str | None
    cuda_architectures: tuple[str, ...] = ()

    @property
    def flags(self) -> dict[str, str]:
        if not self.cuda_architectures:
            return COMMON_FLAGS
        return COMMON_FLAGS | {
            "HOROVOD_GPU_OPERATIONS": "NCCL",
            "HOROVOD_NCCL_LINK": "SHARED",
            "HOROVOD_BUILD_CUDA_CC_LIST": ",".join(self.cuda_architectures),
        }

    @property
    def label(self) -> str:
        """The wheel's local version label, which identifies it in the cache and once installed."""
        machine = [sysconfig.get_config_var("SOABI"), platform.libc_ver()]
        machine.append(toolchain.loaded_cxx_library())
        torch = [self.torch_version, self.torch_cuda_version]
        digest = value_digest([machine, torch, self.flags, PATCHES])[:12]
        backend = "nccl" if self.cuda_architectures else "gloo"
        return ".".join([backend, *self.cuda_architectures, f"b{digest}"])


def installed_version() -> str | None:
    try:
        return importlib.metadata.version("horovod")
    except importlib.metadata.PackageNotFoundError:
        return None


def choose_settings(nccl: bool | None, cuda_arch: str | None) -> BuildSettings:
    """If `nccl` is None, use NCCL when there is a GPU or an NCCL build is already installed."""
    import torch

    if nccl is False and cuda_arch:
        raise InputError("--cuda-arch is for the NCCL build. Drop it, or drop --no-nccl.")
    gpus = [torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())]
    targets = [f"{major}{minor}" for major, minor in gpus]
    # A login node has no GPU, and must not replace the build that the compute nodes use.
    installed = re.search(r"\+nccl\.([\d.]+)\.b", installed_version() or "")
    if cuda_arch:
        targets = [name.strip().replace(".", "") for name in cuda_arch.split(",")]
    elif installed and torch.version.cuda:
        targets += installed[1].split(".")
    if not all(re.fullmatch(r"\d{2,3}", name) for name in targets):
        raise InputError(f"--cuda-arch {cuda_arch}: expected compute capabilities, such as 80,90.")
    if nccl is False:
        targets = []
    if (nccl or targets) and torch.version.cuda is None:
        raise InputError(
            f"The NCCL build needs a CUDA build of torch, and {torch.__version__} is not one. "
            "Install one, then run this again."
        )
    if nccl and not targets:
        raise InputError(
            "This host has no GPU from which to detect the architecture. Add "
            "--cuda-arch 80 for an A100, or --cuda-arch 90 for an H100."
        )
    return BuildSettings(str(torch.__version__), torch.version.cuda, tuple(sorted(set(targets))))


def without_nccl_if_impossible(settings: BuildSettings) -> BuildSettings:
    """Drop NCCL if it cannot be built. Use this only if the user has not asked for NCCL."""
    if not (settings.cuda_architectures and settings.torch_cuda_version):
        return settings
    is_installed = installed_version() == f"{HOROVOD_VERSION}+{settings.label}"
    if is_installed or _cached_wheel(settings):
        return settings
    try:
        toolchain.find_cuda_toolkit(settings.torch_cuda_version)
        toolchain.find_nccl()
    except InputError:
        log.warning(
            "Building Horovod without NCCL, because the CUDA toolkit or NCCL's header is missing. "
            "One GPU does not need it. For several GPUs, run: pretrain install-horovod --nccl"
        )
        return replace(settings, cuda_architectures=())
    return settings


def _wheel_folder(settings: BuildSettings) -> Path:
    return user_cache_dir() / "horovod" / settings.label


def _cached_wheel(settings: BuildSettings) -> Path | None:
    return next(_wheel_folder(settings).glob("*.whl"), None)


def install_horovod(
    settings: BuildSettings, source_archive: Path | None = None, force: bool = False
) -> None:
    """With `force`, build a new wheel even if one is installed or cached."""
    version = f"{HOROVOD_VERSION}+{settings.label}"
    if installed_version() == version and not force:
        log.info("Horovod %s is already installed for torch %s.", version, settings.torch_version)
        return
    ensure_pip()
    cached = _wheel_folder(settings)
    if _cached_wheel(settings) and not force:
        log.info("Using the Horovod wheel cached in %s.", cached)
    elif cached.is_dir():
        # The old folder is removed only after the build, so a failed build loses nothing.
        with tempfile.TemporaryDirectory(prefix="horovod-wheel-") as new:
            _build_wheel(settings, source_archive, Path(new))
            remove_folder(cached)
            build_once(cached, lambda folder: shutil.copytree(new, folder, dirs_exist_ok=True))
    else:
        build_once(cached, lambda folder: _build_wheel(settings, source_archive, folder))
    run_pip("install", *PYTHON_REQUIREMENTS)
    run_pip("install", "--no-deps", "--force-reinstall", str(_cached_wheel(settings)))
    log.info("Installed Horovod %s. Check it with: pretrain doctor", version)


def _build_wheel(settings: BuildSettings, source_archive: Path | None, wheel_folder: Path) -> None:
    toolchain.check_compilers()
    if source_archive:
        _check_source(source_archive)
    with tempfile.TemporaryDirectory(prefix="horovod-build-") as name:
        scratch = Path(name)
        environment = _build_environment(settings, scratch)
        log.info("Fetching Horovod %s and its build tools.", HOROVOD_VERSION)
        run_pip("install", *PYTHON_REQUIREMENTS)
        if not toolchain.has_cmake_and_ninja():
            run_pip("install", "--target", str(scratch / "tools"), *BUILD_TOOLS)
        archive = source_archive or _download_source(scratch)  # pip checks its SHA-256.
        shutil.unpack_archive(archive, scratch, "gztar")
        source = scratch / f"horovod-{HOROVOD_VERSION}"
        apply_patches(source)
        log.info("Compiling for torch %s. The first build takes minutes.", settings.torch_version)
        log_path = _wheel_folder(settings).with_name(f"{settings.label}.log")
        _compile(source, wheel_folder, environment, log_path)


def _check_source(archive: Path) -> None:
    if file_digest(archive) != SOURCE_SHA256:
        raise InputError(
            f"{archive} is not Horovod {HOROVOD_VERSION}'s source distribution, whose SHA-256 "
            f"is {SOURCE_SHA256}. Download it again."
        )


def _build_environment(settings: BuildSettings, scratch: Path) -> dict[str, str]:
    # A stray HOROVOD_* variable would change the build without changing its label.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HOROVOD_")}
    jobs = str(min(usable_core_count(), MAX_COMPILE_JOBS))
    path = [scratch / "tools" / "cmake" / "data" / "bin", scratch / "tools" / "bin"]
    if settings.cuda_architectures and settings.torch_cuda_version:
        toolkit = toolchain.find_cuda_toolkit(settings.torch_cuda_version)
        headers, library = toolchain.find_nccl()
        (scratch / "libnccl.so").symlink_to(library)  # NCCL's wheel has only libnccl.so.2.
        path.append(toolkit / "bin")
        environment |= {
            "CUDA_HOME": str(toolkit),
            "HOROVOD_CUDA_HOME": str(toolkit),
            "HOROVOD_NCCL_INCLUDE": str(headers),
            "HOROVOD_NCCL_LIB": str(scratch),
        }
    if toolchain.compiler_has_newer_cxx_library():
        # Otherwise the build would succeed, and its import would fail: GLIBCXX_... not found.
        environment["LDFLAGS"] = f"{environment.get('LDFLAGS', '')} -static-libstdc++"
    return environment | {
        **settings.flags,
        "HOROVOD_LOCAL_VERSION": settings.label,
        "PATH": os.pathsep.join([*map(str, path), environment.get("PATH", os.defpath)]),
        "CMAKE_GENERATOR": "Ninja",
        "CMAKE_BUILD_PARALLEL_LEVEL": jobs,
    }


def _download_source(scratch: Path) -> Path:
    requirements = scratch / "source.txt"
    requirements.write_text(f"horovod=={HOROVOD_VERSION} --hash=sha256:{SOURCE_SHA256}\n")
    options = ["--no-deps", "--no-binary=horovod", "--no-build-isolation"]
    run_pip("download", *options, "--dest", str(scratch), "--requirement", str(requirements))
    return scratch / f"horovod-{HOROVOD_VERSION}.tar.gz"


def _compile(source: Path, wheel_folder: Path, environment: dict[str, str], log_path: Path) -> None:
    options = ["--verbose", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    command = [sys.executable, "-m", "pip", "wheel", *options, "-w", str(wheel_folder), str(source)]
    started = last_report = time.monotonic()
    with (
        log_path.open("wb", buffering=0) as build_log,
        subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as build,
    ):
        for line in build.stdout or ():
            build_log.write(line)
            progress = re.match(rb"\s*\[(\d+)/(\d+)\]", line)
            if progress and time.monotonic() - last_report > 10:
                last_report = time.monotonic()
                done, total = map(int, progress.groups())
                log.info("  %d of %d files, %.0f s", done, total, last_report - started)
    if build.returncode:
        lines = log_path.read_text(errors="replace").splitlines()
        errors = [line[:300] for line in lines if re.search(r"error: .|CMake Error", line)]
        raise PretrainError(
            "\n".join(["Horovod's build failed.", *errors[:8], f"The full log is in {log_path}"])
        )
