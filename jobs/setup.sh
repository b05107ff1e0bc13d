# Sourced from the checkout's root: makes .venv if need be, installs menndl with the extras in $extras, and activates it.
[ -x .venv/bin/pip ] || python3 -m venv .venv
. .venv/bin/activate
# A script that has installed everything says so to those that it calls.
[ -n "$MENNDL_INSTALLED" ] || pip install --quiet --constraint constraints.txt --editable ".[$extras]"
