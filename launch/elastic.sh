#!/usr/bin/env bash
# Hosts that come and go. The run follows HOSTFILE as you or your scheduler rewrite it.
#   launch/elastic.sh HOSTFILE FEWEST_WORKERS run.yaml [KEY=VALUE ...]
set -euo pipefail
exec "${PRETRAIN:-$(dirname "$0")/../.venv/bin/pretrain}" train \
  --host-discovery-script "cat $(printf %q "${1:?name a hostfile}")" \
  --min-np "${2:?give the fewest workers}" --max-restarts 3 "${@:3}"
