#!/bin/sh
# The slides' study at their scale, on Slurm: 24 searches of 600 networks, 8 copies of each winner, and the tables.
# Usage: study_full_size.sh DATA FOLDER [flags for `menndl job`, such as --account PROJECT]. Run it again to resume.
set -e
data=$1 folder=$2 runs=24
shift 2
mkdir -p "$folder"
menndl job slurm --array $runs --nodes 8 --gpus-per-node 6 --time 2h "$@" \
    -- search "$data" --out "$folder/{index}" --seed '{index}' --protocol paper --networks 600 > "$folder/search.slurm"
menndl job slurm --array $runs --nodes 2 --gpus-per-node 4 --time 1h "$@" \
    -- retrain "$folder/{index}" --copies 8 > "$folder/retrain.slurm"
set -- "$@" --nodes 1 --gpus-per-node 0 --time 10m -- study --out "$folder/study"
for run in $(seq $runs); do set -- "$@" "$folder/$run"; done
menndl job slurm "$@" > "$folder/study.slurm"

# --parsable may add ";cluster" to the id. Each retrain waits only for the search of its own index.
searches=$(sbatch --parsable "$folder/search.slurm")
retrains=$(sbatch --parsable --dependency="aftercorr:${searches%;*}" "$folder/retrain.slurm")
sbatch --dependency="afterok:${retrains%;*}" "$folder/study.slurm"
