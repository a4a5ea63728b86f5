# shellcheck shell=bash
# For suites that build the library again, with a sanitizer or for another processor, and run the C harness on it.
# shellcheck source=scripts/common.sh
. "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$ROOT"

# Stable Rust has all that this takes, but keeps the flags behind RUSTC_BOOTSTRAP.
need_conda rust-src "rust-src=$(rustc --version | cut -d' ' -f2)"
export RUSTC_BOOTSTRAP=1 __CARGO_TESTS_ONLY_SRC_ROOT=$WORK/rust-src/lib/rustlib/src/rust/library
export CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=line-tables-only

scratch=$(mktemp -d -p "$WORK") memory=$(mktemp -d -p /dev/shm)
trap 'rm -rf "$scratch" "$memory"' EXIT

# run_harness LIBRARY: builds each program of c_tests/ whose name holds $KVLOFT_C_TEST, and runs it. The caller
# sets the arrays `compile`, `link` and `launch` to the commands that do so.
# shellcheck disable=SC2154
run_harness() {
    local source sources program failed=()
    mapfile -t sources < <(printf '%s\n' c_tests/*.{c,cpp} | grep -F "${KVLOFT_C_TEST-}")
    printf '%s\n' "${sources[@]}" | sed 's|c_tests/||' |
        xargs -P "$(nproc)" -I{} "${compile[@]}" -g1 -Iinclude -c c_tests/{} -o "$scratch/{}.o"
    ln -sf "$1" "$scratch/$(readelf -d "$1" | grep -o 'libkvloft[^]]*')"
    for source in "${sources[@]}"; do
        say "$source"
        program=$scratch/${source##*/}
        "${link[@]}" "$program.o" "$1" -pthread -Wl,-rpath,"$scratch" -o "$program"
        "${launch[@]}" "$program" "$(mktemp -d -p "$memory")" "$(mktemp -d -p "$scratch")" || failed+=("$source")
        rm -rf "${memory:?}"/* "$scratch"/tmp.* "$program"
    done
    [ ${#failed[@]} -eq 0 ] || { say "failed: ${failed[*]}"; return 1; }
}
