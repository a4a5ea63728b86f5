// The prefix cache over a store: matching, leases, isolation, shards and checkpoints.
// tests/remote runs it on the servers too.
#include "harness.h"

enum { BLOCK = 4, TOKENS = 4 * BLOCK, BYTES = 5000 };
static const uint32_t tokens[TOKENS + 1] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17};

static kvloft_cache *open_cache(kvloft_store *store, const char *weights, uint32_t kind, uint32_t shards) {
    kvloft_field identity[] = {{"weights", weights, strlen(weights)}, {"kv", "f16", 3}};
    kvloft_space space = {.kind = kind};
    kvloft_cache_options options = {.struct_size = sizeof options,
                                    .block_tokens = BLOCK,
                                    .store = store,
                                    .spaces = &space,
                                    .n_spaces = 1,
                                    .space_stride = sizeof space,
                                    .shards = shards};
    kvloft_cache *cache;
    OK(kvloft_cache_open(identity, 2, &options, &cache));
    return cache;
}

static kvloft_sequence *sequence_of(kvloft_cache *cache, size_t n_tokens, kvloft_scope scope) {
    kvloft_sequence *sequence;
    scope.struct_size = sizeof scope;
    OK(kvloft_sequence_new(cache, tokens, n_tokens, &scope, &sequence));
    return sequence;
}

static uint32_t publish(kvloft_cache *cache, kvloft_sequence *sequence, size_t block, uint32_t shard) {
    char bytes[BYTES];
    fill(bytes, BYTES, block * 10 + shard);
    kvloft_publish_request request = {.struct_size = sizeof request,
                                      .sequence = sequence,
                                      .block = block,
                                      .shard = shard,
                                      .data = bytes,
                                      .size = BYTES};
    kvloft_publish_result result = {.struct_size = sizeof result};
    OK(kvloft_cache_publish(cache, &request, &result, NULL));
    return result.outcome;
}

static kvloft_match_result match(kvloft_cache *cache, kvloft_sequence *sequence) {
    kvloft_match_request request = {.struct_size = sizeof request, .sequence = sequence};
    kvloft_match_result result = {.struct_size = sizeof result};
    OK(kvloft_cache_match(cache, &request, &result, NULL));
    CHECK(result.lease == 0);
    return result;
}

static size_t blocks_matched(kvloft_cache *cache, size_t n_tokens, kvloft_scope scope) {
    kvloft_sequence *sequence = sequence_of(cache, n_tokens, scope);
    size_t blocks = match(cache, sequence).n_tokens / BLOCK;
    OK(kvloft_sequence_free(sequence));
    return blocks;
}

static void publish_all(kvloft_cache *cache, kvloft_scope scope) {
    kvloft_sequence *sequence = sequence_of(cache, TOKENS, scope);
    for (size_t block = 0; block < 4; block++)
        CHECK(publish(cache, sequence, block, 0) != KVLOFT_PUBLISH_REFUSED);
    OK(kvloft_sequence_free(sequence));
}

static kvloft_match_result acquire(kvloft_cache *cache, kvloft_sequence *sequence, uint32_t shard) {
    kvloft_match_request request = {.struct_size = sizeof request, .sequence = sequence, .shard = shard};
    kvloft_match_result result = {.struct_size = sizeof result};
    kvloft_op *op;
    OK(kvloft_cache_acquire(cache, &request, &result, &op));
    OK(finish(op).status);
    return result;
}

static bool part_holds(kvloft_cache *cache, kvloft_lease lease, size_t part, uint64_t seed) {
    kvloft_borrow *borrow;
    const void *data;
    size_t size;
    OK(kvloft_lease_borrow(cache, lease, part, 0, &borrow));
    OK(kvloft_borrow_bytes(borrow, &data, &size));
    bool is_right = size == BYTES && holds(data, size, seed);
    OK(kvloft_borrow_release(borrow));
    return is_right;
}

static kvloft_evict_result evict(kvloft_cache *cache, kvloft_sequence *sequence, size_t block) {
    kvloft_key key;
    OK(kvloft_sequence_key(sequence, block, &key));
    kvloft_evict_request request = {.struct_size = sizeof request, .key = &key};
    kvloft_evict_result result = {.struct_size = sizeof result};
    OK(kvloft_cache_evict(cache, &request, &result));
    return result;
}

