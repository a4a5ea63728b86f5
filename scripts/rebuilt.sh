# shellcheck shell=bash
# For suites that build the library together with Rust's std: with a sanitizer, or for another processor.
# shellcheck source=scripts/common.sh
. "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# Stable Rust has all that this takes, but keeps the flags behind RUSTC_BOOTSTRAP.
need_rust_source() {
    need_conda rust-src "rust-src=$(rustc --version | cut -d' ' -f2)"
    export RUSTC_BOOTSTRAP=1 __CARGO_TESTS_ONLY_SRC_ROOT=$WORK/rust-src/lib/rustlib/src/rust/library
    export CARGO_PROFILE_DEV_DEBUG=line-tables-only
}

# rebuilt NAME TARGET CARGO_COMMAND [ARGUMENT...]: runs cargo on the library, in $WORK/build/NAME.
rebuilt() {
    cargo "$3" --quiet --locked -Zbuild-std --manifest-path "$ROOT/Cargo.toml" --package kvloft \
        --target "$2" --target-dir "$WORK/build/$1" "${@:4}"
}

# run_harness NAME TOOL_PREFIX RUNNER FLAG...: builds each program of c_tests/, and runs it.
run_harness() {
    local program=$WORK/build/$1/program compiler source memory disk
    for source in "$ROOT"/c_tests/*"${KVLOFT_C_TEST-}"*.{c,cpp}; do
        [ -e "$source" ] || continue
        say "$1: $(basename "$source")"
        compiler=("${2}g++" -std=c++17)
        [ "${source##*.}" = cpp ] || compiler=("${2}gcc" -std=c11)
        "${compiler[@]}" -g1 -pthread -I"$ROOT/include" "$source" "${@:4}" -lm -ldl -o "$program"
        memory=$(mktemp -d /dev/shm/kvloft-test-XXXXXX) disk=$(mktemp -d "$WORK/scratch-XXXXXX")
        local status=0
        "$3" "$program" "$memory" "$disk" || status=$?
        rm -rf "$memory" "$disk"
        [ $status -eq 0 ] || return 1
    done
}
