#!/usr/bin/env bash
# run_instance.sh v1 CATEGORY ONNX VNNLIB RESULTS TIMEOUT: decide one instance. CATEGORY plays no part.
set -uo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
expect_arguments 6 "v1 CATEGORY ONNX VNNLIB RESULTS TIMEOUT" "$@"

# A failure still leaves a result, unless that would overwrite an input.
run_relucid vnncomp --timeout="$6" -- "$3" "$4" "$5" || [[ $5 -ef $3 || $5 -ef $4 ]] || echo error >"$5"
exit 0
