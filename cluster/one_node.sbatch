#!/bin/bash
# A day on one Slurm node:  sbatch cluster/one_node.sbatch corpus/
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
# All of the node's memory. The default is often a few gigabytes.
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Time to write a checkpoint before the job's limit.
#SBATCH --signal=B:TERM@120
set -euo pipefail

# Tokens take about half the size of the text, which is more than most home folders allow. They are kept beside the
# runs, so that the next job finds them.
export AUTOTUNE_CACHE=${AUTOTUNE_CACHE:-$PWD/runs/cache}

# The budget counts from the command's start, so it is a little under the job's limit.
# A job that is requeued keeps its id, and so goes on with its run.
exec autotune --budget 23h55m --gpus 8 --data "$1" --out "runs/slurm-$SLURM_JOB_ID" --resume-if-exists
