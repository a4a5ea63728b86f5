// The faults of a real Mooncake cluster. The argument names one group of tests.
#include "servers.h"

#include <dlfcn.h>
#include <pthread.h>
#include <store_c.h>

static char url[4096];
static const char *stock_library;
static pid_t master, owner;

static void start_cluster_with(const char *segment) {
    char command[256];
    // Long leases keep a frozen owner's segment in the cluster.
    master = start_server(
        "exec \"$MOONCAKE_MASTER\" $MASTER_FLAGS --rpc_port=7002 --metrics_port=7003 --client_ttl=300"
        " --default_kv_lease_ttl=\"${LEASE_MS:-300000}\"",
        7002);
    snprintf(command, sizeof command,
             "exec \"$SEGMENT_OWNER\" \"mooncake://127.0.0.1:7002?library=$MOONCAKE_LIBRARY&segment=%s\"",
             segment);
    owner = start_command(command);
    kvloft_store *store = connect_to_argument(url);
    EVENTUALLY(can_put(store, "ready"));
    OK(kvloft_store_close(store, 0));
}

static void start_cluster(void) { start_cluster_with("256M"); }

static void end_cluster(void) {
    stop(master);
    stop(owner);
}

// A client with no kvloft in between.
static struct {
    mooncake_store_t client;
    __typeof__(&mooncake_store_put_from) put;
    __typeof__(&mooncake_store_get_into) get;
    __typeof__(&mooncake_store_remove) remove;
} bare;

static void connect_bare(void) {
    void *library = dlopen(getenv("MOONCAKE_LIBRARY"), RTLD_NOW);
    __typeof__(&mooncake_store_create) create;
    __typeof__(&mooncake_store_setup) setup;
    *(void **)&create = dlsym(library, "mooncake_store_create");
    *(void **)&setup = dlsym(library, "mooncake_store_setup");
    *(void **)&bare.put = dlsym(library, "mooncake_store_put_from");
    *(void **)&bare.get = dlsym(library, "mooncake_store_get_into");
    *(void **)&bare.remove = dlsym(library, "mooncake_store_remove");
    CHECK(setup(bare.client = create(), "127.0.0.1", "P2PHANDSHAKE", 0, 16 * MIB, "tcp", "",
                "127.0.0.1:7002") == 0);
}

static kvloft_status connect_with(const char *library, const char *more, kvloft_store **store) {
    char full[8192];
    snprintf(full, sizeof full, "mooncake://127.0.0.1:7002?library=%s%s", library, more);
    return kvloft_store_connect(full, NULL, store);
}

static volatile sig_atomic_t was_signalled;
static void note_signal(int number) { was_signalled = number; }

static void libraries_tenants_and_signals(void) {
    kvloft_store *store, *other;
    sigset_t mask;
    signal(SIGTERM, note_signal);
    FAILS(connect_with("/no/such.so", "", &store), INVALID, "/no/such.so");
    FAILS(connect_with("libm.so.6", "", &store), INVALID, "mooncake_store_create");
    FAILS(connect_with(stock_library, "&tenant=a", &store), UNSUPPORTED, "setup_with_tenant");
    OK(connect_with(stock_library, "&host=127.0.0.1&protocol=tcp&buffer=8M&metadata=P2PHANDSHAKE", &store));
    CHECK(pthread_sigmask(SIG_BLOCK, NULL, &mask) == 0 && sigisemptyset(&mask) && raise(SIGTERM) == 0 &&
          was_signalled);
    OK(connect_with(getenv("MOONCAKE_LIBRARY"), "&tenant=default", &other));
    CHECK(can_put(other, "tenant's") && exists(store, "tenant's"));
    OK(kvloft_store_close(other, 0) | connect_with(getenv("MOONCAKE_LIBRARY"), "&tenant=a", &other));
    CHECK(!exists(other, "tenant's") && can_put(other, "a's") && !exists(store, "a's"));
    CHECK(purge_prefix(other, "") == 1 && exists(store, "tenant's"));

    CHECK(put_seeded(store, "name", MIB, 1) == KVLOFT_ITEM_DONE);
    setenv("STOCK_GET_CODE", "-12345", 1);
    CHECK(failed_query(store, 5000) == KVLOFT_ERROR_IO && strstr(kvloft_last_error(), "-12345"));
    unsetenv("STOCK_GET_CODE");
    CHECK(get_seeded(store, "name", MIB, 1) == KVLOFT_ITEM_DONE);
    OK(kvloft_store_close(store, 0) | kvloft_store_close(other, 0));
}

