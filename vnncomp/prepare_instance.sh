#!/usr/bin/env bash
# prepare_instance.sh v1 CATEGORY ONNX VNNLIB: the rules allow no analysis here, so it only checks the kernels.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
expect_arguments 4 "v1 CATEGORY ONNX VNNLIB" "$@"

run_relucid warmup
