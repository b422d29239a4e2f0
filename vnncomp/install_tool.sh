#!/usr/bin/env bash
# install_tool.sh v1: install this checkout into vnncomp/.venv, and compile its kernels.
# PYTHON names an interpreter of version 3.11 or later; the default is python3.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
expect_arguments 1 "v1" "$@"

"${PYTHON:-python3}" -m venv "$here/.venv"
"$here/.venv/bin/python" -m pip install "$here/.."
"$here/.venv/bin/relucid" warmup
