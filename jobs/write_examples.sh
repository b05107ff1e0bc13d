#!/bin/sh
# Writes the example batch scripts into the folder given, by default this one. Copy a line to make your own.
set -e
cd "${1:-$(dirname "$0")}"
example() {
    file=$1 scheduler=$2
    shift 2
    menndl job "$scheduler" --account PROJECT --python python "$@" > "$file"
}
# Not the quickstart's .venv, whose MPI library would hide the cluster's.
activate='. .venv-cluster/bin/activate'
example search.slurm slurm --launcher openmpi --nodes 4 --gpus-per-node 4 --time 2h \
    --setup "$activate" -- fit images --out runs/first --time 6h
example search.pbs pbs --launcher mpich --nodes 4 --gpus-per-node 4 --time 2h \
    --setup "$activate" -- fit images --out runs/first --time 6h
example array.slurm slurm --launcher openmpi --gpus-per-node 4 --time 2h --array 8 \
    --setup "$activate" -- search images --out 'runs/{index}' --seed '{index}'
example retrain.slurm slurm --launcher openmpi --nodes 2 --gpus-per-node 4 --time 2h \
    --setup "$activate" -- retrain runs/first --copies 8
example analysis.slurm slurm --time 10m \
    --setup "$activate" -- ensemble runs/1 runs/2 runs/3 runs/4 runs/5 runs/6 runs/7 runs/8 --method greedy --out pooled.h5
example summit.lsf lsf --launcher jsrun --nodes 8 --gpus-per-node 6 --cores-per-rank 7 --time 1h --array 24 \
    --setup "$activate" -- search images --out 'runs/{index}' --seed '{index}' --protocol paper
example frontier.slurm slurm --launcher site --nodes 4 --gpus-per-node 8 --cores-per-rank 7 --time 2h --queue batch \
    --memory site --directive=--constraint=nvme --directive=--gpu-bind=closest \
    --setup 'module load PrgEnv-gnu rocm cray-mpich-abi' --setup 'export MPICH_GPU_SUPPORT_ENABLED=0' \
    --setup "$activate" -- fit images --out runs/first --time 6h
example perlmutter.slurm slurm --launcher site --nodes 4 --gpus-per-node 4 --cores-per-rank 32 --time 2h \
    --memory site --directive=--constraint=gpu --directive=--qos=regular \
    --setup 'module load cray-mpich-abi' --setup 'export MPICH_GPU_SUPPORT_ENABLED=0 SLURM_CPU_BIND=cores' \
    --setup "$activate" -- fit images --out runs/first --time 6h
example polaris.pbs pbs --launcher pals --nodes 10 --gpus-per-node 4 --cores-per-rank 8 --time 2h --queue prod \
    --memory site --directive='-l filesystems=home:eagle' \
    --setup '. /etc/profile' --setup 'module load cray-mpich-abi' --setup 'export MPICH_GPU_SUPPORT_ENABLED=0' \
    --setup "$activate" -- fit images --out runs/first --time 6h
