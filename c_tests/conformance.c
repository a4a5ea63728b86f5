// What every back end, and every stack of them, must do. tests/remote runs it on the servers.
#include "harness.h"

static void objects_of_any_size_come_back(kvloft_store *store) {
    const size_t sizes[] = {1, 63, 4095, 4097, 32 * KIB + 1, 256 * KIB - 1, 256 * KIB, MIB, 5 * MIB + 5};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        char name[32];
        snprintf(name, sizeof name, "size/%zu", sizes[i]);
        kvloft_item item = item_of(name, NULL, 0);
        kvloft_borrow *borrow;
        const void *data;
        size_t size;
        CHECK(get_seeded(store, name, sizes[i], i) == KVLOFT_ITEM_MISSING);
        CHECK(put_seeded(store, name, sizes[i], i) == KVLOFT_ITEM_DONE);
        for (size_t other = 0; other < COUNT(sizes); other += 2) {
            CHECK(put_seeded(store, name, sizes[other], 99) == KVLOFT_ITEM_DONE);
            CHECK(get_seeded(store, name, sizes[other], i) ==
                  (other == i ? KVLOFT_ITEM_DONE : KVLOFT_ITEM_WRONG_SIZE));
        }
        OK(kvloft_store_borrow(store, &item, sizeof item, 0, &borrow));
        OK(kvloft_borrow_bytes(borrow, &data, &size));
        CHECK(item.object_size == sizes[i] && size == sizes[i] && holds(data, size, i));
        OK(kvloft_borrow_release(borrow));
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
    CHECK(gets[2].outcome == KVLOFT_ITEM_WRONG_SIZE && gets[2].object_size == 100 &&
          strcmp(small, "intact") == 0);
    CHECK(gets[3].outcome == KVLOFT_ITEM_DONE && holds(second, 100, 1));

    OK(kvloft_store_batch_exists(store, gets, 4, sizeof gets[0], 0, NULL));
    CHECK(gets[2].outcome == KVLOFT_ITEM_DONE && gets[2].object_size == 100 &&
          gets[1].outcome == KVLOFT_ITEM_MISSING);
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

    kvloft_segment from[] = {
        {.data = source, .size = 5}, {.size = 0}, {.data = source + 5, .size = size - 5}};
    kvloft_item item = {.name = "pieces", .segments = from, .n_segments = 3};
    OK(kvloft_store_batch_put(store, &item, 1, sizeof item, 0, NULL));
    kvloft_segment to[] = {{.region = id, .offset = size + 1 - cut, .size = cut},
                           {.region = id, .size = size - cut}};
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
    CHECK(!exists(store, "r") && stats_of(store).free_bytes == stats_of(store).capacity_bytes);

    kvloft_reservation *loser = reserve(store, "r", MIB, 1), *winner = reserve(store, "r", MIB + 1, 2);
    CHECK(!exists(store, "r"));
    OK(kvloft_reservation_commit(winner, 0, &outcome));
    CHECK(outcome == KVLOFT_ITEM_DONE && !reserve(store, "r", MIB, 3));
    OK(kvloft_reservation_commit(loser, 0, NULL));
    CHECK(get_seeded(store, "r", MIB + 1, 2) == KVLOFT_ITEM_DONE);

    kvloft_reservation *purged = reserve(store, "tenant/r", 10, 4);
    CHECK(purge_prefix(store, "tenant/") == 0);
    OK(kvloft_reservation_commit(purged, 0, &outcome));
    CHECK(outcome == KVLOFT_ITEM_MISSING && !exists(store, "tenant/r"));
}

static void thousands_of_names_go_in_one_call(kvloft_store *store) {
    enum { N = 4096, SIZE = 100 };
    static char names[N][16], source[N][SIZE], target[N][SIZE];
    static kvloft_item puts[N], gets[N];
    fill(source, sizeof source, 1);
    memset(target, 0, sizeof target);
    for (int i = 0; i < N; i++) {
        snprintf(names[i], sizeof names[i], "many/%d", i);
        puts[i] = item_of(names[i], source[i], SIZE);
        gets[i] = item_of(names[i], target[i], SIZE);
    }
    OK(kvloft_store_batch_put(store, puts, N, sizeof *puts, 60000, NULL));
    OK(kvloft_store_batch_get(store, gets, N, sizeof *gets, 60000, NULL));
    CHECK(memcmp(source, target, sizeof source) == 0);
    OK(kvloft_store_batch_exists(store, gets, N, sizeof *gets, 60000, NULL));
    for (int i = 0; i < N; i++) CHECK(puts[i].outcome == KVLOFT_ITEM_DONE && gets[i].object_size == SIZE);
    CHECK(purge_prefix(store, "many/") == N);
}

