#!/bin/bash
#SBATCH --job-name="menndl"
#SBATCH --account="PROJECT"
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --gpus-per-node=4
#SBATCH --mem=65536M
#SBATCH --time=02:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

. .venv-cluster/bin/activate
srun --mpi=pmix --cpus-per-task=4 --kill-on-bad-exit=1 python -m menndl retrain runs/first --copies 8
status=$?
# 75: stopped at checkpoints. Above 128: a rank was killed.
if [ "$status" -eq 75 ] || [ "$status" -gt 128 ]; then
    [ "${SLURM_RESTART_COUNT:-0}" -lt 20 ] && scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
