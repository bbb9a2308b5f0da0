#!/bin/sh
# Runs `strata ARGS...` from this clone, setting it up first if need be.
set -eu
root=$(dirname "$(readlink -f "$0")")
"$root/scripts/setup.sh"
exec "$root/.venv/bin/strata" "$@"
