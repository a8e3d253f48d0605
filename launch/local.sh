#!/usr/bin/env bash
# One machine: a worker for each GPU, or for each core if there is none. WORKERS overrides that.
#   launch/local.sh run.yaml [KEY=VALUE ...]
set -euo pipefail
gpus=$(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU' || true)
exec "${PRETRAIN:-$(dirname "$0")/../.venv/bin/pretrain}" train "$@" \
  -np "${WORKERS:-$((gpus ? gpus : $(nproc)))}" --max-restarts 3
