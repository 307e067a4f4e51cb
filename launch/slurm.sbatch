#!/usr/bin/env bash
# Trains on several nodes under Slurm. Submit it from the checkout, with the project's environment active:
#   sbatch launch/slurm.sbatch --ds_config ds_configs/zero3.json --config my.yaml --output-dir /shared/runs/mine
#SBATCH --job-name=mmcot-ds
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the time limit, Slurm asks every rank to save and stop.
# Raise the 600 seconds if one update and one checkpoint take longer than that.
#SBATCH --signal=USR1@600
set -euo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000)) WORLD_SIZE=$SLURM_NTASKS

# Slurm starts the ranks itself, so that its signals reach them with no launcher in between.
srun --kill-on-bad-exit bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec python launch/train.py "$@"' - "$@"
