# What the three scripts of VNN-COMP share.
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

expect_arguments() {
    local count=$1 usage=$2
    shift 2
    if [[ $# -lt $count || $1 != v1 ]]; then
        echo "usage: $(basename "$0") $usage" >&2
        exit 1
    fi
}

# The one that install_tool.sh installed, or else the one on the PATH.
run_relucid() {
    PATH="$here/.venv/bin:$PATH" relucid "$@"
}
