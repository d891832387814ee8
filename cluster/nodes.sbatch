#!/bin/bash
# A day on several Slurm nodes, with "ray[default]" installed:  sbatch cluster/nodes.sbatch corpus/
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
# All of each node's memory, which --exclusive does not give.
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Only the command gets this, so Ray is still there for its last checkpoint.
#SBATCH --signal=B:TERM@120
set -euo pipefail

# Tokens take about half the size of the text, which is more than most home folders allow. They are kept beside the
# runs, so that the next job finds them.
export AUTOTUNE_CACHE=${AUTOTUNE_CACHE:-$PWD/runs/cache}

# Other users share these machines. The token lives in the job's environment alone.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
head=$SLURMD_NODENAME port=$((20000 + SLURM_JOB_ID % 10000))
start=(ray start --block --num-gpus "$SLURM_GPUS_ON_NODE")

srun --nodes 1 --ntasks 1 --nodelist "$head" "${start[@]}" --head --port "$port" --include-dashboard false &
for _ in $(seq 120); do
  (: <"/dev/tcp/$head/$port") 2>/dev/null && break
  sleep 1
done
others=$((SLURM_JOB_NUM_NODES - 1))
srun --nodes "$others" --ntasks "$others" --exclude "$head" "${start[@]}" --address "$head:$port" &

# Slurm ends both steps when this does.
exec autotune --budget 23h50m --gpus $((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE)) --address "$head:$port" \
  --data "$1" --out "runs/slurm-$SLURM_JOB_ID" --resume-if-exists
