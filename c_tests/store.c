// Batches, regions, reservations, borrows and operations, in memory and on disk.
#include "harness.h"

#include <sys/stat.h>

static void objects_of_any_size_come_back(kvloft_store *store) {
    const size_t capacity = stats_of(store).capacity_bytes;
    const size_t sizes[] = {1, 63, 4095, 4096, 4097, 32 * KIB + 1, 128 * KIB + 7, 3 * MIB + 5, capacity};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        char name[32];
        snprintf(name, sizeof name, "size/%zu", sizes[i]);
        CHECK(put_seeded(store, name, sizes[i], i) == KVLOFT_ITEM_DONE);
        CHECK(put_seeded(store, "too large", capacity + 1, 0) == KVLOFT_ITEM_NO_ROOM);
        CHECK(get_seeded(store, name, sizes[i], i) == KVLOFT_ITEM_DONE);
    }
}

static void each_item_has_its_own_outcome(kvloft_store *store) {
    char first[100], second[100], small[7] = "intact", absent[7] = "intact";
    kvloft_item puts[] = {item_of("a", filled(100, 1), 100), item_of("a", filled(100, 2), 100)};
    memcpy(puts[0].metadata, "meta", puts[0].metadata_size = 4);
    OK(kvloft_store_batch_put(store, puts, 2, sizeof puts[0], 0, NULL));
    CHECK(puts[0].outcome == KVLOFT_ITEM_DONE && puts[1].outcome == KVLOFT_ITEM_DONE);

    kvloft_item gets[] = {item_of("a", first, 100), item_of("b", absent, 7), item_of("a", small, 7),
                          item_of("a", second, 100)};
    OK(kvloft_store_batch_get(store, gets, 4, sizeof gets[0], 0, NULL));
    CHECK(gets[0].outcome == KVLOFT_ITEM_DONE && holds(first, 100, 1));
    CHECK(gets[0].metadata_size == 4 && memcmp(gets[0].metadata, "meta", 4) == 0);
    CHECK(gets[1].outcome == KVLOFT_ITEM_MISSING && strcmp(absent, "intact") == 0);
    CHECK(gets[2].outcome == KVLOFT_ITEM_WRONG_SIZE && gets[2].object_size == 100 && strcmp(small, "intact") == 0);
    CHECK(gets[3].outcome == KVLOFT_ITEM_DONE && holds(second, 100, 1));

    OK(kvloft_store_batch_exists(store, gets, 4, sizeof gets[0], 0, NULL));
    CHECK(gets[2].outcome == KVLOFT_ITEM_DONE && gets[2].object_size == 100 && gets[1].outcome == KVLOFT_ITEM_MISSING);
    OK(kvloft_store_batch_put(store, NULL, 0, 0, 0, NULL));
    free(puts[0].data);
    free(puts[1].data);
}

static void a_later_version_s_items_work(kvloft_store *store) {
    struct {
        kvloft_item item;
        uint64_t later_field;
    } items[2] = {{item_of("x", "1", 1), 0}, {item_of("y", "22", 2), 0}};
    OK(kvloft_store_batch_put(store, &items[0].item, 2, sizeof items[0], 0, NULL));
    CHECK(items[1].item.outcome == KVLOFT_ITEM_DONE && items[1].item.object_size == 2 && exists(store, "y"));
    items[1].later_field = 1;
    FAILS(kvloft_store_batch_put(store, &items[0].item, 2, sizeof items[0], 0, NULL), UNSUPPORTED, "item 1");
}

static void segments_scatter_and_gather(kvloft_store *store) {
    const size_t size = 2 * MIB, cut = 700 * KIB + 3;
    char *source = filled(size, 7), *target = calloc(1, size + 1);
    kvloft_region region = {.struct_size = sizeof region, .data = target, .size = size + 1};
    uint64_t id;
    OK(kvloft_store_register(store, &region, &id));

    kvloft_segment from[] = {{.data = source, .size = 5}, {.size = 0}, {.data = source + 5, .size = size - 5}};
    kvloft_item item = {.name = "pieces", .segments = from, .n_segments = 3};
    OK(kvloft_store_batch_put(store, &item, 1, sizeof item, 0, NULL));
    kvloft_segment to[] = {{.region = id, .offset = size + 1 - cut, .size = cut}, {.region = id, .size = size - cut}};
    item = (kvloft_item){.name = "pieces", .segments = to, .n_segments = 2};
    OK(kvloft_store_batch_get(store, &item, 1, sizeof item, 0, NULL));
    CHECK(item.outcome == KVLOFT_ITEM_DONE && target[size - cut] == 0);
    CHECK(memcmp(target + size + 1 - cut, source, cut) == 0 && memcmp(target, source + cut, size - cut) == 0);

    to[0].offset++;
    FAILS(kvloft_store_batch_get(store, &item, 1, sizeof item, 0, NULL), INVALID, "outside a region");
    OK(kvloft_store_unregister(store, id));
    FAILS(kvloft_store_unregister(store, id), STALE, "not registered");
    FAILS(kvloft_store_batch_get(store, &item, 1, sizeof item, 0, NULL), STALE, "not registered");
    free(source);
    free(target);
}

static kvloft_reservation *reserve(kvloft_store *store, const char *name, size_t size, uint64_t seed) {
    kvloft_item item = item_of(name, NULL, size);
    kvloft_reservation *room;
    void *data;
    OK(kvloft_store_reserve(store, &item, sizeof item, 0, &room));
    if (room) {
        OK(kvloft_reservation_bytes(room, &data, &size));
        CHECK(size == item.size);
        fill(data, size, seed);
    }
    return room;
}

static void a_reservation_is_unseen_until_committed(kvloft_store *store) {
    uint32_t outcome;
    OK(kvloft_reservation_abort(reserve(store, "r", MIB, 1)));
    CHECK(stats_of(store).free_bytes == stats_of(store).capacity_bytes);

    kvloft_reservation *loser = reserve(store, "r", MIB, 1), *winner = reserve(store, "r", MIB + 1, 2);
    CHECK(!exists(store, "r"));
    OK(kvloft_reservation_commit(winner, 0, &outcome));
    CHECK(outcome == KVLOFT_ITEM_DONE && !reserve(store, "r", MIB, 3));
    OK(kvloft_reservation_commit(loser, 0, NULL));
    CHECK(get_seeded(store, "r", MIB + 1, 2) == KVLOFT_ITEM_DONE && stats_of(store).objects == 1);

    kvloft_reservation *purged = reserve(store, "tenant/r", 10, 4);
    CHECK(purge_prefix(store, "tenant/") == 0);
    OK(kvloft_reservation_commit(purged, 0, &outcome));
    CHECK(outcome == KVLOFT_ITEM_MISSING && !exists(store, "tenant/r"));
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
        objects_of_any_size_come_back,
        each_item_has_its_own_outcome,
        a_later_version_s_items_work,
        segments_scatter_and_gather,
        a_reservation_is_unseen_until_committed,
        a_borrow_outlasts_eviction_and_purge,
        operations_report_and_hold_their_regions,
        a_child_cannot_use_its_parent_s_handle,
    };
    for (int arg = 1; arg < argc; arg++) {
        kvloft_store *store = connect_to(argv[arg], "kv?size=16MiB");
        CHECK(stats_of(store).in_memory == (arg == 1));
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
