#!/bin/sh
# Make the rivals' two virtual environments in the suite's work folder: install.sh [WORK [rivals|autogluon]...]
set -e
work=${1:-runs/suite}
[ $# -gt 0 ] && shift
for name in ${*:-rivals autogluon}; do
    folder=$work/environments/$name
    python3 -m venv "$folder"
    "$folder/bin/pip" install --quiet -r "$(dirname "$0")/requirements-$name.txt"
done
