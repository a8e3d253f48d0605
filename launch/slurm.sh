#!/usr/bin/env bash
# A task for each GPU. The run saves before the allocation ends, and the job queues itself again.
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 --time 24:00:00 launch/slurm.sh run.yaml
# Submit it from the repository, or set PRETRAIN to the installed command.
#SBATCH --job-name=pretrain
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# --wait ends a frozen task once the others have given up on it.
srun --wait=60 "${PRETRAIN:-.venv/bin/pretrain}" train "$@"
status=$?

# 75: stopped and saved. 2: bad config, which another try would not mend. Anything else may be a
# bad node, and is tried again unless the job has been requeued often already.
if ((status == 75 || (status != 0 && status != 2 && ${SLURM_RESTART_COUNT:-0} < ${MAX_RESTARTS:-20}))); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
