// A writer that is frozen and then killed with the lock, and a purge whose process is killed.
#include "aftermath.h"
#include "processes.h"

static const char *directory;

// Tiny objects, so that it holds the lock most of the time.
static void write_forever(uint64_t seed) {
    kvloft_store *store = connect_to(directory, "kv");
    for (;; seed++) {
        char name[32];
        snprintf(name, sizeof name, "tiny/%llu", (unsigned long long)seed);
        put_seeded(store, name, 8, 0);
    }
}

static void reads_go_on_under_a_frozen_writer(kvloft_store *store) {
    kvloft_item kept = item_of("kept", filled(100, 1), 100), item = item_of("new", "1", 1);
    kept.priority = 1;
    OK(kvloft_store_batch_put(store, &kept, 1, sizeof kept, 0, NULL));
    const pid_t writer = start(write_forever, 0, true);
    freeze_with_the_lock(writer, directory, "kv");

    kvloft_store *latecomer = connect_to(directory, "kv");
    CHECK(get_seeded(latecomer, "kept", 100, 1) == KVLOFT_ITEM_DONE);
    const double before = now_ms();
    FAILS(kvloft_store_batch_put(store, &item, 1, sizeof item, 50, NULL), BUSY, "another writer");
    CHECK(now_ms() - before >= 50 && item.outcome == KVLOFT_ITEM_FAILED);
    CHECK(purge_prefix(store, "kept") == 1 && !exists(latecomer, "kept"));
    OK(kvloft_store_close(latecomer, 0));

    kill_worker(writer);
    CHECK(put_seeded(store, "new", 1, 1) == KVLOFT_ITEM_DONE && !exists(store, "kept"));
    nothing_has_leaked(store);
    free(kept.data);
}

static void purge_and_die(uint64_t count) {
    CHECK(purge_prefix(connect_to(directory, "kv"), "gone/") == count);
    raise(SIGKILL);
}

static void a_purge_survives_a_kill(kvloft_store *store) {
    int status;
    put_seeded(store, "gone/1", 100, 1);
    put_seeded(store, "gone/2", 100, 2);
    put_seeded(store, "stays", 100, 3);
    CHECK(waitpid(start(purge_and_die, 2, false), &status, 0) > 0 && WIFSIGNALED(status));
    kvloft_store *fresh = connect_to(directory, "kv");
    CHECK(!exists(fresh, "gone/1") && !exists(fresh, "gone/2") && exists(fresh, "stays"));
    OK(kvloft_store_close(fresh, 0));
}

int main(int argc, char **argv) {
    CHECK(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
    for (int arg = 1; arg < argc; arg++) {
        directory = argv[arg];
        kvloft_store *store = connect_to(directory, "kv?size=8MiB");
        reads_go_on_under_a_frozen_writer(store);
        a_purge_survives_a_kill(store);
        OK(kvloft_store_close(store, 0));
    }
    return 0;
}
