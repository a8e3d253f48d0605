#!/usr/bin/env bash
# One machine: a worker for each GPU, or for each core if there is none. Your own -np wins.
#   launch/local.sh run.yaml [KEY=VALUE ...]
set -euo pipefail
gpus=$(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU' || true)
if [[ -v CUDA_VISIBLE_DEVICES ]]; then
  gpus=$(tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c '^[0-9GM]' || true)
fi
exec "${PRETRAIN:-$(dirname "$0")/../.venv/bin/pretrain}" train \
  -np $((gpus ? gpus : $(nproc))) --max-restarts 3 "$@"
