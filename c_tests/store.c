// What is particular to a directory, in memory and on disk.
#include "harness.h"

#include <sys/stat.h>

static void the_largest_object_fits_and_a_larger_evicts_nothing(kvloft_store *store) {
    const size_t capacity = stats_of(store).capacity_bytes;
    CHECK(put_seeded(store, "largest", capacity, 1) == KVLOFT_ITEM_DONE);
    CHECK(put_seeded(store, "too large", capacity + 1, 0) == KVLOFT_ITEM_NO_ROOM);
    CHECK(get_seeded(store, "largest", capacity, 1) == KVLOFT_ITEM_DONE);
}

static void a_borrow_outlasts_eviction_and_purge(kvloft_store *store) {
    kvloft_item item = item_of("lent", NULL, 0);
    kvloft_borrow *borrow;
    const void *data;
    size_t size;
    OK(kvloft_store_borrow(store, &item, sizeof item, 0, &borrow));
    CHECK(!borrow && item.outcome == KVLOFT_ITEM_MISSING);
    put_seeded(store, "lent", MIB + 9, 5);
    OK(kvloft_store_borrow(store, &item, sizeof item, 0, &borrow));
    OK(kvloft_borrow_bytes(borrow, &data, &size));
    CHECK(size == MIB + 9 && item.object_size == size && stats_of(store).pinned_bytes == size);

    for (int i = 0; i < 40; i++) {
        char name[32];
        snprintf(name, sizeof name, "filler/%d", i);
        CHECK(put_seeded(store, name, MIB, i) == KVLOFT_ITEM_DONE);
        CHECK(i != 20 || purge_prefix(store, "lent") == 1);
    }
    const uint64_t objects = stats_of(store).objects;
    CHECK(put_seeded(store, "all", stats_of(store).capacity_bytes, 0) == KVLOFT_ITEM_NO_ROOM);
    CHECK(stats_of(store).objects == objects && !exists(store, "lent") && holds(data, size, 5));
    OK(kvloft_borrow_release(borrow));
}

static void operations_report_and_hold_their_regions(kvloft_store *store) {
    enum { N = 20000 };
    char *target = malloc(MIB);
    kvloft_item put = item_of("op", filled(MIB, 6), MIB), *gets = calloc(N, sizeof *gets);
    kvloft_op *op;
    OK(kvloft_store_batch_put(store, &put, 1, sizeof put, 0, &op));
    kvloft_op_state state = finish(op);
    CHECK(state.status == KVLOFT_OK && state.bytes_moved == MIB && state.bytes_total == MIB);
    CHECK(put.outcome == KVLOFT_ITEM_DONE);

    // 20 GB of copying, so it is still running when it is cancelled.
    kvloft_region region = {.struct_size = sizeof region, .data = target, .size = MIB};
    kvloft_segment segment = {.size = MIB};
    OK(kvloft_store_register(store, &region, &segment.region));
    for (int i = 0; i < N; i++) gets[i] = (kvloft_item){.name = "op", .segments = &segment, .n_segments = 1};
    OK(kvloft_store_batch_get(store, gets, N, sizeof *gets, 60000, &op));
    FAILS(kvloft_store_unregister(store, segment.region), BUSY, "in use");
    FAILS(kvloft_op_free(op), BUSY, "not retired");
    OK(kvloft_op_wait(op, 0, &state));
    CHECK(!state.done && !state.retired);
    OK(kvloft_op_cancel(op));
    CHECK(finish(op).status == KVLOFT_ERROR_CANCELLED && gets[N - 1].outcome == KVLOFT_ITEM_FAILED);

    FAILS(kvloft_store_batch_get(store, gets, N, sizeof *gets, 5, NULL), TIMEOUT, "5ms");
    CHECK(gets[N - 1].outcome == KVLOFT_ITEM_FAILED && get_seeded(store, "op", MIB, 6) == KVLOFT_ITEM_DONE);
    OK(kvloft_store_unregister(store, segment.region));
    free(put.data);
    free(gets);
    free(target);
}

static void a_store_keeps_its_size_and_is_private(const char *directory) {
    char path[4096];
    struct stat about;
    kvloft_store *store = connect_to(directory, "café kv?size=8 mb");
    put_seeded(store, "kept", 10, 1);
    OK(kvloft_store_close(store, 0));

    snprintf(path, sizeof path, "%s/café kv?size=9M", directory);
    FAILS(kvloft_store_connect(path, NULL, &store), MISMATCH, "remove the directory");
    store = connect_to(directory, "café kv");
    CHECK(get_seeded(store, "kept", 10, 1) == KVLOFT_ITEM_DONE && stats_of(store).budget_bytes == 8 * MIB);
    OK(kvloft_store_close(store, 0));

    const char *files[] = {"", "kvloft.format", "kvloft.table", "kvloft.arena"};
    for (size_t i = 0; i < COUNT(files); i++) {
        snprintf(path, sizeof path, "%s/café kv/%s", directory, files[i]);
        CHECK(stat(path, &about) == 0 && (about.st_mode & 077) == 0);
    }
}

static void a_child_cannot_use_its_parent_s_handle(kvloft_store *store) {
    pid_t child = fork();
    if (child == 0) {
        FAILS(kvloft_store_batch_exists(store, NULL, 0, 0, 0, NULL), STALE, "fork");
        _exit(0);
    }
    expect_success(child);
    CHECK(put_seeded(store, "after fork", 1, 1) == KVLOFT_ITEM_DONE);
}

int main(int argc, char **argv) {
    void (*tests[])(kvloft_store *) = {
        the_largest_object_fits_and_a_larger_evicts_nothing,
        a_borrow_outlasts_eviction_and_purge,
        operations_report_and_hold_their_regions,
        a_child_cannot_use_its_parent_s_handle,
    };
    for (int arg = 1; arg < argc; arg++) {
        kvloft_store *store = connect_to(argv[arg], "kv?size=16MiB");
        CHECK(stats_of(store).medium == (arg == 1 ? KVLOFT_TIER_MEMORY : KVLOFT_TIER_DISK));
        for (size_t i = 0; i < COUNT(tests); i++) {
            tests[i](store);
            purge_prefix(store, "");
            kvloft_stats stats = stats_of(store);
            CHECK(stats.objects == 0 && stats.free_bytes == stats.capacity_bytes);
        }
        OK(kvloft_store_close(store, 0));
        a_store_keeps_its_size_and_is_private(argv[arg]);
    }
    return 0;
}
