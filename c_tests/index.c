// The index, worker selection, the filter and its replica, from C.
#include "harness.h"

static const uint32_t TOKENS[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12};
static const uint64_t IDS[] = {0, UINT64_MAX, 7};
static const kvloft_worker FIRST = {5, 0}, SECOND = {UINT64_MAX, 3};

typedef struct {
    uint8_t bytes[8192];
    size_t size;
} message;

static void keep(void *user, const uint8_t *bytes, size_t size) {
    message *into = user;
    CHECK(size <= sizeof into->bytes);
    memcpy(into->bytes, bytes, into->size = size);
}

static kvloft_prompt blocks(size_t first, size_t count) {
    return (kvloft_prompt){
        .struct_size = sizeof(kvloft_prompt), .tokens = TOKENS + 4 * first, .n_tokens = 4 * count};
}

static kvloft_index *open_index(const kvloft_filter *filter, const message *dump) {
    kvloft_index_options options = {.struct_size = sizeof options, .block_tokens = 4, .filter = filter};
    if (dump) options.dump = dump->bytes, options.dump_size = dump->size;
    kvloft_index *index;
    OK(kvloft_index_open(&options, &index));
    return index;
}

static void store(kvloft_index *index, kvloft_worker worker, uint32_t tier, size_t first, size_t count) {
    kvloft_prompt prompt = blocks(first, count);
    OK(kvloft_index_insert(index, worker, tier, first ? &IDS[first - 1] : NULL, IDS + first, count, &prompt));
}

// A worker's device, host and disk counts as three digits.
static uint32_t held(kvloft_index *index, kvloft_worker worker) {
    kvloft_prompt prompt = blocks(0, 3);
    kvloft_overlap rows[4];
    size_t count;
    OK(kvloft_index_query(index, &prompt, rows, COUNT(rows), &count));
    for (kvloft_overlap *row = rows; row < rows + count; row++) {
        if (row->worker_id == worker.id && row->rank == worker.rank)
            return 100 * row->device_blocks + 10 * row->host_blocks + row->disk_blocks;
    }
    return 0;
}

static kvloft_index_stats index_stats(kvloft_index *index, const kvloft_worker *worker) {
    kvloft_index_stats stats = {.struct_size = sizeof stats};
    OK(kvloft_index_get_stats(index, worker, &stats));
    return stats;
}

static void hashes_are_dynamos(void) {
    kvloft_prompt prompt = blocks(0, 2);
    kvloft_block_media media[] = {{0, 9}, {0, 7}};
    uint64_t hashes[2], chain[2], media_hash;
    size_t count;
    OK(kvloft_routing_hashes(&prompt, 4, hashes, chain, 2, &count));
    CHECK(count == 2 && hashes[0] == 14643705804678351452u && chain[1] == 4945711292740353085u);
    FAILS(kvloft_routing_hashes(&prompt, 4, hashes, NULL, 1, &count), LIMIT, "2 blocks");
    FAILS(kvloft_routing_hashes(&prompt, 0, hashes, NULL, 2, &count), INVALID, "block_tokens");
    prompt.media = media, prompt.n_media = 2;
    OK(kvloft_routing_hashes(&prompt, 4, NULL, chain, 2, &count));
    CHECK(chain[1] == 16598502307076635354u);
    media[0].block = 1;
    FAILS(kvloft_routing_hashes(&prompt, 4, NULL, chain, 2, &count), INVALID, "block order");
    prompt.hashes = hashes, prompt.n_hashes = 2;
    FAILS(kvloft_routing_hashes(&prompt, 4, NULL, chain, 2, &count), INVALID, "ready hashes");
    OK(kvloft_routing_media_hash("00000000000000ff000000000000000000000000000000000000000000000001",
                                 &media_hash));
    CHECK(media_hash == 255);
}