static void halves_and_tampering(kvloft_store *store) {
    const char *halves[] = {"kvloft1/h/split", "kvloft1/p/split"};
    for (int half = 0; half < 2; half++) {
        CHECK(put_seeded(store, "split", MIB, half) == KVLOFT_ITEM_DONE &&
              get_seeded(store, "split", MIB, half) == KVLOFT_ITEM_DONE);
        CHECK(bare.remove(bare.client, halves[half], 1) == 0);
        CHECK(!exists(store, "split") && get_seeded(store, "split", MIB, half) == KVLOFT_ITEM_MISSING);
    }
    const struct {
        const char *name, *key;
        size_t size, replacement;
    } tampers[] = {{"split", halves[1], MIB, MIB},         {"split", halves[1], MIB, 9},
                   {"split", halves[1], MIB, 2 * MIB},     {"split", halves[0], MIB, 64},
                   {"whole", "kvloft1/w/whole", 100, 164}, {"whole", "kvloft1/w/whole", 100, 9}};
    char *junk = filled(2 * MIB, 7);
    for (size_t i = 0; i < COUNT(tampers); i++) {
        CHECK(put_seeded(store, tampers[i].name, tampers[i].size, 5) == KVLOFT_ITEM_DONE);
        CHECK(get_seeded(store, tampers[i].name, tampers[i].size, 5) == KVLOFT_ITEM_DONE);
        CHECK(bare.remove(bare.client, tampers[i].key, 1) == 0 &&
              bare.put(bare.client, tampers[i].key, junk, tampers[i].replacement, NULL) == 0);
        CHECK(get_seeded(store, tampers[i].name, tampers[i].size, 5) == KVLOFT_ITEM_DAMAGED);
    }
    free(junk);
}

enum { RACED = 16 };

static void *replace_by_force(void *unused) {
    char key[32], *junk = filled(4 * MIB, 9);
    usleep(2000);
    for (int step = 0; step < 2 * RACED; step++) {
        snprintf(key, sizeof key, step < RACED ? "kvloft1/p/race/%d" : "junk/%d", step % RACED);
        if (step < RACED) bare.remove(bare.client, key, 1);
        else bare.put(bare.client, key, junk, 4 * MIB, NULL);
    }
    for (int i = 0; i < RACED; i++) snprintf(key, sizeof key, "junk/%d", i), bare.remove(bare.client, key, 1);
    free(junk);
    return unused;
}

static void a_forced_remove_racing_a_get(kvloft_store *store) {
    char names[RACED][16], *source = filled(4 * MIB, 1), *target = malloc(RACED * 4 * MIB);
    int lost = 0;
    for (int round = 0; round < 10; round++) {
        kvloft_item items[RACED];
        pthread_t remover;
        for (int i = 0; i < RACED; i++)
            snprintf(names[i], 16, "race/%d", i), items[i] = item_of(names[i], source, 4 * MIB);
        OK(kvloft_store_batch_put(store, items, RACED, sizeof *items, 60000, NULL));
        for (int i = 0; i < RACED; i++) items[i].data = target + i * 4 * MIB;
        CHECK(pthread_create(&remover, NULL, replace_by_force, NULL) == 0);
        OK(kvloft_store_batch_get(store, items, RACED, sizeof *items, 60000, NULL));
        pthread_join(remover, NULL);
        for (int i = 0; i < RACED; i++) {
            CHECK(items[i].outcome != KVLOFT_ITEM_DONE || memcmp(items[i].data, source, 4 * MIB) == 0);
            lost += items[i].outcome != KVLOFT_ITEM_DONE;
        }
    }
    CHECK(lost > 0);
    purge_prefix(store, "");
    free(source);
    free(target);
}

static void a_put_in_progress(kvloft_store *store) {
    kvloft_store *writer = connect_to_argument(url);
    kvloft_item item = item_of("slow", filled(MIB, 1), MIB);
    kvloft_op *op;
    char byte;
    CHECK(can_put(writer, "warm"));
    freeze(owner);
    OK(kvloft_store_batch_put(writer, &item, 1, sizeof item, 60000, &op));
    EVENTUALLY(bare.get(bare.client, "kvloft1/p/slow", &byte, 1) == -703);
    CHECK(!exists(store, "slow") && get_seeded(store, "slow", MIB, 1) == KVLOFT_ITEM_MISSING);

    // More abandoned puts than there are threads for them.
    for (int i = 0; i < 12; i++) {
        kvloft_item stuck = item_of((char[]){'a' + i, 0}, "1", 1);
        FAILS(kvloft_store_batch_put(writer, &stuck, 1, sizeof stuck, 5, NULL), TIMEOUT, "mooncake://");
        CHECK(!exists(writer, "slow"));
    }

    // A forced remove would pass over the put, so the writer's purge must not claim success.
    OK(kvloft_op_cancel(op));
    CHECK(finish(op).status == KVLOFT_ERROR_CANCELLED);
    kvloft_purge_request purge = {.struct_size = sizeof purge, .prefix = "slow", .timeout_ms = 100};
    FAILS(kvloft_store_purge(writer, &purge, NULL), TIMEOUT, "mooncake://");
    thaw(owner);
    CHECK(purge_prefix(writer, "slow") == 1 && !exists(store, "slow"));
    OK(kvloft_store_close(writer, 0));
    free(item.data);
}

