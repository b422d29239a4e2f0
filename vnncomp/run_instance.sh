#!/usr/bin/env bash
# run_instance.sh v1 CATEGORY ONNX VNNLIB RESULTS TIMEOUT: decide one instance. CATEGORY plays no part.
set -uo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
expect_arguments 6 "v1 CATEGORY ONNX VNNLIB RESULTS TIMEOUT" "$@"

# A failure still leaves a result, but only in place of another result: any other file may be an input.
run_relucid vnncomp --timeout="$6" -- "$3" "$4" "$5" ||
    { [[ -s $5 ]] && ! head -n 1 -- "$5" | grep -qxE 'sat|unsat|unknown|timeout|error'; } || echo error >"$5"
exit 0