static void holes_and_tiers_are_exact(void) {
    kvloft_index *index = open_index(NULL, NULL);
    store(index, FIRST, KVLOFT_INDEX_DEVICE, 0, 3);
    store(index, SECOND, KVLOFT_INDEX_DEVICE, 0, 1);
    store(index, SECOND, KVLOFT_INDEX_HOST, 1, 1);
    store(index, SECOND, KVLOFT_INDEX_DISK, 2, 1);
    CHECK(held(index, FIRST) == 333 && held(index, SECOND) == 123);
    OK(kvloft_index_remove(index, FIRST, KVLOFT_INDEX_DEVICE, IDS + 1, 1));
    CHECK(held(index, FIRST) == 111);
    store(index, FIRST, KVLOFT_INDEX_DEVICE, 1, 1);
    CHECK(held(index, FIRST) == 333);

    kvloft_prompt prompt = blocks(0, 3);
    size_t count;
    FAILS(kvloft_index_query(index, &prompt, NULL, 0, &count), LIMIT, "2 workers");
    CHECK(count == 2);
    FAILS(kvloft_index_insert(index, FIRST, 3, NULL, IDS, 3, &prompt), INVALID, "tier");
    FAILS(kvloft_index_insert(index, FIRST, 0, IDS, IDS, 3, &prompt), INVALID, "own parent");
    FAILS(kvloft_index_insert(index, FIRST, 0, NULL, IDS, 2, &prompt), INVALID, "do not fit");
    FAILS(kvloft_index_insert(index, FIRST, 0, NULL, NULL, 3, &prompt), INVALID, "ids is NULL");
    FAILS(kvloft_index_query(NULL, &prompt, NULL, 0, &count), INVALID, "index is NULL");
    kvloft_index_stats stats = index_stats(index, NULL);
    CHECK(stats.workers == 2 && stats.device_blocks == 4 && stats.host_blocks == 1 && stats.disk_blocks == 1);
    CHECK(stats.own_parent_events == 1 && stats.misfit_events == 1);

    OK(kvloft_index_clear(index, SECOND, KVLOFT_INDEX_HOST));
    CHECK(held(index, SECOND) == 111);
    OK(kvloft_index_clear(index, SECOND, KVLOFT_INDEX_ALL_TIERS));
    OK(kvloft_index_remove_worker(index, (kvloft_worker){FIRST.id, KVLOFT_INDEX_ALL_RANKS}));
    OK(kvloft_index_query(index, &prompt, NULL, 0, &count));
    CHECK(count == 0 && index_stats(index, NULL).workers == 1);
    OK(kvloft_index_close(index));
}

static void batches_keep_their_order_through_a_dump(void) {
    // [0, [["BlockStored", [-1], nil, [1, 2, 3, 4], 4], ["BlockStored", [2], 9, [5, 6, 7, 8], 4]]]
    static const uint8_t batch[] =
        "\x92\x00\x92\x95\xab"
        "BlockStored\x91\xff\xc0\x94\x01\x02\x03\x04\x04"
        "\x95\xab"
        "BlockStored\x91\x02\x09\x94\x05\x06\x07\x08\x04";
    const size_t size = sizeof batch - 1;
    kvloft_index *index = open_index(NULL, NULL);
    kvloft_batch_report report = {.struct_size = sizeof report};
    OK(kvloft_index_apply(index, FIRST, KVLOFT_BATCH_NUMBERED, 6, batch, size, &report));
    CHECK(report.outcome == KVLOFT_OUTCOME_GAP && report.next_sequence == 0 && held(index, FIRST) == 0);
    OK(kvloft_index_apply(index, FIRST, KVLOFT_BATCH_RESTART, 6, batch, size, &report));
    CHECK(report.outcome == KVLOFT_OUTCOME_APPLIED && report.applied_events == 1 &&
          report.rejected_events == 1);
    CHECK(strcmp(report.first_rejection, "event 1: the parent 0x9 is unknown") == 0);
    FAILS(kvloft_index_apply(index, FIRST, KVLOFT_BATCH_NUMBERED, 7, batch, size - 1, &report), INVALID,
          "ends early");

    message dump;
    OK(kvloft_index_dump(index, keep, &dump));
    OK(kvloft_index_close(index));
    index = open_index(NULL, &dump);
    CHECK(held(index, FIRST) == 111 && index_stats(index, &FIRST).next_sequence == 7);
    OK(kvloft_index_apply(index, FIRST, KVLOFT_BATCH_NUMBERED, 6, batch, size, &report));
    CHECK(report.outcome == KVLOFT_OUTCOME_REPEATED);
    OK(kvloft_index_close(index));
}

