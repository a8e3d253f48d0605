"""The source patches that make Horovod 0.28.1 build today, and keep horovodrun's jobs private."""

from pathlib import Path
from typing import NamedTuple

from pretrain.errors import PretrainError


class Patch(NamedTuple):
    file: str
    old: str
    new: str


_QUEUE = "horovod/common/tensor_queue"
_WAIT_FOR_TENSOR = """
  void WaitForTensor(std::chrono::milliseconds limit) {
    std::unique_lock<std::mutex> lock(mutex_);
    tensor_added_.wait_for(lock, limit, [this] { return !tensor_table_.empty(); });
  }

protected:
  std::condition_variable tensor_added_;
"""
_SLEEP_WHILE_IDLE = """\
  static const int idle_ms = GetIntEnvOrDefault("HOROVOD_IDLE_CYCLE_TIME", 0);
  if (idle_ms > 0) {
    state.process_set_table.Get(0).tensor_queue.WaitForTensor(std::chrono::milliseconds(idle_ms));
    std::this_thread::sleep_for(std::chrono::microseconds(200));  // For the call's other tensors.
  } else if (sleep_duration > std::chrono::steady_clock::duration::zero()) {
"""
_RUNNER = "horovod/runner/"
_NETWORK = _RUNNER + "util/network.py"
_GLOO_RUN = _RUNNER + "gloo_run.py"
_START_SERVER = "    global_rendezv_port = rendezvous.start(handler)\n"
_CHOOSE_ADDRESS = "    server_ip = network.get_driver_ip(nics)\n"
_WORKER_KEY = "            secret_key = secret.make_secret_key()\n"

HOROVODRUN_PATCHES = (
    # The servers have no authentication, and would listen on every interface. They now listen at
    # the address that get_driver_ip has chosen for the job, which on one host is loopback.
    Patch(_NETWORK, "\n@_cache\n", "\n_listening = {'address': ''}\n\n\n@_cache\n"),
    Patch(_NETWORK, "addr = ('', port)", "addr = (_listening['address'], port)"),
    Patch(_NETWORK, "= addr.address\n", "= _listening['address'] = addr.address; break\n"),
    Patch(_GLOO_RUN, _START_SERVER, ""),
    Patch(_GLOO_RUN, _CHOOSE_ADDRESS, _CHOOSE_ADDRESS + _START_SERVER),
    Patch(
        _RUNNER + "elastic/worker.py",
        _WORKER_KEY,
        "            from horovod.runner.util.network import get_driver_ip\n"
        "            get_driver_ip([nic])\n" + _WORKER_KEY,
    ),
    # Debian gives a host's own name the address 127.0.1.1, which would count as another host.
    Patch(
        _NETWORK,
        "return socket.gethostbyname(host_name)",
        "return '127.0.0.1' if (ip := socket.gethostbyname(host_name)).startswith('127.') else ip",
    ),
    # Every user can read a command line. So the shell gets its script in a variable, sets the
    # environment with a built-in command, and sends a remote host its script through stdin.
    Patch(
        _RUNNER + "common/util/safe_shell_exec.py",
        "Popen(command, shell=True, env=env,",
        """Popen('eval "unset HOROVOD_SCRIPT; $HOROVOD_SCRIPT"', shell=True,"""
        " env=dict(env or os.environ, HOROVOD_SCRIPT=command),",
    ),
    Patch(_GLOO_RUN, "'{shell} {horovod_env} {env} ", "'{env} {shell} {horovod_env} "),
    Patch(
        _GLOO_RUN,
        "'%s=%s' % (key, quote(value))",
        "'command export %s 2>/dev/null;' % quote(f'{key}={value}')",
    ),
    Patch(
        _RUNNER + "util/remote.py",
        "else get_ssh_command(local_command, ",
        """else f'printf "%s " {local_command} | ' + get_ssh_command('sh', """,
    ),
    # The settings hold the key to the servers with which several hosts find a common interface.
    Patch(_RUNNER + "driver/driver_service.py", "'{python} -m", "'SETTINGS={settings} {python} -m"),
    Patch(_RUNNER + "driver/driver_service.py", "addresses} {settings}'", "addresses} -'"),
    Patch(_RUNNER + "task_fn.py", "import sys\n", "import os\nimport sys\n"),
    Patch(_RUNNER + "task_fn.py", "sys.argv[4]", "os.environ['SETTINGS']"),
    # The user's ssh config decides which hosts to trust.
    Patch(
        _RUNNER + "util/remote.py",
        "-o PasswordAuthentication=no -o StrictHostKeyChecking=no",
        "-o BatchMode=yes",
    ),
)

PATCHES = (
    *HOROVODRUN_PATCHES,
    # torch's headers need C++20, and these two lines override every flag.
    Patch("CMakeLists.txt", "set(CMAKE_CXX_STANDARD 14)", "set(CMAKE_CXX_STANDARD 20)"),
    Patch(
        "horovod/torch/CMakeLists.txt", "set(CMAKE_CXX_STANDARD 14)", "set(CMAKE_CXX_STANDARD 20)"
    ),
    # gcc 14 and later reject an assignment to this member, even in a template that is never used.
    Patch(
        "third_party/flatbuffers/include/flatbuffers/stl_emulation.h",
        "const size_type count_;",
        "size_type count_;",
    ),
    # Python 3.12 removed distutils, so horovodrun would depend on the copy in setuptools.
    Patch(
        "horovod/runner/js_run.py",
        "from distutils.spawn import find_executable",
        "from shutil import which as find_executable",
    ),
    # With an empty list the stall inspector checks no rank, so a deadlock would never end.
    Patch(
        "horovod/common/gloo/gloo_controller.cc",
        "global_ranks_.reserve(size_);",
        "global_ranks_.resize(size_);",
    ),
    # Without this, the chosen interface is ignored, and hvd.init() fails if the hostname resolves
    # to loopback or does not resolve.
    Patch(
        "horovod/common/gloo/gloo_context.cc",
        "  assert(global_context.IsEnabled());\n",
        "  assert(global_context.IsEnabled());\n  gloo_iface_ = global_context.gloo_iface_;\n",
    ),
    # The background thread exchanges a message every cycle, so a short cycle takes CPU time and a
    # long one delays each call. With HOROVOD_IDLE_CYCLE_TIME set, a tensor wakes it instead.
    Patch(_QUEUE + ".h", "#include <mutex>\n", "#include <condition_variable>\n#include <mutex>\n"),
    Patch(_QUEUE + ".h", "\nprotected:\n", _WAIT_FOR_TENSOR),
    *(
        Patch(_QUEUE + ".cc", line, line + " tensor_added_.notify_all();")
        for line in (
            "tensor_table_.emplace(e.tensor_name, std::move(e));",
            "tensor_table_.emplace(entries[i].tensor_name, std::move(entries[i]));",
        )
    ),
    Patch(
        "horovod/common/operations.cc",
        "  if (sleep_duration > std::chrono::steady_clock::duration::zero()) {\n",
        _SLEEP_WHILE_IDLE,
    ),
    # Without these two, any nvcc on the machine pulls CUDA into a build that did not ask for it.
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
    # The name without a version comes with the toolkit's stubs, and the driver may not have it.
    Patch("horovod/torch/cuda_util.cc", 'dlopen("libcuda.so"', 'dlopen("libcuda.so.1"'),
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