static const kvloft_scope plain;

static void a_chain_matches_to_its_first_gap(kvloft_cache *cache, kvloft_sequence *sequence) {
    CHECK(match(cache, sequence).stop == KVLOFT_STOP_MISSING && acquire(cache, sequence, 0).lease == 0);
    CHECK(publish(cache, sequence, 0, 0) == KVLOFT_PUBLISH_STORED);
    CHECK(publish(cache, sequence, 0, 0) == KVLOFT_PUBLISH_DUPLICATE);
    publish(cache, sequence, 2, 0);
    publish(cache, sequence, 3, 0);
    CHECK(match(cache, sequence).n_tokens == BLOCK);

    void *data;
    size_t size;
    kvloft_publish_result result = {.struct_size = sizeof result};
    const kvloft_publish_request request = {
        .struct_size = sizeof request, .sequence = sequence, .block = 1, .reserve_size = BYTES};
    OK(kvloft_cache_publish(cache, &request, &result, NULL));
    CHECK(result.outcome == KVLOFT_PUBLISH_RESERVED);
    OK(kvloft_reservation_bytes(result.reservation, &data, &size));
    fill(data, size, 10);
    OK(kvloft_reservation_commit(result.reservation, 0, NULL));
    CHECK(match(cache, sequence).n_tokens == TOKENS && match(cache, sequence).stop == KVLOFT_STOP_COMPLETE);
    CHECK(blocks_matched(cache, TOKENS, plain) == 3 && blocks_matched(cache, 0, plain) == 0);
}

static void a_lease_lends_and_rejects(kvloft_cache *cache, kvloft_sequence *sequence) {
    kvloft_match_result found = acquire(cache, sequence, 0);
    kvloft_borrow *borrow;
    CHECK(found.n_parts == 4);
    for (size_t part = 0; part < 4; part++) CHECK(part_holds(cache, found.lease, part, part * 10));
    FAILS(kvloft_lease_borrow(cache, found.lease, 4, 0, &borrow), INVALID, "part is 4");
    OK(kvloft_lease_reject(cache, found.lease, 2));
    CHECK(match(cache, sequence).n_tokens == 2 * BLOCK &&
          publish(cache, sequence, 2, 0) == KVLOFT_PUBLISH_STORED);
    OK(kvloft_lease_release(cache, found.lease));

    kvloft_evict_result gone = evict(cache, sequence, 3);
    CHECK(gone.outcome == KVLOFT_EVICT_DONE && gone.objects == 1 && gone.bytes == BYTES);
    CHECK(evict(cache, sequence, 3).outcome == KVLOFT_EVICT_MISSING);
}

static void a_lease_pins(kvloft_cache *cache, kvloft_sequence *sequence) {
    const kvloft_lease first = acquire(cache, sequence, 0).lease, second = acquire(cache, sequence, 0).lease;
    OK(kvloft_lease_release(cache, first));
    FAILS(kvloft_lease_release(cache, first), STALE, "released already");
    CHECK(evict(cache, sequence, 2).outcome == KVLOFT_EVICT_PINNED);
    OK(kvloft_lease_release(cache, second));
    CHECK(evict(cache, sequence, 2).outcome == KVLOFT_EVICT_DONE);
}

