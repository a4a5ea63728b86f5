# shellcheck shell=bash
# What tests/faults/run and scripts/soak share: the programs, and a directory in memory and one on disk.
# shellcheck source=scripts/common.sh
. "$(dirname "${BASH_SOURCE[0]}")/../../scripts/common.sh"
need_namespaces
need_kvloft
build_consumer tests/faults

memory=$(mktemp -d -p /dev/shm) disk=$(mktemp -d -p "$WORK")
trap 'rm -rf "$memory" "$disk"' EXIT

# fault PROGRAM [ARGUMENT...]: its workers end with its PID namespace, even if it fails.
fault() {
    say "$1"
    unshare --map-root-user --mount --pid --fork --kill-child \
        "$WORK/build/tests/faults/$1" "$memory" "$disk" "${@:2}"
}
