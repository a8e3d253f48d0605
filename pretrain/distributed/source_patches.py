"""The corrections that Horovod 0.28.1 needs on a current toolchain."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from pretrain.errors import PretrainError


class Patch(NamedTuple):
    file: str
    old: str
    new: str


PATCHES = (
    # torch's headers need C++20, and these two lines override every flag.
    Patch("CMakeLists.txt", "set(CMAKE_CXX_STANDARD 14)", "set(CMAKE_CXX_STANDARD 20)"),
    Patch(
        "horovod/torch/CMakeLists.txt", "set(CMAKE_CXX_STANDARD 14)", "set(CMAKE_CXX_STANDARD 20)"
    ),
    # With an empty list the stall inspector checks no rank, so a deadlock would never end.
    Patch(
        "horovod/common/gloo/gloo_controller.cc",
        "global_ranks_.reserve(size_);",
        "global_ranks_.resize(size_);",
    ),
    # Otherwise the chosen interface is ignored, and a hostname that resolves to loopback, or not
    # at all, breaks hvd.init().
    Patch(
        "horovod/common/gloo/gloo_context.cc",
        "  assert(global_context.IsEnabled());\n",
        "  assert(global_context.IsEnabled());\n  gloo_iface_ = global_context.gloo_iface_;\n",
    ),
    # Otherwise any nvcc on the machine pulls CUDA into a build that did not ask for it.
    Patch(
        "CMakeLists.txt",
        "\nif(CMAKE_CUDA_COMPILER)\n",
        "\nif(CMAKE_CUDA_COMPILER AND DEFINED ENV{HOROVOD_GPU_OPERATIONS})\n",
    ),
    Patch(
        "cmake/Modules/FindPytorch.cmake",
        'string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)\n',
        'string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)\n'
        "if(NOT DEFINED ENV{HOROVOD_GPU_OPERATIONS})\n    set(Pytorch_CUDA FALSE)\nendif()\n",
    ),
    # Debug information only makes the build slower and the wheel larger.
    Patch("setup.py", "else 'RelWithDebInfo'", "else 'Release'"),
    # These arguments are for make. We build with Ninja, which pip can supply.
    Patch("setup.py", "        if make_args:\n", "        if False:\n"),
)


def apply_patches(source: Path) -> None:
    for patch in PATCHES:
        path = source / patch.file
        text = path.read_text(encoding="utf-8")
        if text.count(patch.old) != 1:
            raise PretrainError(
                f"{path}: expected {patch.old!r} exactly once, so this is not Horovod 0.28.1's "
                "source. Download it again."
            )
        path.write_text(text.replace(patch.old, patch.new), encoding="utf-8")
