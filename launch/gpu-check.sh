#!/usr/bin/env bash
# Runs every GPU test and benchmark, and writes runs/gpu-check/report.md. See docs/clusters.md.
#
#   launch/gpu-check.sh [PART ...]              all parts, or the named ones
#   launch/gpu-check.sh --rehearse [PART ...]   the same steps, shrunken, on the CPU
#   launch/gpu-check.sh --list                  the parts, each of which ends within 10 minutes
#   launch/gpu-check.sh --gather [3.12]         on a machine with a network: fill gpu-check-bundle/
#                                               for a host that has none, and this Python version
#
# It uses the packages of $PYTHON, .venv or python3, and installs nothing into them.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export GPU_CHECK_STARTED_AT=$(date +%s)
bundle=$PWD/gpu-check-bundle
environment=$PWD/runs/gpu-check/environment

# The check needs what setup.py lists, and these. A bundle leaves out the large packages.
setuptools='setuptools>=70.1,<82'  # torch 2.11 refuses a newer one.
test_packages=("$setuptools" pytest pytest-timeout pytest-xdist accelerate)
large_packages='torch|numpy|scipy|scikit.learn|pyarrow|matplotlib|tensorboard|accelerate'

fail() {
  echo "error: $1" >&2
  exit 2
}

# The requirements of the project and of Horovod, one on each line.
requirements() {
  .venv/bin/python - <<'END'
from importlib.metadata import requires
from pretrain.install.build import PYTHON_REQUIREMENTS
print(*(line for line in requires("horovod-pretrain") if "extra ==" not in line), sep="\n")
print(*PYTHON_REQUIREMENTS, sep="\n")
END
}

gather() {
  local platforms=() packages minor
  launch/setup.sh
  for minor in 17 24 27 28 31 34; do platforms+=(--platform "manylinux_2_${minor}_x86_64"); done
  mapfile -t packages < <(
    { requirements; printf '%s\n' "${test_packages[@]}"; } | grep -Ev "^($large_packages)\b"
  )
  rm -rf "$bundle"
  .venv/bin/python -m pip download --quiet --dest "$bundle" --only-binary :all: \
    --python-version "$1" "${platforms[@]}" --platform manylinux2014_x86_64 "${packages[@]}"
  find "$bundle" -regextype egrep -regex ".*/($large_packages)-[^/]*" -delete
  .venv/bin/python -m pip download --quiet --dest "$bundle" --no-deps --no-binary horovod \
    horovod==0.28.1
  echo "Gathered $(du -sm "$bundle" | cut -f1) MB in $bundle. Copy it with the checkout."
}

# A virtual environment that sees all packages of another, and adds missing or newer ones.
make_environment() {
  local python=${PYTHON:-python3} site
  if [[ -z ${PYTHON:-} ]] && { [[ -d .venv ]] || ! python3 -c 'import torch' 2>/dev/null; }; then
    launch/setup.sh
    python=.venv/bin/python
  fi
  "$python" -c 'import pip, torch' ||
    fail "'$python' lacks torch or pip. Install it there, or name another Python: PYTHON=... $0"
  "$python" -m venv --clear --without-pip "$environment"
  site=$("$environment/bin/python" -c 'import site; print(site.getsitepackages()[0])')
  "$python" - >"$site/host.pth" <<'END'
import sys
for folder in filter(lambda path: path.endswith("-packages"), sys.path):
    print(f"import site; site.addsitedir({folder!r})")
END
  local install=("$environment/bin/python" -m pip install --quiet --no-build-isolation)
  "${install[@]}" "$setuptools" && "${install[@]}" --editable . "${test_packages[@]}" ||
    fail "a package is missing. Where there is a network, run: $0 --gather PYTHON_VERSION"
  # CMake and Ninja may have been installed with pip, beside that Python.
  "$python" -c 'import sysconfig; print(sysconfig.get_path("scripts"))' >"$environment/host-programs"
  echo "${PYTHON:-} $PWD" >"$environment/made-for"
}

case ${1:-} in
  --gather) gather "${2:-3.12}"; exit ;;
  -h | --help) sed -n '2,10s/^# \?//p' "launch/$(basename "$0")"; exit ;;
  --list) exec "${PYTHON:-python3}" -m benchmarks.gpu_check --list ;;
esac
if [[ -d $bundle ]]; then
  export PIP_NO_INDEX=1 PIP_FIND_LINKS=$bundle
fi
[[ $(cat "$environment/made-for" 2>/dev/null) == "${PYTHON:-} $PWD" ]] || make_environment
export PATH=$environment/bin:$PATH:$(<"$environment/host-programs")
exec "$environment/bin/python" -m benchmarks.gpu_check "$@"