static void overlap_is_weighed_against_load(void) {
    kvloft_index *index = open_index(NULL, NULL);
    store(index, SECOND, KVLOFT_INDEX_DEVICE, 0, 2);
    kvloft_prompt prompt = blocks(0, 3);
    kvloft_candidate candidates[] = {{.worker_id = FIRST.id},
                                     {.worker_id = SECOND.id, .rank = SECOND.rank, .decode_blocks = 1}};
    kvloft_choice choice = {.struct_size = sizeof choice};
    OK(kvloft_index_route(index, &prompt, candidates, 2, sizeof *candidates, NULL, &choice));
    CHECK(choice.candidate == 1 && choice.cost == 2 && choice.overlap.device_blocks == 2);

    kvloft_overlap overlap = choice.overlap;
    kvloft_selection selection = {.struct_size = sizeof selection, .device_credit = KVLOFT_WEIGHT_NONE};
    OK(kvloft_select_worker(&overlap, 1, 12, 4, candidates, 2, sizeof *candidates, &selection, &choice));
    CHECK(choice.candidate == 0 && choice.cost == 3);
    selection.temperature = -2;
    FAILS(kvloft_index_route(index, &prompt, candidates, 2, sizeof *candidates, &selection, &choice), INVALID,
          "temperature");
    FAILS(kvloft_index_route(index, &prompt, NULL, 0, 0, NULL, &choice), INVALID, "no candidate");
    OK(kvloft_index_close(index));
}

static kvloft_filter *open_filter(uint64_t room) {
    kvloft_filter_options options = {.struct_size = sizeof options, .blocks = room};
    kvloft_filter *filter;
    OK(kvloft_filter_open(&options, &filter));
    return filter;
}

static kvloft_status carry(kvloft_filter *filter, uint32_t kind, kvloft_replica *replica) {
    message sent;
    OK(kvloft_filter_publish(filter, kind, keep, &sent));
    return kvloft_replica_apply(replica, 15, sent.bytes, sent.size);
}

static void a_replica_follows_an_index(void) {
    kvloft_filter *filter = open_filter(100);
    kvloft_index *index = open_index(filter, NULL);
    kvloft_replica *replica;
    OK(kvloft_replica_open(4, 0, &replica));
    kvloft_prompt prompt = blocks(0, 3);
    kvloft_lane_matches matches = {.struct_size = sizeof matches};
    OK(carry(filter, KVLOFT_FILTER_SNAPSHOT, replica));
    store(index, FIRST, KVLOFT_INDEX_DEVICE, 0, 2);
    OK(carry(filter, KVLOFT_FILTER_DELTA, replica));
    OK(kvloft_replica_query(replica, &prompt, &matches));
    CHECK(matches.online == 1u << 15 && matches.blocks[15] == 2);

    message lost;
    OK(kvloft_index_close(index));
    OK(kvloft_filter_publish(filter, KVLOFT_FILTER_DELTA, keep, &lost));
    FAILS(carry(filter, KVLOFT_FILTER_HEARTBEAT, replica), STALE, "delta 2 is missing");
    OK(carry(filter, KVLOFT_FILTER_SNAPSHOT, replica));
    OK(kvloft_replica_query(replica, &prompt, &matches));
    CHECK(matches.online == 1u << 15 && matches.blocks[15] == 0);
    OK(kvloft_replica_apply(replica, 15, NULL, 0));
    OK(kvloft_replica_query(replica, &prompt, &matches));
    CHECK(matches.online == 0);
    FAILS(kvloft_replica_apply(replica, 16, lost.bytes, lost.size), LIMIT, "lane");
    OK(kvloft_replica_close(replica));
    OK(kvloft_filter_close(filter));
}

static void a_full_filter_says_how_far_it_got(void) {
    kvloft_filter *filter = open_filter(1);
    uint64_t keys[] = {1, 2, 3, 4, 5, 6, 7, 8, 9};
    size_t done;
    FAILS(kvloft_filter_insert(filter, keys, COUNT(keys), &done), NO_SPACE, "capacity is exhausted");
    CHECK(done == 8);
    FAILS(kvloft_filter_remove(filter, keys, COUNT(keys), &done), INVALID, "key 8: it is not in the filter");
    OK(kvloft_filter_insert(filter, keys + 8, 1, NULL));
    OK(kvloft_filter_close(filter));
}

int main(void) {
    hashes_are_dynamos();
    holes_and_tiers_are_exact();
    batches_keep_their_order_through_a_dump();
    overlap_is_weighed_against_load();
    a_replica_follows_an_index();
    a_full_filter_says_how_far_it_got();
    return 0;
}
