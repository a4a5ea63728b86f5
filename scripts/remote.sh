# shellcheck shell=bash
# Sets up the remote tiers' servers for tests and benchmarks. Source scripts/common.sh first.

# Sets VALKEY_SERVER.
need_valkey() {
    need_conda valkey 'valkey-server ==9.1.0'
    export VALKEY_SERVER=$WORK/valkey/bin/valkey-server
}

# Sets MOONCAKE_LIBRARY and MOONCAKE_MASTER, which work inside in_private_network. The official
# wheels have no C API, so this is TokenSpeed's build.
need_mooncake() {
    local home=$WORK/mooncake wheels=(tokenspeed-mooncake==0.3.13.post20261027 nvidia-cuda-runtime==13.5.76)
    export MOONCAKE_LIBRARY=$home/mooncake/libmooncake_store.so MOONCAKE_MASTER=$home/mooncake/mooncake_master
    export MASTER_FLAGS="--rpc_address=127.0.0.1 --metrics_host=127.0.0.1 --enable_metric_reporting=false"
    export MC_LOG_LEVEL=${MC_LOG_LEVEL:-ERROR} GLOG_minloglevel=${GLOG_minloglevel:-2}
    need_conda mooncake-system rdma-core libnuma libcurl
    [ "$(cat "$home/wheels" 2>/dev/null)" != "${wheels[*]}" ] || return 0

    say "installing ${wheels[*]}"
    rm -rf "$home"
    quietly pip install --no-deps --target "$home" "${wheels[@]}"
    chmod +x "$MOONCAKE_MASTER"
    mkdir "$home/driver"
    # It links the CUDA driver, which a machine with no GPU lacks. Each call answers "no device".
    nm -D -u "$MOONCAKE_LIBRARY" | awk '$2 ~ /^cu[A-Z]/ {print "int " $2 "(void) { return 100; }"}' |
        cc -shared -fPIC -x c - -Wl,-soname,libcuda.so.1 -o "$home/driver/libcuda.so.1"
    echo "${wheels[*]}" >"$home/wheels"
}

need_private_network() {
    need_namespaces
    export PATH=$PATH:/usr/sbin:/sbin
    need_debian ip iproute2
}

# Runs a command in a network of its own, with only loopback up: Mooncake's client listens on every
# interface, and there the servers can take fixed ports. SCRATCH is an empty directory in memory. All that
# the command starts ends with it.
in_private_network() {
    SCRATCH=/dev/shm/scratch LD_LIBRARY_PATH=$WORK/mooncake/driver:$WORK/mooncake-system/lib \
        unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc \
        sh -c 'ip link set lo up && mount -t tmpfs tmpfs /dev/shm && mkdir /dev/shm/scratch && "$@"' sh "$@"
}

# start_servers ADDRESS SEGMENT_SIZE, in a private network. Sets VALKEY_URL, VALKEY_PID and MOONCAKE_URL.
# SEGMENT_OWNER is a program that keeps a URL open.
start_servers() {
    VALKEY_URL=redis://$1:6379 MOONCAKE_URL="mooncake://$1:50051?library=$MOONCAKE_LIBRARY"
    "$VALKEY_SERVER" --bind "$1" --save '' --protected-mode no >/dev/null &
    export VALKEY_PID=$!
    # shellcheck disable=SC2086 # The flags are several words.
    "$MOONCAKE_MASTER" $MASTER_FLAGS --rpc_address="$1" &
    until_true "$PREFIX/bin/kvloft" stats "$VALKEY_URL"
    until_true "$PREFIX/bin/kvloft" stats "$MOONCAKE_URL"
    "$SEGMENT_OWNER" "$MOONCAKE_URL&segment=$2" &
    until_true "$PREFIX/bin/kvloft" put "$MOONCAKE_URL" ready "$ROOT/LICENSE"
}

until_true() {
    for _ in $(seq 100); do
        if "$@" >/dev/null 2>&1; then return; fi
        sleep 0.1
    done
    "$@"
}