static void state_stays_in_its_scope(kvloft_store *store) {
    kvloft_cache *cache = open_cache(store, "one", KVLOFT_SPACE_PAGED, 0);
    kvloft_cache *other = open_cache(store, "two", KVLOFT_SPACE_PAGED, 0);
    kvloft_adapter adapter = {.scale = 1};
    OK(kvloft_digest_bytes("lora", 4, &adapter.digest));
    kvloft_media image = {adapter.digest, 2 * BLOCK + 1, BLOCK};
    const kvloft_scope salted = {.salt = "alice", .salt_size = 5},
                       adapted = {.adapters = &adapter, .n_adapters = 1};
    publish_all(cache, plain);
    CHECK(blocks_matched(other, TOKENS + 1, plain) == 0 && blocks_matched(cache, TOKENS + 1, salted) == 0);
    CHECK(blocks_matched(cache, TOKENS + 1, adapted) == 0);
    CHECK(blocks_matched(cache, TOKENS + 1, (kvloft_scope){.media = &image, .n_media = 1}) == 2);
    publish_all(cache, adapted);
    adapter.scale = 0.5;
    CHECK(blocks_matched(cache, TOKENS + 1, adapted) == 0);

    uint8_t identity[16];
    uint64_t count;
    publish_all(cache, salted);
    publish_all(other, salted);
    publish_all(other, plain);
    kvloft_purge_request request = {.struct_size = sizeof request, .salt = "alice", .salt_size = 5};
    OK(kvloft_store_purge(store, &request, &count));
    CHECK(count == 8 && blocks_matched(other, TOKENS + 1, salted) == 0 &&
          blocks_matched(other, TOKENS + 1, plain) == 4);
    OK(kvloft_cache_identity(cache, identity));
    request = (kvloft_purge_request){.struct_size = sizeof request, .identity = identity};
    OK(kvloft_store_purge(store, &request, &count));
    CHECK(count == 8 && blocks_matched(cache, TOKENS + 1, plain) == 0 &&
          blocks_matched(other, TOKENS + 1, plain) == 4);

    kvloft_sequence *foreign = sequence_of(other, TOKENS, plain);
    kvloft_match_request crossed = {.struct_size = sizeof crossed, .sequence = foreign};
    kvloft_match_result result = {.struct_size = sizeof result};
    FAILS(kvloft_cache_match(cache, &crossed, &result, NULL), INVALID, "another identity");
    OK(kvloft_sequence_free(foreign));
    OK(kvloft_cache_close(cache));
    OK(kvloft_cache_close(other));
}

static void a_block_needs_every_shard(kvloft_cache *cache, kvloft_sequence *sequence) {
    publish(cache, sequence, 0, 0);
    publish(cache, sequence, 0, 1);
    publish(cache, sequence, 1, 1);
    kvloft_match_result found = acquire(cache, sequence, 1);
    CHECK(found.n_tokens == BLOCK && found.n_parts == 1 && part_holds(cache, found.lease, 0, 1));
    CHECK(evict(cache, sequence, 0).outcome == KVLOFT_EVICT_PINNED);
    OK(kvloft_lease_release(cache, found.lease));
    CHECK(evict(cache, sequence, 0).objects == 2);
}

static void the_last_checkpoint_is_the_match(kvloft_cache *cache, kvloft_sequence *sequence) {
    publish(cache, sequence, 0, 0);
    publish(cache, sequence, 2, 0);
    kvloft_match_result found = acquire(cache, sequence, 0);
    CHECK(found.n_tokens == 3 * BLOCK && found.n_parts == 1 && part_holds(cache, found.lease, 0, 20));
    CHECK(blocks_matched(cache, 3 * BLOCK, plain) == 1);
}

static void with_cache(kvloft_cache *cache, void (*test)(kvloft_cache *, kvloft_sequence *)) {
    kvloft_sequence *sequence = sequence_of(cache, TOKENS + 1, plain);
    test(cache, sequence);
    OK(kvloft_sequence_free(sequence));
    OK(kvloft_cache_close(cache));
}

int main(int argc, char **argv) {
    for (int arg = 1; arg < argc; arg++) {
        kvloft_store *store = connect_to_argument(argv[arg]);
        purge_prefix(store, "");
        with_cache(open_cache(store, "w", KVLOFT_SPACE_PAGED, 0), a_chain_matches_to_its_first_gap);
        OK(kvloft_store_flush(store, 0));
        with_cache(open_cache(store, "w", KVLOFT_SPACE_PAGED, 0), a_lease_lends_and_rejects);
        // A server has no pins or groups, and a write behind holds a pin of its own.
        if (stats_of(store).n_tiers == 1 && stats_of(store).budget_bytes > 0) {
            with_cache(open_cache(store, "w", KVLOFT_SPACE_PAGED, 0), a_lease_pins);
            with_cache(open_cache(store, "w", KVLOFT_SPACE_PAGED, 2), a_block_needs_every_shard);
        }
        with_cache(open_cache(store, "w", KVLOFT_SPACE_RECURRENT, 0), the_last_checkpoint_is_the_match);
        state_stays_in_its_scope(store);
        OK(kvloft_store_flush(store, 0));
        CHECK(stats_of(store).pinned_bytes == 0);
        OK(kvloft_store_close(store, 0));
    }
    return 0;
}
