// NULL, zero, overflowing and out-of-range arguments: a named error, and nothing lost.
#include "harness.h"

#include <math.h>

static kvloft_status put(kvloft_store *store, kvloft_item item) {
    // The good item comes first, and must not be stored either.
    kvloft_item items[] = {item_of("good", "1", 1), item};
    items[0].outcome = KVLOFT_ITEM_DONE;
    kvloft_status status = kvloft_store_batch_put(store, items, 2, sizeof item, 0, NULL);
    CHECK(items[0].outcome == KVLOFT_ITEM_FAILED);
    return status;
}

static void bad_connections(const char *directory) {
    kvloft_store *store = (kvloft_store *)1;
    kvloft_store_options options = {0};
    char url[4096];
    FAILS(kvloft_store_connect(NULL, NULL, &store), INVALID, "url is NULL");
    CHECK(!store);
    FAILS(kvloft_store_connect(directory, NULL, NULL), INVALID, "out_store is NULL");
    FAILS(kvloft_store_connect(directory, &options, &store), INVALID, "struct_size");
    options = (kvloft_store_options){.struct_size = sizeof options, .copy_threads = 100000};
    FAILS(kvloft_store_connect(directory, &options, &store), LIMIT, "copy_threads");
    FAILS(kvloft_store_connect("/dev/null/kv", NULL, &store), IO, "/dev/null/kv");
    snprintf(url, sizeof url, "%s/new?size=0", directory);
    FAILS(kvloft_store_connect(url, NULL, &store), LIMIT, "size");
    snprintf(url, sizeof url, "%s/new?size=7T", directory);
    FAILS(kvloft_store_connect(url, NULL, &store), NO_SPACE, "free");
}

static void bad_items(kvloft_store *store) {
    char long_name[257] = {0};
    memset(long_name, 'n', 256);
    kvloft_segment huge[] = {{.data = long_name, .size = 1ull << 62},
                             {.data = long_name, .size = 1ull << 62}};
    FAILS(put(store, item_of(NULL, "1", 1)), INVALID, "item 1: name is NULL");
    FAILS(put(store, item_of("", "1", 1)), INVALID, "empty");
    FAILS(put(store, item_of(long_name, "1", 1)), LIMIT, "255");
    FAILS(put(store, item_of("n", NULL, 1)), INVALID, "data is NULL");
    FAILS(put(store, item_of("n", "1", 0)), INVALID, "no bytes");
    FAILS(put(store, item_of("n", "1", SIZE_MAX)), INVALID, "overflows");
    FAILS(put(store, (kvloft_item){.name = "n", .n_segments = 1}), INVALID, "segments is NULL");
    FAILS(put(store, (kvloft_item){.name = "n", .segments = huge, .n_segments = 2}), INVALID, "overflows");
    FAILS(put(store, (kvloft_item){.name = "n", .segments = huge, .n_segments = SIZE_MAX}), LIMIT,
          "n_segments");
    FAILS(put(store, (kvloft_item){.name = "n", .data = "1", .size = 1, .priority = 128}), INVALID,
          "priority");
    FAILS(put(store, (kvloft_item){.name = "n", .data = "1", .size = 1, .metadata_size = 33}), LIMIT,
          "metadata");
    FAILS(put(store, (kvloft_item){.name = "n", .data = "1", .size = 1, .parent = "n"}), INVALID, "parent");
    FAILS(put(store, (kvloft_item){.name = "n", .data = "1", .size = 1, .group = ""}), INVALID, "group");

    kvloft_item item = item_of("n", "1", 1);
    kvloft_op *op = (kvloft_op *)1;
    FAILS(kvloft_store_batch_get(NULL, &item, 1, sizeof item, 0, &op), INVALID, "store is NULL");
    CHECK(!op);
    FAILS(kvloft_store_batch_get(store, NULL, 1, sizeof item, 0, NULL), INVALID, "items is NULL");
    FAILS(kvloft_store_batch_exists(store, &item, 1, 0, 0, NULL), INVALID, "stride");
    FAILS(kvloft_store_batch_exists(store, &item, 1, SIZE_MAX, 0, NULL), INVALID, "stride");
    FAILS(kvloft_store_batch_exists(store, &item, SIZE_MAX, sizeof item, 0, NULL), LIMIT, "n_items");

    kvloft_reservation *room;
    item = item_of("n", NULL, UINT64_MAX);
    OK(kvloft_store_reserve(store, &item, sizeof item, 0, &room));
    CHECK(!room && item.outcome == KVLOFT_ITEM_NO_ROOM);
    item.size = 0;
    FAILS(kvloft_store_reserve(store, &item, sizeof item, 0, &room), INVALID, "no bytes");
    FAILS(kvloft_store_borrow(store, &item, sizeof item, 0, NULL), INVALID, "out_borrow is NULL");
    FAILS(kvloft_reservation_commit(NULL, 0, NULL), INVALID, "reservation is NULL");
}

static void bad_regions_and_purges(kvloft_store *store) {
    uint64_t id;
    kvloft_region region = {.struct_size = sizeof region, .size = 1};
    FAILS(kvloft_store_register(store, &region, &id), INVALID, "NULL");
    region = (kvloft_region){.struct_size = sizeof region, .data = &id};
    FAILS(kvloft_store_register(store, &region, &id), INVALID, "size is 0");
    region.size = UINT64_MAX;
    FAILS(kvloft_store_register(store, &region, &id), INVALID, "overflows");
    FAILS(kvloft_store_unregister(store, 0), STALE, "region 0");

    kvloft_purge_request purge = {.struct_size = sizeof purge};
    FAILS(kvloft_store_purge(store, &purge, NULL), INVALID, "no prefix, salt or identity");
    FAILS(kvloft_store_purge(store, NULL, NULL), INVALID, "request is NULL");
    purge = (kvloft_purge_request){.struct_size = sizeof purge, .prefix = "", .salt_size = 4};
    FAILS(kvloft_store_purge(store, &purge, NULL), INVALID, "salt is NULL");
}

