#!/usr/bin/env bash
#SBATCH --array=0-19
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=2G
#SBATCH --requeue
# With no scheduler at all: sbatch deploy/slurm-array.sh JOB.toml
exec wsi run "$1" --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" --workers "$SLURM_CPUS_PER_TASK"