static void faults(void) {
    start_cluster();
    libraries_tenants_and_signals();
    a_stack_outlives_a_frozen_server(url, master);
    connect_bare();
    kvloft_store *store = connect_to_argument(url);
    halves_and_tampering(store);
    a_forced_remove_racing_a_get(store);
    a_put_in_progress(store);
    OK(kvloft_store_close(store, 0));
    end_cluster();
}

static void a_full_segment(void) {
    start_cluster_with("32M");
    kvloft_store *store = connect_to_argument(url);
    CHECK(put_seeded(store, "too large", 40 * MIB, 1) == KVLOFT_ITEM_NO_ROOM && !exists(store, "too large"));
    int stored = 0;
    for (int i = 0; i < 150; i++) {
        char name[16];
        snprintf(name, sizeof name, "%d", i);
        const uint32_t outcome = put_seeded(store, name, MIB, i);
        CHECK(outcome == KVLOFT_ITEM_DONE || outcome == KVLOFT_ITEM_NO_ROOM);
        stored += outcome == KVLOFT_ITEM_DONE;
    }
    CHECK(stored > 100 && !stats_of(store).is_down);
    OK(kvloft_store_close(store, 0));
    end_cluster();
}

static bool is_zero(const char *bytes, size_t size) {
    return bytes[0] == 0 && memcmp(bytes, bytes + 1, size - 1) == 0;
}

// A frozen owner makes Mooncake give -800 after a minute, with transfers still queued.
static void writes_after_a_failed_transfer(void) {
    enum { N = 16, SIZE = 256 << 10 };
    start_cluster();
    kvloft_store *store = connect_to_argument(url);
    char names[N][16], *lent = calloc(N, SIZE), *staged = calloc(N, SIZE), *spare = malloc(SIZE);
    uint64_t id, spare_id;
    OK(kvloft_store_register(
        store, &(kvloft_region){.struct_size = sizeof(kvloft_region), .data = lent, .size = N * SIZE}, &id));
    OK(kvloft_store_register(
        store, &(kvloft_region){.struct_size = sizeof(kvloft_region), .data = spare, .size = SIZE},
        &spare_id));
    kvloft_item in_place[N], blocking[N];
    for (int i = 0; i < N; i++) {
        snprintf(names[i], sizeof names[i], "%d", i);
        CHECK(put_seeded(store, names[i], SIZE, i) == KVLOFT_ITEM_DONE);
        in_place[i] = item_of(names[i], lent + i * SIZE, SIZE);
        blocking[i] = item_of(names[i], staged + i * SIZE, SIZE);
    }
    freeze(owner);
    kvloft_op *op;
    kvloft_op_state state = {.struct_size = sizeof state};
    FAILS(kvloft_store_batch_get(store, blocking, N, sizeof *blocking, 100, NULL), TIMEOUT, "mooncake://");
    OK(kvloft_store_batch_get(store, in_place, N, sizeof *in_place, 100, &op));
    OK(kvloft_op_wait_done(op, 60000, &state));
    CHECK(state.status == KVLOFT_ERROR_TIMEOUT && !state.retired &&
          in_place[0].outcome == KVLOFT_ITEM_FAILED);
    FAILS(kvloft_op_free(op), BUSY, "not retired");
    FAILS(kvloft_store_unregister(store, id), BUSY, "not retired");
    OK(kvloft_store_unregister(store, spare_id));

    OK(kvloft_op_wait(op, 200000, &state));
    CHECK(state.retired);
    finish(op);
    OK(kvloft_store_unregister(store, id));
    thaw(owner);
    EVENTUALLY(can_put(store, "after"));
    sleep(2);
    CHECK(is_zero(lent, N * SIZE) && is_zero(staged, N * SIZE) &&
          get_seeded(store, "3", SIZE, 3) == KVLOFT_ITEM_DONE);
    OK(kvloft_store_close(store, 0));
    end_cluster();
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    stock_library = argv[2];
    snprintf(url, sizeof url, "mooncake://127.0.0.1:7002?library=%s", getenv("MOONCAKE_LIBRARY"));
    if (strcmp(argv[1], "outages") == 0) stores_outlive_their_server(url, start_cluster, end_cluster);
    else if (strcmp(argv[1], "faults") == 0) faults();
    else if (strcmp(argv[1], "full") == 0) a_full_segment();
    else writes_after_a_failed_transfer();
    // The bare client would wait for its dead master at exit.
    _exit(0);
}
