# shellcheck shell=bash
# Set-up that the scripts share. Each need_* is quick when its work is done, writes only under .work/
# but for need_debian, and prints only on stderr.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
WORK=$ROOT/.work
PREFIX=$WORK/prefix
mkdir -p "$WORK"
export PATH=$WORK/python/bin:$PATH

say() { printf '== %s\n' "$*" >&2; }

# Runs a command, and shows its output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) || { printf '%s\n' "$output" >&2; return 1; }
}

# need_python PACKAGE==VERSION...
need_python() {
    [ -x "$WORK/python/bin/pip" ] || python3 -m venv --clear "$WORK/python"
    local package missing=()
    for package; do [ -e "$WORK/python/has $package" ] || missing+=("$package"); done
    [ ${#missing[@]} -gt 0 ] || return 0
    say "installing ${missing[*]}"
    quietly "$WORK/python/bin/pip" install "${missing[@]}"
    for package in "${missing[@]}"; do touch "$WORK/python/has $package"; done
}

# need_conda NAME SPEC...: makes the environment $WORK/NAME from conda-forge.
need_conda() {
    local prefix=$WORK/$1
    shift
    [ "$(cat "$prefix/specs" 2>/dev/null)" != "$*" ] || return 0
    need_python py-rattler==0.30.0
    say "installing $*"
    quietly python "$ROOT/scripts/conda_install.py" "$prefix" "$WORK/conda-cache" "$@"
    echo "$*" >"$prefix/specs"
}

# need_debian COMMAND PACKAGE...: installs the packages if the command is missing, or ends the suite as skipped.
need_debian() {
    command -v "$1" >/dev/null && return 0
    say "installing ${*:2}"
    quietly sh -c 'apt-get update && apt-get install -y --no-install-recommends "$@"' sh "${@:2}" || exit 77
}

# Builds kvloft and installs it in $PREFIX.
need_kvloft() {
    need_python cmake==4.5.2
    say "building kvloft"
    quietly cmake -S "$ROOT" -B "$WORK/build/kvloft" -DCMAKE_INSTALL_LIBDIR=lib
    quietly cmake --build "$WORK/build/kvloft" --parallel 2
    quietly cmake --install "$WORK/build/kvloft" --prefix "$PREFIX"
}

# build_consumer DIR [CMAKE_OPTION...]: builds a project of this tree against $PREFIX, in $WORK/build/DIR.
build_consumer() {
    local project=$1 warnings="-Wall -Wextra -Wpedantic -Werror"
    shift
    say "building $project"
    quietly cmake -S "$ROOT/$project" -B "$WORK/build/$project" -DCMAKE_BUILD_TYPE=Release --no-warn-unused-cli \
        -DCMAKE_PREFIX_PATH="$PREFIX;$WORK/llama" -DCMAKE_C_FLAGS="$warnings" -DCMAKE_CXX_FLAGS="$warnings" "$@"
    quietly cmake --build "$WORK/build/$project" --parallel 2
}

# Ends a suite as skipped where the kernel gives users no namespaces.
need_namespaces() {
    unshare --map-root-user --mount --pid --net --fork true || { say "namespaces are not available"; exit 77; }
}

# run_rust_bench NAME [ARGUMENT...]: builds bench/NAME against $PREFIX, and becomes it.
run_rust_bench() {
    need_kvloft
    say "building bench/$1"
    KVLOFT_PREFIX=$PREFIX quietly cargo build --release --locked \
        --manifest-path "$ROOT/bench/$1/Cargo.toml" --target-dir "$WORK/build/bench/$1"
    exec "$WORK/build/bench/$1/release/kvloft-bench-$1" "${@:2}"
}
