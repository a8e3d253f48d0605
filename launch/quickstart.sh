#!/usr/bin/env bash
# Sets up, then pretrains a small ELECTRA on 2 workers. Arguments are overrides: train.steps=100
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
launch/setup.sh

# Two workers cannot share one GPU, and this model is small enough for the CPU.
device=$(.venv/bin/python -c 'import torch; print("cpu" if torch.cuda.device_count() == 1 else "auto")')
exec .venv/bin/python -m pretrain train quickstart -np 2 "execution.device=$device" "$@"
