# shellcheck shell=bash
# llama.cpp and its models, for the demo, the tests and the benchmark. Source this in place of common.sh.
# shellcheck source=scripts/common.sh
. "$(dirname "${BASH_SOURCE[0]}")/common.sh"

MODELS=$WORK/models
SMOLLM=$MODELS/SmolLM2-135M-Instruct-f16.gguf
TINY_MODELS=$MODELS/tiny

# Installs llama.cpp where build_consumer finds it.
need_llama() { need_conda llama 'llama.cpp ==9222 cpu_mkl*'; }

# need_made TARGET SCRIPT: runs scripts/SCRIPT, unless it has made TARGET since it last changed.
need_made() {
    local target=$1 script=$ROOT/scripts/$2
    [ ! "$target" -nt "$script" ] || return 0
    need_python gguf==0.19.0 numpy==2.4.6
    say "making ${target#"$ROOT"/}"
    mkdir -p "$MODELS"
    rm -rf "$target" "$target.part"
    quietly python "$script" "$target.part"
    mv "$target.part" "$target"
}

need_smollm() { need_made "$SMOLLM" smollm_gguf.py; }
need_tiny_models() { need_made "$TINY_MODELS" tiny_gguf.py; }
