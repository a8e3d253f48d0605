"""Compiles the CPU kernels in native.c, once for each kind of processor, and calls them.

They are optional. Without a C compiler the encoder computes the same values with torch's own
operations, more slowly.
"""

import ctypes
import logging
import os
import platform
import re
import shlex
import subprocess
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from pretrain.errors import first_line
from pretrain.files import build_once, file_digest, user_cache_dir, value_digest

log = logging.getLogger(__name__)

SOURCE = Path(__file__).with_name("native.c")
BLOCK_ROWS = 32  # The kernels sum this many rows at a time, and torch adds up the blocks.
_FLAGS = ["-O3", "-march=native", "-fno-math-errno", "-fno-trapping-math", "-fopenmp"]
if platform.machine() == "x86_64":
    _FLAGS.append("-mprefer-vector-width=512")
_is_switched_off = False


class SecondDerivativeError(RuntimeError):
    """The objective differentiates a backward pass, which these kernels do not support."""


@cache
def _library() -> ctypes.CDLL | None:
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, "-shared", "-fPIC"]

    def build(folder: Path) -> None:
        output = ["-o", str(folder / "native.so"), "-lm"]
        subprocess.run([*command, str(SOURCE), *output], check=True, capture_output=True)

    # Hosts with different processors may share one cache.
    features = re.findall(r"^(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text(), re.M)
    name = value_digest([file_digest(SOURCE), command, features[:1], platform.libc_ver()])
    try:
        folder = build_once(user_cache_dir() / "kernels" / name, build)
        library = ctypes.CDLL(str(folder / "native.so"))
        sgemm()
    except (OSError, subprocess.CalledProcessError, AttributeError) as error:
        log.info(
            "The fused CPU kernels could not be built, so training is slower (%s). They need a C "
            "compiler with OpenMP, such as gcc, and write access to %s.",
            first_line(error),
            user_cache_dir(),
        )
        return None
    return library


@cache
def sgemm() -> object:
    """Return the matrix multiplication routine of the BLAS library that torch itself uses."""
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")).sgemm_


def is_available() -> bool:
    return _library() is not None


def describe() -> str:
    """Name the compiler, because the kernels' rounding depends on it as well as on the CPU."""
    if (library := _library()) is None:
        return "none"
    library.compiler_version.restype = ctypes.c_char_p
    return f"compiler {library.compiler_version().decode()}"


def is_plain_float32(tensor: Tensor) -> bool:
    """Return whether the tensor is being computed on a CPU in float32, outside torch.compile."""
    return (
        not torch.compiler.is_compiling()
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not _is_switched_off
    )


def can_compute(tensor: Tensor) -> bool:
    return is_plain_float32(tensor) and is_available()


def switch_off() -> bool:
    """Use torch's own operations for the rest of this process. Return False if already off."""
    global _is_switched_off
    was_on, _is_switched_off = not _is_switched_off, True
    return was_on


def refuse_second_derivative() -> None:
    """Call this in a backward pass. torch enables gradients there only under `create_graph`."""
    if torch.is_grad_enabled():
        raise SecondDerivativeError("The fused CPU kernels have no second derivative.")


def call(kernel: str, *arguments: object) -> None:
    """Tensors must be contiguous. Every kernel gets torch's thread count as its last argument."""
    getattr(_library(), kernel)(*map(_to_c, (*arguments, torch.get_num_threads())))


def new_block_sums(rows: Tensor, *shape: int) -> Tensor:
    return rows.new_zeros(-(-len(rows) // BLOCK_ROWS), *shape)


def _to_c(value: object) -> object:
    if isinstance(value, Tensor):
        assert value.is_contiguous()
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, int):
        return ctypes.c_int64(value)
    return ctypes.c_double(value) if isinstance(value, float) else value
