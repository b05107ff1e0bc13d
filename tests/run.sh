#!/bin/sh
# Set up, then run the tests. Arguments are passed on to pytest.
set -e
cd "$(dirname "$0")/.."
extras=mpich,test
. jobs/setup.sh
exec pytest "$@"
