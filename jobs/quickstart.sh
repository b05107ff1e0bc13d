#!/bin/sh
# Set up, then fit the built-in digits for a minute on two MPI ranks. Arguments are passed on to `menndl fit`.
set -e
cd "$(dirname "$0")/.."
extras=mpich
. jobs/setup.sh
exec mpiexec -n 2 menndl fit digits --out runs/digits --time 1m "$@"
