#!/bin/bash
#SBATCH --job-name="menndl"
#SBATCH --account="PROJECT"
#SBATCH --partition="batch"
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=7
#SBATCH --gpus-per-node=8
#SBATCH --time=02:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --constraint=nvme
#SBATCH --gpu-bind=closest

module load PrgEnv-gnu rocm cray-mpich-abi
export MPICH_GPU_SUPPORT_ENABLED=0
. .venv-cluster/bin/activate
srun --cpus-per-task=7 --kill-on-bad-exit=1 python -m menndl fit images --out runs/first --time 6h
status=$?
# 75: stopped at checkpoints. Above 128: a rank was killed.
if [ "$status" -eq 75 ] || [ "$status" -gt 128 ]; then
    [ "${SLURM_RESTART_COUNT:-0}" -lt 20 ] && scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
