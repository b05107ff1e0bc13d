#!/bin/sh
# Set up, then run the tests. Arguments are passed on to pytest.
set -e
cd "$(dirname "$0")/.."
extras=mpich,test
. jobs/setup.sh
exec pytest --numprocesses logical --maxprocesses 4 --dist worksteal "$@"