// This is the path on which Mooncake works in place.
static void submitted_batches_use_regions(kvloft_store *store) {
    char *memory = filled(4 * MIB, 1);
    kvloft_region region = {.struct_size = sizeof region, .data = memory, .size = 4 * MIB};
    kvloft_op *op;
    uint64_t id;
    OK(kvloft_store_register(store, &region, &id));
    kvloft_segment pieces[4];
    kvloft_item items[4];
    for (int i = 0; i < 4; i++) {
        pieces[i] = (kvloft_segment){.region = id, .offset = i * MIB, .size = MIB};
        items[i] =
            (kvloft_item){.name = i == 3 ? "absent" : "twice", .segments = &pieces[i], .n_segments = 1};
    }
    OK(kvloft_store_batch_put(store, items, 2, sizeof *items, 0, &op));
    OK(finish(op).status);
    OK(kvloft_store_batch_get(store, items + 1, 3, sizeof *items, 0, &op));
    OK(finish(op).status);
    CHECK(holds(memory + MIB, MIB, 1) && holds(memory + 2 * MIB, MIB, 1) &&
          items[3].outcome == KVLOFT_ITEM_MISSING);
    OK(kvloft_store_unregister(store, id));
    free(memory);
}

static void a_prefix_is_only_text(kvloft_store *store) {
    const char *prefixes[] = {"*", "?", "[a-z]", ".",    ".*",   "\\",  "(",  "a|",
                              "^", "$", "é",     "\xff", "\r\n", "a b", "{1}"};
    char name[32];
    put_seeded(store, "z", 1, 1);
    put_seeded(store, "z*?[a-z].\\(a|^$", 300 * KIB, 1);
    for (size_t i = 0; i < COUNT(prefixes); i++) {
        snprintf(name, sizeof name, "%sname", prefixes[i]);
        put_seeded(store, name, i % 2 ? 10 : 300 * KIB, i);
        CHECK(purge_prefix(store, prefixes[i]) == 1 && !exists(store, name));
    }
    CHECK(purge_prefix(store, "z") == 2);
}

static void queued_writes_do_not_undo_a_purge(kvloft_store *store) {
    enum { N = 50 };
    char names[N][16], *bytes = filled(100 * KIB, 1);
    kvloft_item items[N];
    kvloft_op *ops[N];
    for (int i = 0; i < N; i++) {
        snprintf(names[i], sizeof names[i], "queued/%d", i);
        items[i] = item_of(names[i], bytes, 100 * KIB);
        OK(kvloft_store_batch_put(store, &items[i], 1, sizeof *items, 0, &ops[i]));
    }
    CHECK(purge_prefix(store, "queued/") == N);
    OK(kvloft_store_flush(store, 0));
    for (int i = 0; i < N; i++) CHECK(finish(ops[i]).status == KVLOFT_OK && !exists(store, names[i]));
    free(bytes);
}

int main(int argc, char **argv) {
    void (*tests[])(kvloft_store *) = {
        objects_of_any_size_come_back,
        each_item_has_its_own_outcome,
        a_later_version_s_items_work,
        segments_scatter_and_gather,
        a_reservation_is_unseen_until_committed,
        thousands_of_names_go_in_one_call,
        submitted_batches_use_regions,
        a_prefix_is_only_text,
        queued_writes_do_not_undo_a_purge,
    };
    for (int arg = 1; arg < argc; arg++) {
        char url[4096];
        snprintf(url, sizeof url, "%s%s", argv[arg],
                 strpbrk(argv[arg], "?:") ? "" : "?size=64M&objects=5000");
        kvloft_store *store = connect_to_argument(url);
        for (size_t i = 0; i < COUNT(tests); i++) {
            purge_prefix(store, "");
            tests[i](store);
        }
        OK(kvloft_store_close(store, 0));
    }
    return 0;
}