static void bad_cache_calls(kvloft_store *store) {
    kvloft_field fields[] = {{"weights", "w", 1}, {"weights", "v", 1}};
    kvloft_cache_options options = {
        .struct_size = sizeof options, .store = store, .block_tokens = UINT32_MAX};
    kvloft_cache *cache;
    FAILS(kvloft_cache_open(fields, 1, &options, &cache), LIMIT, "block_tokens");
    options.block_tokens = 2;
    FAILS(kvloft_cache_open(NULL, 0, &options, &cache), INVALID, "identity is empty");
    FAILS(kvloft_cache_open(fields, 2, &options, &cache), INVALID, "twice");
    OK(kvloft_cache_open(fields, 1, &options, &cache));

    uint32_t tokens[3] = {0};
    kvloft_sequence *sequence;
    kvloft_adapter adapter = {.scale = NAN};
    kvloft_media media = {.position = UINT64_MAX, .n_tokens = 2};
    kvloft_scope scope = {.struct_size = sizeof scope, .adapters = &adapter, .n_adapters = 1};
    FAILS(kvloft_sequence_new(cache, tokens, 3, &scope, &sequence), INVALID, "scale is NaN");
    scope = (kvloft_scope){.struct_size = sizeof scope, .media = &media, .n_media = 1};
    FAILS(kvloft_sequence_new(cache, tokens, 3, &scope, &sequence), INVALID, "does not lie within");
    FAILS(kvloft_sequence_new(cache, NULL, 3, NULL, &sequence), INVALID, "tokens is NULL");
    FAILS(kvloft_sequence_new(cache, tokens, SIZE_MAX, NULL, &sequence), INVALID, "overflows");
    FAILS(kvloft_sequence_new(cache, tokens, 1ull << 32, NULL, &sequence), LIMIT, "tokens");
    OK(kvloft_sequence_new(cache, tokens, 3, NULL, &sequence));

    const kvloft_publish_request good = {
        .struct_size = sizeof good, .sequence = sequence, .data = "1", .size = 1};
    kvloft_publish_request bad[] = {good, good, good, good, good, good, good};
    const char *causes[] = {"block is 1",   "space is 1", "shard is 1",      "no encoder space",
                            "data is NULL", "no bytes",   "sequence is NULL"};
    bad[0].block = bad[1].space = bad[2].shard = 1;
    bad[3].media = &(kvloft_digest){{0}};
    bad[4].data = NULL;
    bad[5].size = 0;
    bad[6].sequence = NULL;
    kvloft_publish_result published = {.struct_size = sizeof published};
    for (size_t i = 0; i < COUNT(bad); i++)
        FAILS(kvloft_cache_publish(cache, &bad[i], &published, NULL), INVALID, causes[i]);
    FAILS(kvloft_cache_publish(cache, &good, NULL, NULL), INVALID, "out_result is NULL");

    kvloft_evict_request evict = {.struct_size = sizeof evict};
    kvloft_evict_result evicted = {.struct_size = sizeof evicted};
    FAILS(kvloft_cache_evict(cache, &evict, &evicted), INVALID, "key");
    FAILS(kvloft_lease_reject(cache, UINT64_MAX, 0), STALE, "lease");
    OK(kvloft_sequence_free(sequence));
    OK(kvloft_cache_close(cache));
}

static void count_line(void *user, uint32_t level, const char *message) {
    *(int *)user += level == KVLOFT_LOG_WARNING && strstr(message, "damaged object \"kept\"");
}

static void damage_reaches_the_log(kvloft_store *store, const char *directory) {
    char path[4096];
    int lines = 0;
    FAILS(kvloft_set_log(count_line, &lines, 9), INVALID, "max_level");
    OK(kvloft_set_log(count_line, &lines, KVLOFT_LOG_WARNING));
    snprintf(path, sizeof path, "%s/kv/kvloft.arena", directory);
    FILE *arena = fopen(path, "r+");
    CHECK(arena && fputs("damage", arena) >= 0 && fclose(arena) == 0);
    CHECK(get_seeded(store, "kept", 100, 1) == KVLOFT_ITEM_DAMAGED && lines == 1);
    OK(kvloft_set_log(NULL, NULL, 0));
}

int main(int argc, char **argv) {
    CHECK(argc == 3 && kvloft_version()[0] == '0' && strcmp(kvloft_last_error(), "") == 0);
    kvloft_store *store = connect_to(argv[1], "kv?size=1MiB");
    put_seeded(store, "kept", 100, 1);
    bad_connections(argv[1]);
    bad_items(store);
    bad_regions_and_purges(store);
    bad_cache_calls(store);
    CHECK(get_seeded(store, "kept", 100, 1) == KVLOFT_ITEM_DONE && stats_of(store).objects == 1);
    damage_reaches_the_log(store, argv[1]);
    OK(kvloft_store_close(store, 0));

    OK(kvloft_store_close(NULL, 0) | kvloft_cache_close(NULL) | kvloft_sequence_free(NULL) |
       kvloft_op_free(NULL));
    OK(kvloft_borrow_release(NULL) | kvloft_reservation_abort(NULL));
    return 0;
}
