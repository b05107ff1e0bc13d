#!/bin/sh
# Writes the example batch scripts into the folder given, by default this one. Copy a line to make your own.
set -e
cd "${1:-$(dirname "$0")}"
example() {
    file=$1 scheduler=$2
    shift 2
    menndl job "$scheduler" --account PROJECT --python python --setup '. .venv/bin/activate' "$@" > "$file"
}
example search.slurm slurm --launcher openmpi --nodes 4 --gpus-per-node 4 --time 2h \
    -- fit images --out runs/first --time 6h
example search.pbs pbs --launcher mpich --nodes 4 --gpus-per-node 4 --time 2h \
    -- fit images --out runs/first --time 6h
example array.slurm slurm --launcher openmpi --gpus-per-node 4 --time 2h --array 8 \
    -- search images --out 'runs/{index}' --seed '{index}'
example retrain.slurm slurm --launcher openmpi --nodes 2 --gpus-per-node 4 --time 2h \
    -- retrain runs/first --copies 8
example analysis.slurm slurm --time 10m \
    -- ensemble runs/1 runs/2 runs/3 runs/4 runs/5 runs/6 runs/7 runs/8 --method greedy --out pooled.h5
example summit.lsf lsf --launcher jsrun --nodes 8 --gpus-per-node 6 --cores-per-rank 7 --time 1h --array 24 \
    -- search images --out 'runs/{index}' --seed '{index}' --protocol paper
