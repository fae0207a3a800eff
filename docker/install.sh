#!/bin/sh
# The images' install step: docker/install.sh VENV EXTRAS [more arguments for pip]
set -eu
venv=$1
extras=$2
shift 2
python3 -m venv "$venv"
"$venv/bin/pip" install --no-cache-dir ".[$extras]" "$@"
